import random
import tracemalloc

import pytest
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, NumberObject, TextStringObject

from crewrt.documents import DocumentError, FileLoader, StringLoader
from crewrt.errors import ConfigurationError
from tests.documents.pdfs import SCAN, write_pdf

UNITS = [("lines", 3), ("paragraphs", 2), ("pages", 1), ("tokens", 40), ("characters", 90)]


def cut(loader):
    return [(chunk.text, chunk.location) for chunk in loader.chunks()]


def test_lines_overlap_and_say_where_they_are():
    assert cut(StringLoader("a\nb\nc\nd\ne", by="lines", size=3, overlap=1)) == [
        ("a\nb\nc\n", "lines 1-3"),
        ("c\nd\ne", "lines 3-5"),
    ]


def test_paragraphs_are_the_same_in_a_file_from_windows(tmp_path):
    (tmp_path / "a.txt").write_bytes("\ufeff\r\ncafé\r\nb\r\n \r\n\r\nc\r\n\r\nd".encode())

    assert cut(FileLoader("a.txt", by="paragraphs", size=2)) == [
        ("\ncafé\nb\n \n\nc\n\n", "lines 1-7"),
        ("d", "line 8"),
    ]


def test_pages_of_text_end_at_form_feeds():
    assert cut(StringLoader("one\ftwo\nmore\f\ffour", by="pages")) == [
        ("one\n", "page 1"),
        ("two\nmore\n", "page 2"),
        ("four", "page 4"),
    ]


@pytest.mark.parametrize(("by", "size"), UNITS)
@pytest.mark.parametrize("seed", range(5))
def test_no_text_is_lost_or_repeated(by, size, seed):
    pieces = ["word ", "Stop. ", "\n", "\n\n", "日本語", "é", "🐝", "x" * 130, "\f", " "]
    text = "".join(random.Random(seed).choices(pieces, k=1500))

    chunks = [text for text, _ in cut(StringLoader(text, by, size, max_characters=100))]

    assert "".join("".join(chunks).split()) == "".join(text.split())
    assert by == "tokens" or max(map(len, chunks)) <= 100


@pytest.mark.parametrize(("by", "size", "overlap"), [("tokens", 30, 10), ("characters", 100, 30)])
def test_measured_chunks_overlap_all_the_way_and_know_their_lines(by, size, overlap):
    chunks = cut(StringLoader("".join(f"w{n}\n" for n in range(1, 2001)), by, size, overlap=overlap))

    last = 1
    for text, location in chunks:
        numbers = [int(word[1:]) for word in text.split()]
        assert numbers[0] <= last < numbers[-1]
        first, final = map(int, location.removeprefix("lines ").split("-"))
        assert numbers[0] - 1 <= first <= numbers[0]
        assert final == (last := numbers[-1])
    assert last == 2000


@pytest.mark.parametrize("by", ["lines", "paragraphs", "pages", "tokens", "characters"])
def test_one_huge_line_is_never_held_whole(tmp_path, by):
    (tmp_path / "a.txt").write_text("some words here. " * 150_000, "utf-8")
    loader = FileLoader("a.txt", by)
    next(loader.chunks())

    tracemalloc.start()
    try:
        length = sum(len(chunk.text.replace(" ", "")) for chunk in loader.chunks())
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert length == 14 * 150_000
    assert peak < 1_500_000


def test_a_pdf_is_cited_by_page_however_it_is_cut(tmp_path):
    path = write_pdf(tmp_path / "A.PDF", "First page", "", "Third page")

    assert cut(FileLoader(path, by="pages")) == [("First page\n", "page 1"), ("Third page\n", "page 3")]
    assert [location for _, location in cut(FileLoader(path))] == ["pages 1-3"]


def test_a_scanned_pdf_says_so(tmp_path):
    with pytest.raises(DocumentError, match=r"scanned.*OCR"):
        cut(FileLoader(write_pdf(tmp_path / "a.pdf", SCAN, SCAN)))


