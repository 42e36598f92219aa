"""The top step of a run over a document: a map, a tree of merges, or a fold with a callback."""

import asyncio
from abc import abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Set
from contextlib import suppress
from copy import deepcopy
from dataclasses import fields, is_dataclass
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_json

from crewrt.documents.output import MapOutput, ReduceOutput, ReduceState, StopReason
from crewrt.documents.steps import Ask, Digest, Merge
from crewrt.documents.templates import MERGE, tagged
from crewrt.errors import ResumeMismatchError
from crewrt.knowledge.loaders import Chunk
from crewrt.knowledge.reading import DocumentError
from crewrt.runtime.parallel import task_group
from crewrt.runtime.recorded import recorded
from crewrt.runtime.step import Pause, Step
from crewrt.runtime.values import fingerprint_of
from crewrt.threads import call_user, in_thread
from crewrt.usage import total_usage

if TYPE_CHECKING:
    from crewrt.documents.mapper import Job


class Work[T](Step[T]):
    _upcoming: Chunk | None
    """Reading one chunk ahead tells which is the last."""
    _fingerprint: str | None = None
    always_merges = False

    def __init__(self, job: "Job[T]") -> None:
        self.job, self.mapper, self.label = job, job.mapper, job.run_name
        self.locations: list[str] = []
        self.verbose = job.mapper.verbose

    @property
    def known_fingerprint(self) -> str | None:
        return self._fingerprint

    @known_fingerprint.setter
    def known_fingerprint(self, value: str | None) -> None:
        # Inside another run, the prompts tell two jobs on one document apart, and the content two of one name.
        job = self.job
        self._fingerprint = fingerprint_of(value, job.digest_prompt, job.reduce_prompt, *filter(None, [job.document]))

    @abstractmethod
    async def work(self) -> T: ...

    async def execute(self) -> T:
        loader = self.mapper.loader
        self._stamp = await in_thread(loader.stamp)
        if self.run.journal.claim is not None:
            await self._check_unchanged(await in_thread(loader.digest))
        self._chunks = loader.chunks()
        try:
            self._upcoming = await in_thread(self._read)
            if self._upcoming is None:
                raise DocumentError(f"{self.label} has no text.")
            return await self.work()
        finally:
            with suppress(ValueError):  # a cancelled run's thread may still be reading; the file closes after it
                self._chunks.close()

    async def _check_unchanged(self, digest: str) -> None:
        """Record an empty step whose input is the document's hash, so that a resume compares the two."""
        try:
            await recorded(self, "document", lambda: asyncio.sleep(0), digest)
        except ResumeMismatchError as error:
            raise ResumeMismatchError(
                f"Run {self.run.run_id!r} can't be resumed: {self.label}, or how it is cut into chunks, has changed "
                "since the run began. Put it back, or start a new run.",
                path=error.path,
            ) from None

    def _read(self) -> Chunk | None:
        chunk = next(self._chunks, None)
        if self.mapper.loader.stamp() != self._stamp:
            raise DocumentError(f"{self.label} changed while it was being read. Work on a copy of it.")
        return chunk

    @property
    def _is_over(self) -> bool:
        return self._upcoming is None or len(self.locations) == self.job.max_iterations

    async def _next_digest(self, *notes: str, is_answer: bool = False) -> Digest | None:
        if (chunk := self._upcoming) is None or self._is_over:
            return None
        self._upcoming = await in_thread(self._read)
        self.locations.append(chunk.location)
        is_only = self._is_over and len(self.locations) == 1 and not self.always_merges
        request = [tagged("text", chunk.text, chunk.location), self.job.digest_prompt, *notes]
        step = Digest(self, chunk.location, request, is_answer=is_answer or is_only)
        step.index = len(self.locations) - 1
        return step

    async def _perform_all(self, prefix: str, next_step: Callable[[], Awaitable[Ask | None]]) -> list[Any]:
        """A step is made only when there is room for it, so no more chunks are held than are being worked on."""
        results: list[Any] = []
        room = asyncio.Semaphore(self.mapper.max_concurrency)
        paused = False

        async def perform(index: int, step: Ask) -> None:
            nonlocal paused
            try:
                results[index] = await step.perform(self, f"{prefix}{index}")
            except Pause:
                paused = True
            room.release()

        async with task_group() as group:
            while await room.acquire() and not paused and (step := await next_step()):
                results.append(None)
                group.create_task(perform(len(results) - 1, step))
        if paused:
            raise Pause
        return results

    def _reduced(self, acc: Any, stopped: bool = False) -> ReduceOutput:
        reason: StopReason = "end" if self._upcoming is None else "callback" if stopped else "max_iterations"
        is_json = isinstance(acc, dict) and all(isinstance(key, str) for key in acc)
        return ReduceOutput(
            acc=acc,
            raw=_as_text(acc),
            pydantic=acc if isinstance(acc, BaseModel) else None,
            json_dict=acc if is_json else None,
            iterations=len(self.locations),
            stop_reason=reason,
            run_id=self.run.run_id,
            token_usage=total_usage(self.charges),
            charges=self.charges,
        )


