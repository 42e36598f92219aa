"""The text of a PDF. One that is too large, or would lose pages, is refused before any of it is given out."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.extras import needs_extra
from crewrt.knowledge.reading import DocumentError, reading
from crewrt.knowledge.terms import storable

try:
    import pypdf
    from pypdf.errors import DependencyError
    from pypdf.filters import decode_stream_data
    from pypdf.generic import NameObject, StreamObject
except ImportError as error:
    raise ConfigurationError(needs_extra("Reading a PDF", "pdf", error)) from None

MOST_PAGES = 50_000
LARGEST_PAGE = 20 * 2**20
LARGEST_DOCUMENT = 2**30
"""Both are of unpacked drawing commands, without images and fonts. A form counts each time that it is drawn."""
MOST_FORMS = 100_000
DEEPEST_FORM = 30
LARGEST_DECORATION = 5000
"""Lines that take more bytes than this are a drawing or outlined letters, and no longer the border of a blank page."""

_DRAWN = re.compile(rb"(/[^\s/]++)\s++Do\b")
_INLINE_IMAGE = re.compile(rb"BI\s*+/")


def pdf_pages(path: Path, password: str | None, *, skip_pictures: bool) -> Iterator[str]:
    """The text of each page, empty ones included."""
    with reading(path), path.open("rb") as file:
        try:
            reader = pypdf.PdfReader(file)
            if reader.is_encrypted and not reader.decrypt(password or ""):
                fix = "The password is wrong." if password else "Give its password=, or save a copy without one."
                raise DocumentError(f"{path} is encrypted. {fix}")
            yield from _texts(path, reader.pages, skip_pictures)
        except DocumentError:
            raise
        except DependencyError as error:
            raise DocumentError(f"{path} is encrypted or packed in a way that needs a package: {error}.") from None
        except Exception as error:  # pypdf raises all kinds on damaged files
            raise DocumentError(f"{path} is damaged, too large, or not a PDF: {error}") from error


def _texts(path: Path, pages: Any, skip_pictures: bool) -> Iterator[str]:
    if len(pages) > MOST_PAGES:
        raise DocumentError(f"{path} has {len(pages):,} pages, over the limit of {MOST_PAGES:,}. Split it.")
    illustrated = _Survey(path).pages_with_pictures(pages)
    texts = {} if skip_pictures else {number: _text_of(pages[number - 1]) for number in illustrated}
    lost = [number for number, text in texts.items() if not text.strip()]
    if 0 < len(lost) < len(pages):
        listed = ", ".join(map(str, lost[:20])) + (f" and {len(lost) - 20} more" if lost[20:] else "")
        raise DocumentError(
            f"{path} has a picture and no text on {'pages' if lost[1:] else 'page'} {listed}, and pictures can't be "
            "read. For a cover or an illustration, set skip_picture_pages=True (--skip-picture-pages) to read the "
            "rest. For scanned text, run OCR on the file first, as with ocrmypdf."
        )
    has_text = False
    for number, page in enumerate(pages, 1):
        text = texts.pop(number) if number in texts else _text_of(page)
        has_text = has_text or bool(text.strip())
        yield text
    if not has_text:
        raise DocumentError(f"{path} has no text: it is scanned or blank. Run OCR on it first, as with ocrmypdf.")


def _text_of(page: Any) -> str:
    # Newer versions drop the text of all forms past a count of their own, which a scatter plot can reach.
    has_cap = hasattr(pypdf, "apply_configuration")
    with pypdf.apply_configuration(xform_maximum_invocations_per_extraction=MOST_FORMS) if has_cap else nullcontext():
        return storable(page.extract_text())  # broken fonts give lone surrogates


@dataclass(slots=True)
class _Drawing:
    """What a page or a form draws, with all the forms inside it."""

    size: int
    has_image: bool
    has_letters: bool
    forms: int = 0
    depth: int = 0


class _Survey:
    """Measures without parsing, and each form once, so it is quick however often forms repeat each other."""

    def __init__(self, path: Path) -> None:
        self._path, self._number = path, 0
        self._forms: dict[int, _Drawing] = {}

    def pages_with_pictures(self, pages: Any) -> list[int]:
        found, total = [], 0
        for self._number, page in enumerate(pages, 1):
            contents = _entry(page, "/Contents")
            drawing = self._measure(contents if isinstance(contents, list) else [contents], _objects_of(page), 0)
            if (total := total + drawing.size) > LARGEST_DOCUMENT:
                raise DocumentError(f"{self._path} unpacks to over the limit of {LARGEST_DOCUMENT >> 30} GB. Split it.")
            if drawing.has_image or (not drawing.has_letters and drawing.size > LARGEST_DECORATION):
                found.append(self._number)
        return found

    def _measure(self, streams: list[Any], objects: Any, level: int) -> _Drawing:
        data = bytearray()
        for stream in streams:
            if stream is not None and isinstance(stream := stream.get_object(), StreamObject):
                data += decode_stream_data(stream) + b"\n"  # get_data() would keep a copy
                self._check(size=len(data))
        drawing = _Drawing(len(data), bool(_INLINE_IMAGE.search(data)), b"Tj" in data or b"TJ" in data)
        for name, times in Counter(found[1] for found in _DRAWN.finditer(data)).items() if objects else ():
            drawn = _entry(objects, NameObject.unnumber(bytes(name)).decode(errors="replace"))
            if _entry(drawn, "/Subtype") == "/Image":
                drawing.has_image = True
            elif isinstance(drawn, StreamObject):
                form = self._form(drawn, objects, level + 1)
                drawing.size += times * form.size
                drawing.forms += times * (form.forms + 1)
                drawing.depth = max(drawing.depth, form.depth + 1)
                drawing.has_image |= form.has_image
                drawing.has_letters |= form.has_letters
                self._check(drawing.size, drawing.forms, drawing.depth)
        return drawing

    def _form(self, form: Any, outer_objects: Any, level: int) -> _Drawing:
        if id(form) not in self._forms:  # the reader keeps each object, so ids are not used twice
            self._check(depth=level)
            self._forms[id(form)] = self._measure([form], _objects_of(form) or outer_objects, level)
        return self._forms[id(form)]

    def _check(self, size: int = 0, forms: int = 0, depth: int = 0) -> None:
        if size > LARGEST_PAGE:
            problem = f"unpacks to over the limit of {LARGEST_PAGE >> 20} MB"
        elif forms > MOST_FORMS:
            problem = f"draws form objects over the limit of {MOST_FORMS:,} times"
        elif depth > DEEPEST_FORM:
            problem = f"has form objects nested over the limit of {DEEPEST_FORM} levels"
        else:
            return
        raise DocumentError(f"Page {self._number} of {self._path} {problem}. Remove the page.")


def _objects_of(holder: Any) -> Any:
    objects = _entry(_entry(holder, "/Resources"), "/XObject")
    return objects if isinstance(objects, dict) else None


def _entry(holder: Any, name: str) -> Any:
    """Indexing follows a reference, which `get` does not."""
    return holder[name] if isinstance(holder, dict) and name in holder else None