@pytest.mark.parametrize(
    "picture",
    [SCAN, b"/Image Do", b"/Im#61ge Do", b"/X0 Do", b"0 0 m 1 1 l f " * 1000],
    ids=["inline", "image", "escaped", "in a form", "outlines"],
)
def test_pages_that_are_only_a_picture_are_refused_before_any_chunk_unless_skipped(tmp_path, picture):
    path = write_pdf(tmp_path / "a.pdf", "One", "Two", picture, "", picture, forms=[b"/Image Do"])

    with pytest.raises(DocumentError, match=r"no text on pages 3, 5, .*cover.*skip_picture_pages=True.*OCR"):
        next(FileLoader(path, "pages").chunks())
    assert cut(FileLoader(path, "pages", skip_picture_pages=True)) == [("One\n", "page 1"), ("Two\n", "page 2")]


def test_blank_pages_and_pictures_beside_text_are_fine(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", b"", b"0 0 612 792 re S", b"/Image Do /X0 Do", forms=["Caption"])

    assert [(text.strip(), at) for text, at in cut(FileLoader(path, "pages"))] == [("Caption", "page 3")]


def test_text_after_thousands_of_forms_is_not_dropped(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", b"/X0 Do " * 5001 + b"/X1 Do", forms=[b"0 0 1 1 re f", "Legend"])

    assert [text.strip() for text, _ in cut(FileLoader(path))] == ["Legend"]


def test_the_marker_of_a_scatter_plot_counts_once_towards_the_size_of_its_page(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", b"/X0 Do " * 3000 + b"/X1 Do", forms=[b"0 0 1 1 re f " * 1000, "Legend"])

    assert [text.strip() for text, _ in cut(FileLoader(path))] == ["Legend"]


def test_filled_fields_and_text_boxes_are_read_after_their_page(tmp_path):
    writer = PdfWriter(clone_from=write_pdf(tmp_path / "a.pdf", "Order"))

    def as_pdf(value):
        if isinstance(value, str):
            return NameObject(value) if value.startswith("/") else TextStringObject(value)
        return NumberObject(value) if isinstance(value, int) else value

    def part(**entries):
        return writer._add_object(DictionaryObject({as_pdf(f"/{key}"): as_pdf(entries[key]) for key in entries}))

    group = part(T="size", V="/Large")
    fields = [
        {"T": "f1", "TU": "Name", "V": "Zoë"},
        *[{"Parent": group}] * 2,
        {"T": "empty"},
        {"T": "unticked", "V": "/Off"},
        {"T": "hidden", "V": "x", "F": 2},
        {"T": "password", "V": "x", "Ff": 8192},
    ]
    shown = [*(part(Subtype="/Widget", **field) for field in fields), part(Subtype="/FreeText", Contents="Paid")]
    writer.pages[0][NameObject("/Annots")] = ArrayObject(shown)
    writer.write(tmp_path / "b.pdf")

    assert cut(FileLoader(tmp_path / "b.pdf")) == [("Order\nName: Zoë\nsize: Large\nPaid\n", "page 1")]


def test_an_encrypted_pdf_needs_its_password(tmp_path):
    path = write_pdf(tmp_path / "a.pdf", "Secret", password="sesame")

    with pytest.raises(DocumentError, match=r"encrypted.*password="):
        cut(FileLoader(path))
    with pytest.raises(DocumentError, match="password is wrong"):
        cut(FileLoader(path, password="barley"))
    assert cut(FileLoader(path, password="sesame")) == [("Secret\n", "page 1")]
    assert cut(FileLoader(write_pdf(tmp_path / "b.pdf", "Open", password=""))) == [("Open\n", "page 1")]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.pdf", b"hello", "not a PDF"),
        ("a.txt", "café".encode("utf-16"), "not UTF-8"),
        ("b.txt", None, "No such file"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, name, content, cause):
    if content:
        (tmp_path / name).write_bytes(content)

    with pytest.raises(DocumentError, match=f"{name}.*{cause}"):
        cut(FileLoader(name))


@pytest.mark.parametrize("options", [{"by": "words"}, {"size": 0}, {"size": 2, "overlap": 2}])
def test_settings_that_can_not_work_are_refused(options):
    with pytest.raises(ConfigurationError, match=list(options)[-1]):
        StringLoader("text", **options)


def test_a_pdf_need_not_be_compressed(tmp_path):
    path = write_pdf(tmp_path / "plain.pdf", "Bees fly.", b"/X0 Do", forms=["Ants walk."], packed=False)

    assert [chunk.text.strip() for chunk in FileLoader(path, "pages").chunks()] == ["Bees fly.", "Ants walk."]