class Map(Work[MapOutput]):
    kind = "map"

    async def work(self) -> MapOutput:
        digests = await self._perform_all("chunk:", lambda: self._next_digest(is_answer=True))
        return MapOutput(digests, self.locations, self.run.run_id, self.charges)


class Tree(Work[ReduceOutput]):
    kind = "reduce"

    async def work(self) -> ReduceOutput:
        digests, level = await self._perform_all("chunk:", self._next_digest), 0
        while len(digests) > 1 or (self.always_merges and level == 0):
            level += 1
            digests = await self._merge(digests, level)
        return self._reduced(digests[0])

    async def _merge(self, digests: list[str], level: int) -> list[Any]:
        groups = list(_grouped(digests, self.mapper.merge_characters))
        left_over = groups.pop() if len(groups) > 1 and len(groups[-1]) == 1 else []
        prompt = self.job.reduce_prompt or MERGE.format(request=self.job.digest_prompt)
        waiting = enumerate(groups, 1)

        async def next_merge() -> Merge | None:
            for number, group in waiting:
                request = [*(tagged("part", digest) for digest in group), prompt]
                is_final = len(groups) == 1 and not left_over
                return Merge(self, f"merge {number} of {len(groups)} in round {level}", request, is_answer=is_final)
            return None

        return await self._perform_all(f"merge:{level}.", next_merge) + left_over


class PromptedTree(Tree):
    """The user's own prompt or template may ask for more than a merge, so a lone digest goes through it too."""

    always_merges = True


class Fold(Work[ReduceOutput]):
    """The callback runs again on resume. Recording the accumulator after each chunk would take quadratic storage."""

    kind = "reduce"

    async def work(self) -> ReduceOutput:
        state = ReduceState(deepcopy(self.job.initial))
        while not state.stopped and (step := await self._next_digest(*self._so_far(state), is_answer=True)):
            digest = await step.perform(self, f"chunk:{step.index}")
            if digest == "" and self._so_far(state):  # merged with nothing, the result is what it was
                digest = _as_text(state.acc)
            state.iterations, state.location, state.is_last = step.index + 1, step.label, self._is_over
            returned = await call_user(self.job.callback, state, digest)
            if returned is not None and returned is not state:
                state.acc = returned
        return self._reduced(state.acc, state.stopped)

    def _so_far(self, state: ReduceState) -> list[str]:
        if not (self.job.reduce_prompt and state.acc):
            return []
        return [tagged("result_so_far", _as_text(state.acc)), self.job.reduce_prompt]


def _grouped(digests: list[str], most: int) -> Iterator[list[str]]:
    """Never fewer than two to a group, but for the last, so that each round has fewer digests."""
    group: list[str] = []
    length = 0
    for digest in digests:
        if len(group) > 1 and length + len(digest) > most:
            yield group
            group, length = [], 0
        group.append(digest)
        length += len(digest) + len(tagged("part", ""))
    yield group


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_json(_in_order(value), fallback=str).decode()


def _in_order(value: Any) -> Any:
    """A set's order differs between processes, which would change a resumed run's prompts."""
    if isinstance(value, Set):
        return sorted(map(_in_order, value), key=repr)
    if isinstance(value, BaseModel):  # one that holds no set keeps its own way of becoming JSON
        dumped = value.model_dump(by_alias=True)
        return value if (ordered := _in_order(dumped)) == dumped else ordered
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: _in_order(item) for key, item in value.items()}
    return [_in_order(item) for item in value] if isinstance(value, list | tuple | deque) else value
