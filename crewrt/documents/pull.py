"""A tool with which an agent reads a long document, a chunk at a time."""

import re
from collections.abc import Hashable, Iterator
from contextlib import closing
from functools import lru_cache
from itertools import islice

from crewrt.agents.results import LONGEST_RESULT
from crewrt.agents.tools import StructuredTool
from crewrt.documents.templates import Template, tagged, template_for
from crewrt.knowledge.loaders import Chunk, Loader, StringLoader
from crewrt.knowledge.reading import DocumentError

READ_AHEAD = 32
FRAME = 1000
"""The characters of a result that are kept for what surrounds the text."""


def pull_tool(loader: Loader, *, template: str | Template | None = None, name: str = "read_document") -> StructuredTool:
    """The place in the document travels in the conversation, so concurrent and resumed runs each keep their own."""
    task = template_for(template).digest if template else ""

    @lru_cache(maxsize=1)
    def version_at(stamp: Hashable) -> str:
        return loader.digest()[:6]

    @lru_cache(maxsize=4)
    def read_from(first: int, version: str) -> list[Chunk]:
        with closing(loader.chunks()) as chunks:
            return list(islice(_fitted(chunks, LONGEST_RESULT - FRAME - len(task)), first, first + READ_AHEAD + 1))

    def read(cursor: str = "") -> str:
        version = version_at(loader.stamp())
        found = re.fullmatch(r"([1-9]\d{0,8})-([0-9a-f]{6})", cursor.strip() or f"1-{version}")
        if found is None:
            raise ValueError("Pass the cursor that the last result gave, or none to start at the beginning.")
        if found[2] != version:
            raise DocumentError(f"{loader.name} has changed since that cursor was given. Start again with no cursor.")
        number = int(found[1])
        offset = (number - 1) % READ_AHEAD
        chunks = read_from(number - 1 - offset, version)[offset:]
        if not chunks:
            raise DocumentError(f"{loader.name} has no {'text' if number == 1 else f'part {number}'}.")
        onward = f'There is more. Call {name} with cursor="{number + 1}-{version}".'
        lines = [f"Part {number} of {loader.name}:", tagged("text", chunks[0].text, chunks[0].location), task]
        return "\n".join([*filter(None, lines), onward if chunks[1:] else "EOF: that was the last part."])

    return StructuredTool.from_function(
        read,
        name=name,
        description=f"Read {loader.name} a part at a time. Note what matters in each part, and go on until EOF.",
        param_descriptions={"cursor": "From the last result. Leave it out to start at the beginning."},
        idempotent=True,
        cache=False,
    )


def _fitted(chunks: Iterator[Chunk], most: int) -> Iterator[Chunk]:
    """The model is shown only so much of a result, so a longer chunk becomes several."""
    for chunk in chunks:
        if len(chunk.text) <= most:
            yield chunk
        else:
            yield from (
                Chunk(part.text, chunk.location) for part in StringLoader(chunk.text, "characters", most).chunks()
            )
