import sys

import pytest

from crewrt.documents import DocumentError
from crewrt.errors import ConfigurationError
from crewrt.knowledge.index import Index
from crewrt.knowledge.sources import (
    CSVKnowledgeSource,
    JSONKnowledgeSource,
    PDFKnowledgeSource,
    StringKnowledgeSource,
    TextFileKnowledgeSource,
)
from tests.documents.pdfs import SCAN, write_pdf

FACTS = ["name: Zoë | city: Köln | price: 1,50", "name: Bob | city: Rome | price: 2,25"]


def cut(source):
    return [(chunk.text, chunk.location) for document in source.documents() for chunk in document.chunks()]


@pytest.fixture
def read(tmp_path):
    def read(kind, content, **options):
        (tmp_path / "DATA.X").write_bytes(content.encode())
        return cut(kind("DATA.X", **options))

    return read


@pytest.mark.parametrize(
    ("content", "above"),
    [
        ('name,city,price\nZoë,Köln,"1,50"\nBob,Rome,"2,25"', []),
        ("\ufeffname;city;price\r\nZoë;Köln;1,50\r\nBob;Rome;2,25\r\n", []),
        ("name\tcity\tprice\rZoë\tKöln\t1,50\rBob\tRome\t2,25\r", []),
        ("sep=;\nname;city;price\nZoë;Köln;1,50\nBob;Rome;2,25\n", []),
        ("\n;;\nname; city; price;\n;;\nZoë; Köln; 1,50;\n\nBob; Rome; 2,25;\n;;\n", []),
        ("Prices, 2026\n\nname;city;price\nZoë;Köln;1,50\nBob;Rome;2,25\n", ["Prices, 2026"]),
        ("Prices;;\nBy;Ann;\nname;city;price\nZoë;Köln;1,50\nBob;Rome;2,25\n", ["Prices", "By | Ann"]),
        (";Prices;;\n;name;city;price\n;Zoë;Köln;1,50\n;Bob;Rome;2,25\n", ["Prices"]),
    ],
)
def test_a_table_gives_the_same_facts_however_it_was_saved(read, content, above):
    [(text, _)] = read(CSVKnowledgeSource, content)

    assert text.splitlines() == above + FACTS


@pytest.mark.parametrize(
    ("content", "options", "facts"),
    [
        ("note\nred, ripe\ngreen\nblue\n", {}, "note: red, ripe\nnote: green\nnote: blue"),
        ("Title\nname,note\nAnn,\nBob,\nCy,late\n", {}, "Title\nname: Ann\nname: Bob\nname: Cy | note: late"),
        ("Title\na,b\n1,2\n", {}, "Title\na: 1 | b: 2"),
        ("name,size\r\r\nAnn,big\r\r\nBob,3\r\r\n", {}, "name: Ann | size: big\nname: Bob | size: 3"),
        (",a\nx,1\n", {}, "column 1: x | a: 1"),
        ("1:2\n", {"delimiter": ":", "header_row": 0}, "column 1: 1 | column 2: 2"),
        ("x,y\na,b\n1,2\n", {"header_row": 2}, "x | y\na: 1 | b: 2"),
    ],
)
def test_tables_of_odd_shapes(read, content, options, facts):
    assert read(CSVKnowledgeSource, content, **options)[0][0] == facts


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("lines", [5, 250])
def test_the_lines_of_a_cell_do_not_decide_the_delimiter(read, delimiter, lines):
    code = "f(a, b);\n" * lines

    [(text, _)] = read(CSVKnowledgeSource, f'id{delimiter}code\n1{delimiter}"{code}"\n2{delimiter}pass\n')

    assert text == f"id: 1 | code: {code}id: 2 | code: pass"


def test_rows_stay_whole_overlap_and_are_cited(read):
    content = "n,m\n" + "".join(f"{n},{n}\n" for n in range(5))

    chunks = read(CSVKnowledgeSource, content, chunk_size=36, chunk_overlap=12)

    assert [location for _, location in chunks] == ["rows 2-4", "rows 4-6"]
    assert chunks[1][0] == "n: 2 | m: 2\nn: 3 | m: 3\nn: 4 | m: 4"


