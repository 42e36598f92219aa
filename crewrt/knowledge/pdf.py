"""The text of a PDF. One that is too large, or would lose pages, is refused before any of it is given out."""

import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from crewrt.errors import ConfigurationError
from crewrt.extras import needs_extra
from crewrt.knowledge.reading import DocumentError, open_bytes, reading
from crewrt.knowledge.terms import storable

try:
    import pypdf
    from pypdf.errors import DependencyError
    from pypdf.generic import NameObject

    from crewrt.knowledge.pdf_survey import MAY_WRITE, MOST_FORMS, Survey, entry, refusal, unpacked, within_pypdf
except ImportError as error:
    raise ConfigurationError(needs_extra("Reading a PDF", "pdf", error)) from None

MOST_PAGES = 50_000
LONGEST_TEXT = 2**20
"""Bytes of text on a page. The time that pypdf takes grows with their square."""
PAGE_SECONDS = 10
"""Of processor time. It catches what sizes don't foretell, such as fonts that are costly to set up."""

_HIDDEN, _PASSWORD = 1 << 1, 1 << 13


def pdf_pages(path: Path, password: str | None, *, skip_pictures: bool, keep_open: bool = True) -> Iterator[str]:
    """The text of each page, empty ones included."""
    with reading(path), open_bytes(path, keep_open) as file:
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
    illustrated = Survey(path).pages_with_pictures(pages)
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
    # pypdf drops the text of all forms past a count of its own, which a scatter plot can reach.
    with pypdf.apply_configuration(xform_maximum_invocations_per_extraction=MOST_FORMS), within_pypdf(path, number):
        try:
            return storable(_MeteredPage(page).text())  # broken fonts give lone surrogates
        except _PastLimit as problem:
            raise refusal(path, number, str(problem)) from None


def _typed_into(annotation: Any) -> tuple[Any, str]:
    """The text box or field that an annotation shows, and its text."""
    kind, flags = entry(annotation, "/Subtype"), entry(annotation, "/F")
    if kind not in ("/FreeText", "/Widget") or (isinstance(flags, int) and flags & _HIDDEN):
        return None, ""
    if kind == "/FreeText":
        return annotation, _words(entry(annotation, "/Contents"))
    field = annotation if "/T" in annotation else entry(annotation, "/Parent")
    value, flags = _words(entry(field, "/V")), entry(field, "/Ff")
    if not value.strip() or (isinstance(flags, int) and flags & _PASSWORD):
        return None, ""
    return field, f"{_words(entry(field, '/TU') or entry(field, '/T'))}: {value}"


def _words(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(each for each in value if isinstance(each, str))
    if isinstance(value, NameObject):
        return "" if value == "/Off" else value[1:]
    return value if isinstance(value, str) else ""


class _PastLimit(BaseException):
    """After an `Exception` inside a form, pypdf would go on without that form's text."""


class _MeteredPage:
    def __init__(self, page: Any) -> None:
        self._page = page
        self._written, self._deadline = 0, time.thread_time() + PAGE_SECONDS

    def text(self) -> str:
        # Given a visitor, pypdf would parse even a drawing with no text.
        may_write = any(map(MAY_WRITE.search, unpacked(entry(self._page, "/Contents"))))
        drawn = self._page.extract_text(visitor_operand_before=self._visit) if may_write else ""
        return "\n".join(filter(None, [drawn, *self._typed()]))

    def _typed(self) -> Iterator[str]:
        """Filled fields and text boxes show on the page, but are no part of its drawing."""
        annotations, seen = entry(self._page, "/Annots"), set()
        for each in annotations if isinstance(annotations, list) else ():
            owner, text = _typed_into(each.get_object())
            self._spend(len(text))
            if text and id(owner) not in seen:  # the buttons of a group share a field
                seen.add(id(owner))
                yield text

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
