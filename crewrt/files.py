"""Files given to a run: how they are named, and how they are read."""

import base64
import io
import mimetypes
import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import Any

from crewrt.errors import ConfigurationError

LARGEST_FILE = 20 * 2**20

FileRef = dict[str, str]
"""Plain data, so that it can be stored: `filename`, maybe `content_type`, and one of `path`, `text` and `base64`."""


class File:
    """A file by its path, or by its `content` as text or bytes."""

    def __init__(
        self,
        source: str | os.PathLike[str] | bytes | None = None,
        *,
        content: str | bytes | None = None,
        filename: str | None = None,
        content_type: str | None = None,
    ) -> None:
        if (source is None) == (content is None):
            raise ConfigurationError("A File takes either a path or content=.")
        data = source if isinstance(source, bytes) else content
        self.ref: FileRef = {"filename": filename or ""}
        if content_type:
            self.ref["content_type"] = content_type
        if data is None:
            path = Path(source).expanduser().absolute()  # type: ignore[arg-type]
            self.ref |= {"filename": filename or path.name, "path": str(path)}
        else:
            _check_size(len(data), filename or "content")
            self.ref |= {"text": data} if isinstance(data, str) else {"base64": base64.b64encode(data).decode()}

    def __repr__(self) -> str:
        return f"File({self.ref['filename']!r})"


TextFile = ImageFile = PDFFile = File


def gather_files(options: dict[str, Any]) -> None:
    """Move the files in a kickoff's inputs and messages to its `input_files`, as plain data."""
    found = dict(options["input_files"]) if isinstance(options.get("input_files"), Mapping) else {}
    for name, value in options.get("inputs", {}).items():
        if (shown := _with_files_named(str(name), value, found)) is not value:
            options["inputs"] = {**options["inputs"], name: shown}
    messages = options.get("messages")
    if isinstance(messages, list | tuple) and any(isinstance(m, Mapping) and "files" in m for m in messages):
        options["messages"] = [{key: value for key, value in message.items() if key != "files"} for message in messages]
        for message in messages:
            for name, ref in _message_files(message.get("files")).items():
                names = chain([name], (f"{name} ({number})" for number in count(2)))
                found[next(each for each in names if found.get(each, ref) == ref)] = ref
    if found or "input_files" in options:
        options["input_files"] = file_refs(found or options["input_files"])


def _with_files_named(name: str, value: Any, found: dict[str, Any]) -> Any:
    """Text and dicts never count as files, since inputs often come straight from a request."""
    if isinstance(value, File | io.IOBase):
        found[name] = value
        return name
    if type(value) in (list, tuple) and value and isinstance(value[0], File | io.IOBase):
        return [_with_files_named(f"{name} {number}", item, found) for number, item in enumerate(value, 1)]
    return value


def _message_files(files: Any) -> dict[str, FileRef]:
    """Messages often come straight from a request, so nothing that JSON can hold may name a path."""
    for name, given in files.items() if isinstance(files, Mapping) else ():
        if isinstance(given, str) or (isinstance(given, Mapping) and "path" in given):
            raise ConfigurationError(
                f"The file {name!r} of a message names a path as text, which could have come from a client. "
                "If the path is your own, pass File(path) or Path(path)."
            )
    return file_refs(files)


def file_refs(files: Any) -> dict[str, FileRef]:
    if not isinstance(files, Mapping | None):
        raise ConfigurationError("input_files maps names to files, as in input_files={'notes': 'docs/notes.txt'}.")
    return {str(name): _as_file(name, given).ref for name, given in (files or {}).items()}


def _as_file(name: str, given: Any) -> File:
    if isinstance(given, File):
        return given
    if isinstance(given, str | os.PathLike | bytes):
        return File(given)
    if hasattr(given, "read"):
        return File(content=_peek(given), filename=os.path.basename(str(getattr(given, "name", ""))))
    if isinstance(given, Mapping) and given.keys() & {"content", "path", "text", "base64"}:
        content = base64.b64decode(given["base64"]) if "base64" in given else given.get("content", given.get("text"))
        details = {key: given.get(key) for key in ("filename", "content_type")}
        return File(given.get("path"), content=content, **details)
    raise ConfigurationError(f"The input file {name!r} must be a path, a File or an open file.")


def _peek(stream: Any) -> Any:
    """Read it and go back, as another run may be given the same."""
    try:
        place = stream.tell()
    except AttributeError, OSError:
        return stream.read(LARGEST_FILE + 1)
    content = stream.read(LARGEST_FILE + 1)
    with suppress(AttributeError, OSError):
        stream.seek(place)
    return content


def load_files(refs: Mapping[str, FileRef]) -> dict[str, FileRef]:
    """Read each into `text`, or into `base64` with a `content_type` for images and PDFs. It blocks."""
    return {name: _load(name, ref) for name, ref in refs.items()}


def _load(name: str, ref: FileRef) -> FileRef:
    filename = ref["filename"] or name
    if "text" in ref:
        return {"filename": filename, "text": ref["text"]}
    data = base64.b64decode(ref["base64"]) if "base64" in ref else _read(name, ref["path"])
    content_type = ref.get("content_type") or mimetypes.guess_file_type(filename)[0] or ""
    if content_type == "application/pdf" or (content_type.startswith("image/") and "svg" not in content_type):
        return {"filename": filename, "content_type": content_type, "base64": base64.b64encode(data).decode()}
    try:
        return {"filename": filename, "text": io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()}
    except UnicodeDecodeError:
        raise ConfigurationError(
            f"The input file {name!r} ({filename}) is not UTF-8 text. Save it as UTF-8; or, if it is an image or a "
            "PDF, give it a filename with its extension, or a content_type."
        ) from None


def _read(name: str, path: str) -> bytes:
    try:
        with open(path, "rb") as stream:
            data = stream.read(LARGEST_FILE + 1)
    except OSError as error:
        raise ConfigurationError(
            f"The input file {name!r} can't be read from {path[:300]!r}: {error.strerror}. "
            "Check the path, or pass the text itself as File(content=...)."
        ) from None
    _check_size(len(data), name)
    return data


def _check_size(size: int, name: str) -> None:
    if size > LARGEST_FILE:
        raise ConfigurationError(f"The input file {name!r} is over the limit of {LARGEST_FILE >> 20} MB. Split it.")