def test_each_piece_of_a_long_cell_has_its_column_name(read):
    chunks = read(CSVKnowledgeSource, f"id,story\n7,{'word ' * 100}\n", chunk_size=60, chunk_overlap=0)

    assert all(len(text) <= 60 and text.startswith(("id: 7", "story: ")) for text, _ in chunks)
    assert sum(text.count("word") for text, _ in chunks) == 100


@pytest.mark.parametrize(
    ("kind", "content", "cause"),
    [
        (CSVKnowledgeSource, 'a,b\n1,2\n3,"open\n5,6\n', "Row 3.*quotes"),
        (CSVKnowledgeSource, "a,b\n1,2\n3,4,5\n6,7\n", "Row 3.*3 cells"),
        (JSONKnowledgeSource, '{"a": 1,\n oops}', "not valid JSON.*line 2"),
        (PDFKnowledgeSource, "plain text", "not a PDF"),
    ],
)
def test_a_broken_file_names_the_cause(read, kind, content, cause):
    with pytest.raises(DocumentError, match=cause):
        read(kind, content)


def test_json_values_carry_their_paths(read):
    content = (
        '\ufeff{"shop": {"name": "Caf\\u00e9"}, "items": [{"price": 1.50, "tags": ["a", "b"], "sold": false}]}\r\n'
    )

    assert read(JSONKnowledgeSource, content)[0][0].splitlines() == [
        "shop.name: Café",
        "items[0].price: 1.50 | items[0].tags: a, b | items[0].sold: false",
    ]
    assert read(JSONKnowledgeSource, '{"a": 1}\n{"a": 2}\n') == [("[0].a: 1\n[1].a: 2", "[0] to [1]")]


def test_the_knowledge_folder_comes_before_the_working_folder(tmp_path):
    (tmp_path / "knowledge").mkdir()
    for name in ("knowledge/a.txt", "a.txt", "b.txt"):
        (tmp_path / name).write_text(name, "utf-8")
    source = TextFileKnowledgeSource(file_path="a.txt", file_paths=[tmp_path / "b.txt"], metadata={"team": "x"})

    assert [text for text, _ in cut(source)] == ["knowledge/a.txt", "b.txt"]
    assert [(each.name, each.metadata) for each in source.documents()] == [
        (n, {"team": "x"}) for n in ("a.txt", "b.txt")
    ]
    with pytest.raises(DocumentError, match=r"not found at .*knowledge.c\.txt or "):
        TextFileKnowledgeSource("c.txt").documents()


def test_a_digest_follows_content_and_chunking_while_the_key_stays(tmp_path):
    def state(**options):
        [document] = TextFileKnowledgeSource("a.txt", **options).documents()
        return document.key, document.stamp(), document.digest()

    (tmp_path / "a.txt").write_text("one", "utf-8")
    first, again, smaller = state(), state(), state(chunk_size=50)
    (tmp_path / "a.txt").write_text("three", "utf-8")

    assert first == again
    assert [len(set(values)) for values in zip(first, smaller, state(), strict=True)] == [1, 3, 3]


def test_a_string_takes_a_small_chunk_size_without_an_overlap():
    assert cut(StringKnowledgeSource("Bees fly. Ants walk.", chunk_size=12)) == [("Bees fly.", ""), ("Ants walk.", "")]
    with pytest.raises(ConfigurationError, match="chunk_overlap"):
        StringKnowledgeSource(content="text", chunk_size=12, chunk_overlap=12)


def test_a_pdf_source_gives_text_or_says_why_not(tmp_path):
    locked = write_pdf(tmp_path / "a.pdf", "Bees fly.", password="x")

    assert cut(PDFKnowledgeSource(locked, password="x")) == [("Bees fly.", "page 1")]
    with pytest.raises(DocumentError, match="encrypted"):
        cut(PDFKnowledgeSource(locked))
    with pytest.raises(DocumentError, match="scanned"):
        cut(PDFKnowledgeSource(write_pdf(tmp_path / "b.pdf", SCAN)))
    with pytest.raises(DocumentError, match="skip_picture_pages=True"):
        cut(PDFKnowledgeSource(covered := write_pdf(tmp_path / "c.pdf", SCAN, "Bees fly.")))
    assert cut(PDFKnowledgeSource(covered, skip_picture_pages=True)) == [("Bees fly.", "page 2")]


