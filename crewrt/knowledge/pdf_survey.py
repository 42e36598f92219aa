"""Measure what a PDF's pages draw, before any of them is parsed."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pypdf.errors import LimitReachedError
from pypdf.filters import decode_stream_data
from pypdf.generic import ContentStream, NameObject, StreamObject

from crewrt.knowledge.reading import DocumentError

LARGEST_PAGE = 20 * 2**20
LARGEST_DOCUMENT = 2**30
"""Both are of unpacked drawing commands, without images and fonts. A form with text counts each time it is drawn."""
MOST_FORMS = 100_000
DEEPEST_FORM = 30
LARGEST_DECORATION = 5000
"""Lines that take more bytes than this are a drawing or outlined letters, and no longer the border of a blank page."""
LARGEST_UNTRIED_FORM = 2_000_000
"""One of more bytes may pass pypdf's limit on tokens, at which it would go on without that form's text."""

MAY_WRITE = re.compile(rb"T[jJ]|Do|['\"]")
_DRAWN = re.compile(rb"(/[^\s/]++)\s++Do\b")
_INLINE_IMAGE = re.compile(rb"BI\s*+/")


@dataclass(slots=True)
class _Drawing:
    """What a page or a form draws, with all the forms inside it."""

    size: int
    has_image: bool
    has_letters: bool
    forms: int = 0
    depth: int = 0


class Survey:
    """Measures without parsing, and each form once, so it is quick however often forms repeat each other."""

    def __init__(self, path: Path) -> None:
        self._path, self._number = path, 0
        self._forms: dict[int, _Drawing] = {}
        self._silent_forms: list[Any] = []

    def pages_with_pictures(self, pages: Any) -> list[int]:
        found, total = [], 0
        for self._number, page in enumerate(pages, 1):
            drawing = self._measure(entry(page, "/Contents"), _objects_of(page), 0)
            if (total := total + drawing.size) > LARGEST_DOCUMENT:
                raise DocumentError(f"{self._path} unpacks to over the limit of {LARGEST_DOCUMENT >> 30} GB. Split it.")
            if drawing.has_image or (not drawing.has_letters and drawing.size > LARGEST_DECORATION):
                found.append(self._number)
        for form in self._silent_forms:  # pypdf would parse a plot's marker each time that it is drawn
            form[NameObject("/Subtype")] = NameObject("/Image")
        return found

    def _measure(self, contents: Any, objects: Any, level: int) -> _Drawing:
        data = bytearray()
        for part in unpacked(contents):
            data += part + b"\n"
            self._check(size=len(data))
        drawing = _Drawing(len(data), bool(_INLINE_IMAGE.search(data)), b"Tj" in data or b"TJ" in data)
        for name, times in Counter(found[1] for found in _DRAWN.finditer(data)).items() if objects else ():
            drawn = entry(objects, NameObject.unnumber(bytes(name)).decode(errors="replace"))
            if entry(drawn, "/Subtype") == "/Image":
                drawing.has_image = True
            elif isinstance(drawn, StreamObject):
                form = self._form(drawn, objects, level + 1)
                drawing.size += form.size * (times if form.has_letters else 1)  # a plot repeats its marker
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
            [data] = unpacked(form)
            if not MAY_WRITE.search(data):
                self._silent_forms.append(form)
            elif len(data) > LARGEST_UNTRIED_FORM:
                with within_pypdf(self._path, self._number):
                    _ = ContentStream(form, None, "bytes").operations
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
        raise refusal(self._path, self._number, problem)


def unpacked(contents: Any) -> Iterator[bytes]:
    for stream in contents if isinstance(contents, list) else [contents]:
        if stream is not None and isinstance(stream := stream.get_object(), StreamObject):
            # Of a packed stream, get_data() would keep an unpacked copy.
            yield decode_stream_data(stream) if "/Filter" in stream else stream.get_data()


def _objects_of(holder: Any) -> Any:
    objects = entry(entry(holder, "/Resources"), "/XObject")
    return objects if isinstance(objects, dict) else None


def entry(holder: Any, name: str) -> Any:
    """Indexing follows a reference, which `get` does not."""
    return holder[name] if isinstance(holder, dict) and name in holder else None


@contextmanager
def within_pypdf(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except LimitReachedError as error:
        raise refusal(path, number, f"is over a limit of pypdf: {str(error).rstrip('.')}") from None


def refusal(path: Path, number: int, problem: str) -> DocumentError:
    return DocumentError(f"Page {number} of {path} {problem}. Remove the page.")
