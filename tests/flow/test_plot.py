"""What a flow's plot shows, and where."""

import html
import random
import re
from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest

from crewrt.flow import Flow, and_, get_flow_structure, human_feedback, listen, or_, router, start
from crewrt.flow.plot import to_html, to_mermaid


class Article(Flow):
    @start()
    def research(self):
        """Gather sources."""

    @start()
    def style(self): ...

    @listen(or_(and_(research, style), "revise"))
    def draft(self): ...

    @listen(draft)
    @human_feedback("Good?", emit=["approved", "revise", "rejected"])
    def review(self): ...

    @router("approved")
    def channel(self):
        return self.state["channel"]

    @listen("blog")
    def end(self): ...


def structure_of(triggers):
    """Each method, by number, waits for any of the labels of the routers listed for it."""
    flags = {"is_router": True, "human_feedback": False, "is_async": False, "description": "", "labels": None}
    nodes, edges = {}, []
    for target, sources in enumerate(triggers):
        labels = {f"go_{source}": f"m{source}" for source in sources}
        nodes[f"m{target}"] = {**flags, "is_start": not target, "condition": {"or": list(labels)} if labels else None}
        for label, source in labels.items():
            edges.append({"source": source, "target": f"m{target}", "trigger": label, "label": label, "certain": True})
    return {"name": "Made", "start_methods": list(nodes)[:1], "nodes": nodes, "edges": edges}


def drawn(structure):
    svg = ElementTree.fromstring(re.search(r'<svg id="graph".*?</svg>', to_html(structure), re.DOTALL)[0])
    return svg, [g for g in svg if g.get("id")], [g for g in svg if g.get("data-to")]


def arrows(structure):
    _, nodes, edges = drawn(structure)
    names = {node.get("id"): node.findtext("title").partition(":")[0] for node in nodes}
    return {(names[e.get("data-from")], e.findtext("text"), names[e.get("data-to")]): e.get("class") for e in edges}


def numbers(text):
    return [float(number) for number in re.findall(r"-?[\d.]+", text)]


def box(group):
    x, y = numbers(group.get("transform", "0 0"))
    if (rect := group.find("rect")) is not None:
        left, top, width, height = (float(rect.get(name)) for name in ("x", "y", "width", "height"))
        return x + left, y + top, x + left + width, y + top + height
    points = numbers(group.find("polygon").get("points"))
    return x + min(points[::2]), y + min(points[1::2]), x + max(points[::2]), y + max(points[1::2])


def stretches(edge):
    """A box around each piece of its line."""
    points = []
    for command, values in re.findall(r"([MVC])([-\d. ]+)", edge.find("path").get("d")):
        points.append((points[-1][0], float(values)) if command == "V" else numbers(values)[-2:])
    return [(min(x, u), min(y, v), max(x, u), max(y, v)) for (x, y), (u, v) in pairwise(points)]


def overlap(a, b):
    return a[0] < b[2] - 0.5 and b[0] < a[2] - 0.5 and a[1] < b[3] - 0.5 and b[1] < a[3] - 0.5


def test_nested_joins_labels_loops_and_guesses_are_drawn():
    assert arrows(get_flow_structure(Article)) == {
        ("research", None, "AND"): "edge",
        ("style", None, "AND"): "edge",
        ("AND", None, "OR"): "edge",
        ("OR", None, "draft"): "edge",
        ("draft", None, "review"): "edge",
        ("review", "revise", "OR"): "edge back",
        ("review", "approved", "channel"): "edge",
        ("review", "rejected", "end"): "edge",
        ("channel", "blog", "end"): "edge maybe",
    }


def test_the_page_refers_to_nothing_outside_itself(tmp_path):
    page = Article().plot(tmp_path / "article.html").read_text("utf-8")

    assert {target[0] for target in re.findall(r'(?:href="(?!data:)|src="|url\()(.)', page)} == {"#"}
    assert "://" not in page


def test_mermaid_has_the_same_graph_under_ids_that_are_no_keywords():
    lines = [line.strip() for line in Article().to_mermaid().splitlines()]

    assert lines[0] == "flowchart TD"
    assert {'n5("end")', 'n6(("OR"))', 'n7[["AND"]]', 'n3 -->|"revise"| n6', 'n4 -.->|"blog"| n5'} <= set(lines)
    assert sum("->" in line for line in lines) == 9


@pytest.mark.parametrize("text", ['</svg><b>"&amp;', "a|b]) `c` %% #1;", "__x__ *y* $name", "direction LR"])
def test_names_labels_and_docstrings_stay_text(text):
    structure = structure_of([[], [0]])
    structure["name"] = text
    structure["nodes"][text] = structure["nodes"].pop("m1") | {"description": text}
    structure["edges"][0] |= {"target": text, "label": text}

    assert [each.text for each in drawn(structure)[0].iter("text")].count(text) == 3
    assert f"<h1>{html.escape(text)}</h1>" in to_html(structure)
    label = re.search(r'\|"(.*)"\|', to_mermaid(structure))[1]
    assert re.fullmatch(r"(#\d+;|[a-zA-Z0-9 ])+", label)
    assert re.sub(r"#(\d+);", lambda code: chr(int(code[1])), label) == text != label


@pytest.mark.parametrize("seed", range(25))
def test_nothing_overlaps_and_no_edge_passes_through_a_node_or_a_label(seed):
    chance = random.Random(seed)
    svg, nodes, edges = drawn(structure_of([chance.sample(range(20), chance.randrange(4)) for _ in range(20)]))
    boxes = {group: box(group) for group in nodes + edges if group.find("text") is not None}
    page = numbers(svg.get("viewBox"))

    assert not any(overlap(a, b) for a, b in combinations(boxes.values(), 2))
    assert all(0 < b[0] < b[2] < page[2] and 0 < b[1] < b[3] < page[3] for b in boxes.values())
    for edge in edges:
        pieces = stretches(edge)
        assert not any(overlap(piece, b) for group, b in boxes.items() if group is not edge for piece in pieces)


def test_a_thousand_methods_that_all_loop_to_the_first_get_links_instead_of_long_arrows():
    structure = structure_of([range(1000), *([number] for number in range(999))])

    assert ("m500", "go_500", "to m0") in arrows(structure)
    assert len(to_html(structure)) < 2_000_000


def test_a_label_that_two_routers_give_is_one_part_of_an_and():
    structure = structure_of([[], [], [], [0, 1, 2]])
    structure["nodes"]["m3"]["condition"] = {"and": ["go_0", "go_2", "lost"]}
    structure["edges"][1] |= {"trigger": "go_0", "label": "go_0"}

    assert set(arrows(structure)) == {
        ("m0", "go_0", "OR"),
        ("m1", "go_0", "OR"),
        ("OR", None, "AND"),
        ("m2", "go_2", "AND"),
        ("never given", "lost", "AND"),
        ("AND", None, "m3"),
    }


def test_many_guesses_meet_in_one_place():
    structure = structure_of([[]] * 6 + [[0]] * 6)
    structure["edges"] = [e | {"source": f"m{n}", "certain": False} for e in structure["edges"] for n in range(6)]

    assert [("any label" in arrow) for arrow in arrows(structure)] == [True] * 12


def test_a_flow_with_no_methods_is_an_empty_picture():
    assert drawn(structure_of([]))[1:] == ([], [])
    assert to_mermaid(structure_of([])) == "flowchart TD\n"
