"""A tool with which an agent reads a long document, a chunk at a time."""

import re
import threading
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice

from crewrt.agents.results import LONGEST_RESULT
from crewrt.agents.tools import StructuredTool
from crewrt.documents.templates import Template, tagged, template_for
from crewrt.knowledge.loaders import Chunk, Loader, StringLoader
from crewrt.knowledge.reading import DocumentError

PASSES = 4
RECENT = 32
"""The chunks that a pass keeps, for runs that follow close behind another."""
FRAME = 1000
"""The characters of a result that are kept for what surrounds the text."""


def pull_tool(loader: Loader, *, template: str | Template | None = None, name: str = "read_document") -> StructuredTool:
    """The place in the document travels in the conversation, so concurrent and resumed runs each keep their own."""
    task = template_for(template).digest if template else ""
    parts = _Parts(loader, LONGEST_RESULT - FRAME - len(task))

    @lru_cache(maxsize=1)
    def version_at(stamp: Hashable) -> str:
        return loader.digest()[:6]

    def read(cursor: str = "") -> str:
        version = version_at(stamp := loader.stamp())
        found = re.fullmatch(r"([1-9]\d{0,8})-([0-9a-f]{6})", cursor.strip() or f"1-{version}")
        if found is None:
            raise ValueError("Pass the cursor that the last result gave, or none to start at the beginning.")
        if found[2] != version:
            raise DocumentError(f"{loader.name} has changed since that cursor was given. Start again with no cursor.")
        number = int(found[1])
        chunks = parts.pair_at(number - 1, stamp)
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


@dataclass(eq=False)
class _Pass:
    stamp: Hashable
    chunks: Iterator[Chunk]
    recent: deque[Chunk] = field(default_factory=lambda: deque(maxlen=RECENT))
    count: int = 0

    @property
    def first(self) -> int:
        return self.count - len(self.recent)


class _Parts:
    """A document can be cut only from its start, so the passes that were used last are kept, to go on from."""

    def __init__(self, loader: Loader, longest: int) -> None:
        self._loader, self._longest = loader, longest
        self._passes: list[_Pass] = []
        self._lock = threading.Lock()

    def pair_at(self, index: int, stamp: Hashable) -> list[Chunk]:
        """That part and the next, as far as they exist."""
        with self._lock:
            passes = [each for each in self._passes if each.stamp == stamp]
            nearest = max((each for each in passes if each.first <= index), key=lambda each: each.count, default=None)
            self._passes = [each for each in passes if each is not nearest]  # once it has raised, it looks finished
            used = nearest or _Pass(stamp, _fitted(self._loader._chunks_to_keep(), self._longest))
            for chunk in islice(used.chunks, max(0, index + 2 - used.count)):
                used.recent.append(chunk)
                used.count += 1
            if self._loader.stamp() != stamp:
                raise DocumentError(f"{self._loader.name} changed while it was being read. Start again with no cursor.")
            self._passes = [*self._passes, used][-PASSES:]
            return list(used.recent)[index - used.first :][:2]


def _fitted(chunks: Iterator[Chunk], most: int) -> Iterator[Chunk]:
    """The model is shown only so much of a result, so a longer chunk becomes several."""
    for chunk in chunks:
        if len(chunk.text) <= most:
            yield chunk
        else:
            yield from (
                Chunk(part.text, chunk.location) for part in StringLoader(chunk.text, "characters", most).chunks()
            )
