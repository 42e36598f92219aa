"""Draw what `get_flow_structure` returns, as Mermaid or as one HTML file that works offline."""

import html
import re
from collections import defaultdict
from collections.abc import Mapping
from importlib.resources import files
from string import Template
from textwrap import wrap
from typing import Any
from unicodedata import east_asian_width

from crewrt.flow.diagram import Arrow, Diagram, Shape
from crewrt.flow.layout import Layout, Slot, levels, thread

_LONGEST_ARROW = 12
"""In levels. A longer one can't be followed by eye, so it becomes a link at each end."""
_METHODS = ("start", "listener", "router", "human")
_ROLES = {"human": "human feedback"}
_BRACKETS = {"start": "([ ])", "router": "{{ }}", "human": "[/ /]", "and": "[[ ]]", "or": "(( ))", "end": "((( )))"}
_MERMAID_STYLES = {
    "start": "fill:#dcf5e6,stroke:#178a4c,color:#1b2230",
    "router": "fill:#fff1d0,stroke:#b36b00,color:#1b2230",
    "human": "fill:#f1e6ff,stroke:#8347d1,color:#1b2230",
    "and": "fill:#1f62d0,stroke:#1f62d0,color:#ffffff",
    "or": "fill:#ffffff,stroke:#0b8494,color:#0b8494",
    "note": "stroke-dasharray:3 3",
}


def to_mermaid(structure: Mapping[str, Any]) -> str:
    """A flowchart. Its ids are made up, since a method may be named like a keyword."""
    diagram, lines = Diagram(structure), []
    for shape in diagram.shapes:
        opening, closing = _BRACKETS.get(shape.kind, "( )").split()
        roles = _roles(shape, ", ") if set(shape.roles) - {"async"} else ""
        lines.append(f'{shape.id}{opening}"{_mermaid_text(shape.text)}{roles and f"<br/>({roles})"}"{closing}')
    for arrow in diagram.arrows:
        label = "" if arrow.label is None else f'|"{_mermaid_text(arrow.label)}"|'
        lines.append(f"{arrow.source.id} {'-->' if arrow.certain else '-.->'}{label} {arrow.target.id}")
    for kind, style in _MERMAID_STYLES.items():
        if ids := ",".join(shape.id for shape in diagram.shapes if shape.kind == kind):
            lines += [f"classDef {kind}Node {style}", f"class {ids} {kind}Node"]
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _mermaid_text(text: str) -> str:
    """Even in quotes, Mermaid reads Markdown, HTML and `direction TB`."""
    special = r"[^\w ]|(?<![^\W_])_|_(?![^\W_])|(?<=direction) "
    return re.sub(special, lambda found: f"#{ord(found[0])};", _one_line(text)) or "#32;"


def to_html(structure: Mapping[str, Any]) -> str:
    """A page with the graph as inline SVG."""
    page = Template(files("crewrt.flow").joinpath("plot.html").read_text("utf-8"))
    count = len(structure["nodes"])
    summary = f"{count:,} method{'s' * (count != 1)}"
    return page.substitute(name=_escape(structure["name"]), summary=summary, graph=to_svg(structure))


def to_svg(structure: Mapping[str, Any]) -> str:
    """The graph alone. The page that holds it gives it styles, arrowheads and the `#person` badge."""
    diagram = Diagram(structure)
    level = levels(diagram.shapes, ((arrow.source, arrow.target) for arrow in diagram.arrows), diagram.starts)
    arrows = _with_jumps(diagram, level)
    slots = {shape: Slot(2 * level[shape], *_size(shape)) for shape in diagram.shapes}  # odd rows are for labels
    chains: dict[Arrow, list[Slot]] = {}
    for arrow in arrows:
        source, target = slots[arrow.source], slots[arrow.target]
        if source is target:
            source.beside = 44 + _label_width(arrow)
            continue
        chains[arrow] = thread(source, target) if source.row < target.row else thread(target, source)[::-1]
        if arrow.label is not None:
            chains[arrow][1].width, chains[arrow][1].height = _label_width(arrow), 20
    layout = Layout(list(slots.values()))
    parts = [_edge(a, chains[a], layout) if a in chains else _loop(a, slots[a.source]) for a in arrows]
    parts += [_node(shape, slot) for shape, slot in slots.items()]
    width, height = f"{layout.width:.0f}", f"{layout.height:.0f}"
    opening = f'<svg id="graph" width="{width}" height="{height}" viewBox="0 0 {width} {height}">'
    return "\n".join([opening, *parts, "</svg>"])


def _with_jumps(diagram: Diagram, level: dict[Shape, int]) -> list[Arrow]:
    arrows = []
    far: dict[Shape, list[Shape]] = defaultdict(list)
    methods = {arrow.source: arrow.target for arrow in diagram.arrows if arrow.source.kind in ("and", "or")}

    def name(shape: Shape) -> str:
        return name(methods[shape]) if shape in methods else shape.text

    for arrow in diagram.arrows:
        if abs(level[arrow.target] - level[arrow.source]) <= _LONGEST_ARROW:
            arrows.append(arrow)
            continue
        jump = diagram.add("jump", f"to {name(arrow.target)}", link=arrow.target.id)
        level[jump] = level[arrow.source] + 1
        arrows.append(Arrow(arrow.source, jump, arrow.label, arrow.certain))
        far[arrow.target].append(arrow.source)
    for target, sources in far.items():
        text = f"from {sources[0].text}" + (f" +{len(sources) - 1}" if sources[1:] else "")
        jump = diagram.add("jump", text, link=sources[0].id, description=", ".join(each.text for each in sources))
        level[jump] = level[target] - 1
        arrows.append(Arrow(jump, target))
    return arrows


