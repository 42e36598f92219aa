"""Put a run's input files before the model: text in the prompt, images and PDFs as parts, and a tool to read on."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from crewrt.agents.tools import BaseTool, StructuredTool
from crewrt.errors import ConfigurationError
from crewrt.files import FileRef, load_files
from crewrt.llm.model import LLM
from crewrt.runtime.recorded import recorded
from crewrt.runtime.scope import Scope
from crewrt.threads import in_thread

PAGE = 20_000
"""How many characters of a file go in the prompt, and how many each `read_file` call returns."""


async def read_once(scope: Scope, key: str, refs: Mapping[str, FileRef]) -> dict[str, FileRef]:
    """A step, so that a resumed run sees the same content even if the file has changed or gone."""
    return await recorded(scope, key, lambda: in_thread(load_files, refs), refs)  # type: ignore[no-any-return]


def describe_files(files: Mapping[str, FileRef], reader: str = "read_file") -> str:
    sections = [
        f"File {name!r} ({file['filename']})"
        + (f":\n{_page(file['text'], 0, reader)}" if "text" in file else " is attached.")
        for name, file in files.items()
    ]
    return "\n\n".join(["Input files:", *sections])


def file_parts(files: Mapping[str, FileRef], llm: LLM) -> list[dict[str, Any]]:
    parts: list[dict[str, Any]] = []
    for name, file in files.items():
        if "text" in file:
            continue
        if not llm.takes_images():
            raise ConfigurationError(
                f"The input file {name!r} is {file['content_type']}, and {llm.model!r} takes only text. "
                "Use a model with vision; if this one has it, say so with LLM(..., vision=True)."
            )
        url = f"data:{file['content_type']};base64,{file['base64']}"
        if file["content_type"] == "application/pdf":
            parts.append({"type": "file", "file": {"filename": file["filename"], "file_data": url}})
        else:
            parts.append({"type": "image_url", "image_url": {"url": url}})
    return parts


def read_file_tool(files: Mapping[str, FileRef], name: str) -> BaseTool:
    async def read_file(file_name: str, start: int = 0) -> str:
        """Read one of the input files by its name, from the character at `start`."""
        file = files.get(file_name) or next((file for file in files.values() if file["filename"] == file_name), None)
        if file is None:
            raise LookupError(f"There is no input file {file_name!r}. The files are: {', '.join(files)}.")
        return _page(file["text"], max(start, 0), name) if "text" in file else "That file is attached to the request."

    return StructuredTool(
        name=name, description=read_file.__doc__, args_schema=_ReadFile, func=read_file, idempotent=True
    )


class _ReadFile(BaseModel):
    file_name: str
    start: int = 0


def _page(text: str, start: int, reader: str) -> str:
    end = start + PAGE
    return text[start:end] + (
        f"\n[{len(text) - end:,} more characters: call {reader} with start={end}]" if end < len(text) else ""
    )
