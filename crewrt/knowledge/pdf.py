"""The text of a PDF. One that is too large, or would lose pages, is refused before any of it is given out."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.extras import needs_extra
from crewrt.knowledge.reading import DocumentError, reading
from crewrt.knowledge.terms import storable

try:
    import pypdf
    from pypdf.errors import DependencyError, LimitReachedError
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
LONGEST_TEXT = 2**20
"""Bytes of text on a page. The time that pypdf takes grows with their square."""
PAGE_SECONDS = 10
"""Of processor time. It catches what sizes don't foretell, such as fonts that are costly to set up."""
LARGEST_DECORATION = 5000
"""Lines that take more bytes than this are a drawing or outlined letters, and no longer the border of a blank page."""

_DRAWN = re.compile(rb"(/[^\s/]++)\s++Do\b")
_MAY_WRITE = re.compile(rb"T[jJ]|Do|['\"]")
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
    texts = {} if skip_pictures else {number: _text_of(path, number, pages[number - 1]) for number in illustrated}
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
        text = texts.pop(number) if number in texts else _text_of(path, number, page)
        has_text = has_text or bool(text.strip())
        yield text
    if not has_text:
        raise DocumentError(f"{path} has no text: it is scanned or blank. Run OCR on it first, as with ocrmypdf.")


def _text_of(path: Path, number: int, page: Any) -> str:
    # Newer versions drop the text of all forms past a count of their own, which a scatter plot can reach.
    has_cap = hasattr(pypdf, "apply_configuration")
    with pypdf.apply_configuration(xform_maximum_invocations_per_extraction=MOST_FORMS) if has_cap else nullcontext():
        try:
            return storable(_MeteredPage(page).text())  # broken fonts give lone surrogates
        except _PastLimit as problem:
            raise _refusal(path, number, str(problem)) from None


def _refusal(path: Path, number: int, problem: str) -> DocumentError:
    return DocumentError(f"Page {number} of {path} {problem}. Remove the page.")


class _PastLimit(BaseException):
    """After an `Exception` inside a form, pypdf would go on without that form's text."""


class _MeteredPage(pypdf.PageObject):
    """Reads each form once, however often it is drawn, and stops at a limit."""

    def __init__(self, page: Any) -> None:
        super().__init__(page.pdf)
        self.update(page)
        self._form_texts: dict[int, str] = {}
        self._written, self._deadline = 0, time.thread_time() + PAGE_SECONDS

    def text(self) -> str:
        return self._read(_entry(self, "/Contents"), partial(self.extract_text, visitor_operand_before=self._visit))

    def extract_xform_text(self, xform: Any, *args: Any, **kwargs: Any) -> str:
        if id(xform) in self._form_texts:
            self._spend(len(self._form_texts[id(xform)]))
        else:
            self._form_texts[id(xform)] = self._read(xform, partial(super().extract_xform_text, xform, *args, **kwargs))
        return self._form_texts[id(xform)]

    def _read(self, contents: Any, extract: Callable[[], str]) -> str:
        try:  # given a visitor, pypdf would parse even a drawing with no text
            return extract() if any(map(_MAY_WRITE.search, _unpacked(contents))) else ""
        except LimitReachedError as error:
            raise _PastLimit(f"is over a limit of pypdf: {str(error).rstrip('.')}") from None

    def _visit(self, operator: bytes, operands: Any, *matrices: Any) -> None:
        if operator in (b"Tj", b"TJ", b"'", b'"'):
            parts = chain.from_iterable(each if isinstance(each, list) else [each] for each in operands)
            self._spend(sum(len(part) for part in parts if isinstance(part, bytes | str)))
        else:
            self._spend(0)

    def _spend(self, written: int) -> None:
        self._written += written
        if self._written > LONGEST_TEXT:
            raise _PastLimit(f"has text over the limit of {LONGEST_TEXT >> 20} MB")
        if time.thread_time() > self._deadline:
            raise _PastLimit(f"takes over the limit of {PAGE_SECONDS} s to read")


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
            drawing = self._measure(_entry(page, "/Contents"), _objects_of(page), 0)
            if (total := total + drawing.size) > LARGEST_DOCUMENT:
                raise DocumentError(f"{self._path} unpacks to over the limit of {LARGEST_DOCUMENT >> 30} GB. Split it.")
            if drawing.has_image or (not drawing.has_letters and drawing.size > LARGEST_DECORATION):
                found.append(self._number)
        return found

    def _measure(self, contents: Any, objects: Any, level: int) -> _Drawing:
        data = bytearray()
        for part in _unpacked(contents):
            data += part + b"\n"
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
            self._forms[id(form)] = self._measure(form, _objects_of(form) or outer_objects, level)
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
        raise _refusal(self._path, self._number, problem)


def _unpacked(contents: Any) -> Iterator[bytes]:
    for stream in contents if isinstance(contents, list) else [contents]:
        if stream is not None and isinstance(stream := stream.get_object(), StreamObject):
            yield decode_stream_data(stream)  # get_data() would keep a copy


def _objects_of(holder: Any) -> Any:
    objects = _entry(_entry(holder, "/Resources"), "/XObject")
    return objects if isinstance(objects, dict) else None


def _entry(holder: Any, name: str) -> Any:
    """Indexing follows a reference, which `get` does not."""
    return holder[name] if isinstance(holder, dict) and name in holder else None