def _lines(shape: Shape) -> list[tuple[str, str, float]]:
    """Each line's class, its text and the width of one character."""
    if shape.kind not in _METHODS:
        return [("tag", _clip(shape.text, 40), 6.8)]
    lines = [("role", _roles(shape, " · ").upper(), 6.3), ("name", _clip(shape.text, 48), 8)]
    lines += [("about", line, 6.2) for line in wrap(_one_line(shape.description), 32, max_lines=2, placeholder="…")]
    return [line for line in lines if line[1]]


def _size(shape: Shape) -> tuple[float, float]:
    lines = _lines(shape)
    width = max((_columns(text) * each for _, text, each in lines), default=0)
    if shape.kind in _METHODS:
        return max(width + (44 if shape.kind == "listener" else 52), 110), 22 + 15 * len(lines)
    return (58, 26) if shape.kind in ("and", "or") else (width + 22, 22)


def _node(shape: Shape, slot: Slot) -> str:
    w, h, lines = slot.width / 2, slot.height / 2, _lines(shape)
    if "router" in shape.roles:
        corners = [(-w, 0), (14 - w, -h), (w - 14, -h), (w, 0), (w - 14, h), (14 - w, h)]
        body = '<polygon points="{}"/>'.format(" ".join(f"{x:.1f},{y:.1f}" for x, y in corners))
    else:
        radius = {"listener": 7, "human": 7, "and": 2}.get(shape.kind, min(h, 22))
        body = f'<rect x="{-w:.1f}" y="{-h:.1f}" width="{2 * w:.1f}" height="{2 * h:.1f}" rx="{radius}"/>'
    for index, (style, text, _) in enumerate(lines):
        body += f'<text class="{style}" y="{15 * (index - (len(lines) - 1) / 2) + 4:.1f}">{_escape(text)}</text>'
    if "human" in shape.roles:
        body += f'<use href="#person" x="{w - 16:.1f}" y="{2 - h:.1f}"/>'
    if shape.link:
        body = f'<a href="#{shape.link}">{body}</a>'
    title = _escape(f"{shape.text}: {shape.description}" if shape.description else shape.text)
    kinds = shape.kind + " entry" * ("start" in shape.roles)
    place = f"translate({slot.x:.1f} {slot.y:.1f})"
    method = f' data-method="{_escape(shape.text)}"' if shape.kind in _METHODS else ""
    return f'<g id="{shape.id}" class="node {kinds}"{method} transform="{place}"><title>{title}</title>{body}</g>'


def _edge(arrow: Arrow, chain: list[Slot], layout: Layout) -> str:
    is_back = chain[0].row > chain[-1].row
    points = layout.route(chain[::-1])[::-1] if is_back else layout.route(chain)
    path = "M{:.1f} {:.1f}".format(*points[0])
    for (x, y), (next_x, next_y) in zip(points[1:-1:2], points[2::2], strict=True):
        middle = (y + next_y) / 2
        path += f"V{y:.1f}C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} {next_x:.1f} {next_y:.1f}"
    return _arrow(arrow, f"{path}V{points[-1][1]:.1f}", chain[1].x, chain[1].y, is_back=is_back)


def _loop(arrow: Arrow, slot: Slot) -> str:
    x, y = slot.x + slot.width / 2, slot.y
    path = f"M{x - 2:.1f} {y + 9:.1f}h22c18 0 18 -18 0 -18h-20"
    return _arrow(arrow, path, x + 40 + _label_width(arrow) / 2, y, is_back=True)


def _arrow(arrow: Arrow, path: str, x: float, y: float, *, is_back: bool) -> str:
    kinds = "edge" + " back" * is_back + " maybe" * (not arrow.certain)
    body = f'<path d="{path}"/>'
    if arrow.label is not None:
        width = _label_width(arrow)
        body += (
            f'<title>{_escape(arrow.label)}</title><rect x="{x - width / 2:.1f}" y="{y - 10:.1f}" width="{width:.1f}" '
            f'height="20" rx="10"/><text x="{x:.1f}" y="{y + 4:.1f}">{_escape(_clip(arrow.label, 32))}</text>'
        )
    return f'<g class="{kinds}" data-from="{arrow.source.id}" data-to="{arrow.target.id}">{body}</g>'


def _label_width(arrow: Arrow) -> float:
    return 0 if arrow.label is None else _columns(_clip(arrow.label, 32)) * 6.7 + 18


def _roles(shape: Shape, separator: str) -> str:
    return separator.join(_ROLES.get(role, role) for role in shape.roles)


def _columns(text: str) -> int:
    return sum(1 + (east_asian_width(character) in "WF") for character in text)


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _clip(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def _escape(text: str) -> str:
    return html.escape(_one_line(text))
