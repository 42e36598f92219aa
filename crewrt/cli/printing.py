"""What several commands print: tables, requests to a person, and the command that continues a run."""

import json
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TextIO

import click

from crewrt import console

if TYPE_CHECKING:
    from pydantic import BaseModel

    from crewrt.runtime.answers import HumanRequest

Row = Sequence[str | None]


def print_answer(text: str, out: TextIO | None = None) -> None:
    """What a command was run for. A file or a pipe gets it unaltered, as UTF-8, or else the command fails."""
    out = out or sys.stdout
    if out is None or out.isatty():
        console.write(text, out)
        return
    try:
        out.flush()
        if hasattr(out, "buffer"):
            out.buffer.write(text.encode(errors="replace"))
        else:
            out.write(text)
        out.flush()
    except BrokenPipeError:  # the reader has all that it wants, and click ends quietly
        raise
    except OSError as error:
        with suppress(OSError):
            out.close()  # or Python would try again at exit
        raise click.ClickException(f"The answer could not be written: {error.strerror}.") from None


def print_table(header: Row, rows: Sequence[Row]) -> None:
    """In columns that line up, with each row on one line."""
    cells = [[console.printable(cell or "").replace("\n", " ") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
    console.write("\n".join(lines) + "\n" if rows else "None.\n")


def print_json(found: "BaseModel | Sequence[BaseModel]") -> None:
    from pydantic_core import to_jsonable_python

    click.echo(json.dumps(to_jsonable_python(found), indent=2))


def print_listing(found: "Sequence[BaseModel]", as_json: bool, header: Row, rows: Sequence[Row]) -> None:
    if as_json:
        print_json(found)
    else:
        print_table(header, rows)


def describe_request(request: "HumanRequest") -> str:
    lines = [f"Request {request.id} ({request.kind}): {request.message}"]
    if request.arguments is not None:
        lines.append(f"  {request.tool_name} {json.dumps(request.arguments, ensure_ascii=False)}")
    if request.output is not None:
        lines.append("  " + request.output.replace("\n", "\n  "))
    return "\n".join(lines)


def command_line(*words: str, options: Mapping[str, Any]) -> str:
    """For a person to paste. Options that are not set are left out, and so is the password of a store."""
    from crewrt.postgres import without_password

    line = ["crewrt", *words]
    for name, value in options.items():
        if value:
            line += [f"--{name.replace('_', '-')}", *([] if value is True else [without_password(str(value))])]
    return shlex.join(line)