@pytest.mark.parametrize("title", ["Prices, March 2030\n", "Exported:,today\n", "Shop,North\n\n"])
def test_a_title_as_wide_as_the_table_is_not_taken_for_its_header(tmp_path, title):
    (tmp_path / "prices.csv").write_text(f"{title}item,price\ntea,3\nmilk,1.50\n", "utf-8")
    [document] = CSVKnowledgeSource(tmp_path / "prices.csv").documents()
    assert "item: tea | price: 3\nitem: milk | price: 1.50" in next(document.chunks()).text


@pytest.mark.parametrize("missing", ["n/a", "#N/A", "-", "TBD", ""])
def test_a_header_with_a_year_stays_one_above_a_missing_number(read, missing):
    [(text, _)] = read(CSVKnowledgeSource, f"item,Sales 2030\ntea,{missing}\nmilk,12\nrice,7\n")
    assert "item: milk | Sales 2030: 12" in text


@pytest.mark.parametrize("ending", ["", "\n", "\n\n", "\n,\n"])
def test_a_lone_row_is_kept_whatever_empty_rows_follow(read, ending):
    assert read(CSVKnowledgeSource, f"Zoë,Köln{ending}") == [("Zoë | Köln", "row 1")]


def test_without_the_package_the_error_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdf", None)
    monkeypatch.delitem(sys.modules, "crewrt.knowledge.pdf", raising=False)
    monkeypatch.setitem(sys.modules, "asyncpg", None)

    with pytest.raises(ConfigurationError, match=r"needs the `pdf` extra.*pip install '\.\[pdf\]'"):
        read(PDFKnowledgeSource, "")
    with pytest.raises(ConfigurationError, match=r"needs the `postgres` extra \(asyncpg is missing\)"):
        Index("postgresql://127.0.0.1/unused")


@pytest.mark.parametrize("price", ["price", "price:", "price1"])
@pytest.mark.parametrize("shape", ["{}", "\ufeff{}\n,\n", "Plans\n\n{}"])
@pytest.mark.parametrize("delimiter", [",", ", ", ";", "\t"])
def test_a_header_stays_one_above_a_row_of_words(read, price, shape, delimiter):
    content = shape.format(f"plan,{price}\nBasic,free\nPro,20\nTeam,50\n").replace(",", delimiter)

    [(text, _)] = read(CSVKnowledgeSource, content)

    assert text.endswith(f"plan: Basic | {price}: free\nplan: Pro | {price}: 20\nplan: Team | {price}: 50")


def test_several_notes_as_wide_as_the_table_are_passed_over(read):
    [(text, _)] = read(CSVKnowledgeSource, "Exported:,today\nBy:,Ann\nitem,price\ntea,n/a\nmilk,2\n")

    assert text == "Exported: | today\nBy: | Ann\nitem: tea | price: n/a\nitem: milk | price: 2"


def test_a_header_in_doubt_is_never_chosen_in_silence(read, caplog):
    table = "item,price\ntea,3\nmilk,2\n"
    read(CSVKnowledgeSource, table)
    read(CSVKnowledgeSource, f"Exported,2030-01-02\n{table}", header_row=2)
    assert not caplog.messages

    for content in (
        f"Report,Q1 2030\n{table}",
        *(f"plan,{name}\nBasic,free\nPro,20\nTeam,50\n" for name in ("price 2025", "2024-25")),
    ):
        with pytest.raises(DocumentError, match=r"Row 1 .* a note above the header in row 2.*header_row="):
            read(CSVKnowledgeSource, content)
    read(CSVKnowledgeSource, f"Exported,2030-01-02\n{table}")
    read(CSVKnowledgeSource, f"Shop,North\n{table}")
    read(CSVKnowledgeSource, f"Shop,North\n\n{table}")

    dated, unmarked, set_apart = caplog.messages
    assert "Row 2 is taken for the header" in dated
    assert "Row 1 is taken for the header. Set header_row=" in unmarked
    assert "Row 3 is taken for the header" in set_apart
