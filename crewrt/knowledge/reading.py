"""Get the text out of a file, or say why that can't be done."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from crewrt.definition import warn_user
from crewrt.errors import ConfigurationError, CrewrtError
from crewrt.extras import needs_extra
from crewrt.knowledge.terms import storable

LARGEST_PAGE = 20 * 2**20
"""Of a PDF page's unpacked drawing commands, without its images and fonts."""


class DocumentError(CrewrtError, ValueError):
    """A document is missing, has no text, or is not in the format that it was given as."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DocumentError(f"{path} can't be read: {error.strerror or error}.") from None


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with reading(path), path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise DocumentError(f"{path} is not UTF-8 text. Save or export it as UTF-8.") from None


def pdf_pages(path: Path, password: str | None = None) -> Iterator[str]:
    """The text of each page, empty ones included."""
    has_text, scanned = False, []
    for number, (text, is_picture) in enumerate(_pages(path, password), 1):
        has_text = has_text or bool(text.strip())
        if is_picture:
            scanned.append(number)
        yield text
    if not has_text:
        raise DocumentError(f"{path} has no text: it is scanned or blank. Run OCR on it first, as with ocrmypdf.")
    if scanned:
        pages = ", ".join(map(str, scanned[:20])) + (" and more" if len(scanned) > 20 else "")
        warn_user(f"{path} has scanned pages with no text, which were left out: {pages}. Run OCR on it to use them.")


def _pages(path: Path, password: str | None) -> Iterator[tuple[str, bool]]:
    try:
        from pypdf import PdfReader
        from pypdf.errors import DependencyError
    except ImportError as error:
        raise ConfigurationError(needs_extra("Reading a PDF", "pdf", error)) from None
    with reading(path), path.open("rb") as file:
        try:
            reader = PdfReader(file)
            if reader.is_encrypted and not reader.decrypt(password or ""):
                fix = "The password is wrong." if password else "Give its password=, or save a copy without one."
                raise DocumentError(f"{path} is encrypted. {fix}")
            for number, page in enumerate(reader.pages, 1):
                if (content := page.get_contents()) is not None and len(content.get_data()) > LARGEST_PAGE:
                    raise DocumentError(
                        f"Page {number} of {path} unpacks to over the limit of {LARGEST_PAGE >> 20} MB. Remove it."
                    )
                text = storable(page.extract_text())  # broken fonts give lone surrogates
                yield text, not text.strip() and len(page.images) > 0
        except DocumentError:
            raise
        except DependencyError as error:
            raise DocumentError(f"{path} is encrypted or packed in a way that needs a package: {error}.") from None
        except Exception as error:  # pypdf raises all kinds on damaged files
            raise DocumentError(f"{path} is damaged, or is not a PDF: {error}") from error
