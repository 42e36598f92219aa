"""The files that a crew writes: task outputs and its log."""

import json
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import Any

from crewrt.agents.placeholders import fill
from crewrt.errors import ConfigurationError


def check_output_template(template: str) -> None:
    if ".." in PureWindowsPath(template).parts or template.startswith(("~", "$")) or re.search(r"[|><&;]", template):
        raise ConfigurationError(
            f"output_file {template!r} may not hold `..` or any of | > < & ;, or start with ~ or $. Give a plain path."
        )


def output_path(template: str, inputs: Mapping[str, Any] | None, *, follow_links: bool = True) -> Path:
    """The filled path, which must lie in the folder that the template names before its first placeholder."""
    filled = fill(template, inputs)
    if filled == template:
        return Path(template).absolute()
    locate = os.path.realpath if follow_links else os.path.abspath
    folder = Path(locate(os.path.dirname(template.partition("{")[0])))
    parts = PureWindowsPath(filled).parts  # it splits at both kinds of slash
    if filled.isprintable() and ".." not in parts and parts and max(len(part.encode()) for part in parts) < 200:
        path = Path(locate(filled))
        if path != folder and path.is_relative_to(folder):
            return path
    raise ConfigurationError(
        f"The inputs turn output_file {template!r} into {filled[:200]!r}, which is not a plain name inside {folder}. "
        "Take `..`, leading slashes and control characters out of them, and keep each name under 200 bytes."
    )


def check_folder(path: Path) -> None:
    if not path.parent.is_dir():
        raise ConfigurationError(
            f"The output_file {path.name!r} goes in {path.parent}, but there is no such folder. "
            "Make it first, or leave out create_directory=False."
        )


def write_atomically(path: Path, text: str, create_directory: bool) -> None:
    """Readers see the old file or the new one, never a part."""
    if create_directory:
        path.parent.mkdir(parents=True, exist_ok=True)
    check_folder(path)
    draft = path.with_name(f".{path.name}.{os.urandom(6).hex()}.tmp")
    try:
        with open(draft, "x", encoding="utf-8", newline="") as stream:
            stream.write(text)
            stream.flush()
            os.fsync(stream.fileno())
        with suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def log_path(setting: bool | str) -> Path:
    name = "logs.txt" if setting is True else str(setting)
    return Path(name if name.lower().endswith((".json", ".txt", ".log")) else f"{name}.txt").absolute()


def append_to_log(path: Path, fields: dict[str, Any]) -> None:
    from filelock import FileLock

    stamp = f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock"), poll_interval=0.002), open(path, "a+b") as log:
        if path.suffix.lower() != ".json":
            pairs = ", ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in fields.items())
            log.write(f"{stamp}: {pairs}\n".encode())
            return
        # The file stays one JSON array, and only its end is rewritten.
        start = log.seek(max(log.seek(0, os.SEEK_END) - 4096, 0))
        tail = log.read().rstrip()
        if tail and not tail.endswith(b"]"):
            raise ConfigurationError(f"output_log_file {path} holds something other than a JSON list. Move it away.")
        kept = tail[:-1].rstrip()
        log.truncate(start + len(kept))
        separator = "[" if not tail else "" if kept.endswith(b"[") else ","
        log.write(f"{separator}\n{json.dumps({'timestamp': stamp, **fields}, ensure_ascii=False)}\n]\n".encode())
