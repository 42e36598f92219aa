"""A model that gives the replies of a saved run, offline."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field

from crewrt.errors import ConfigurationError, LLMError
from crewrt.llm.call import ModelCall
from crewrt.llm.messages import Listener, Provider, Reply, Request
from crewrt.llm.model import CustomLLM
from crewrt.runtime.journal import Journal
from crewrt.runtime.scope import current_scope
from crewrt.state.config import CheckpointConfig
from crewrt.state.history import RuntimeState
from crewrt.testing.scripted import stream_words

LARGEST_FILE = 100 * 2**20


class ReplayLLM(CustomLLM):
    """Answers each request as the saved run's model did. Tools, hooks and all else really run.

    A run saves a reply only as its `after_llm_call` hooks left it. If they changed it, they may refuse it, but
    their edits are dropped, as they would be made twice.
    """

    state: Any = Field(exclude=True)
    strict: bool = True
    """A request that differs from the saved one fails. Otherwise it gets the reply of the step at the same path."""

    def __init__(self, state: RuntimeState | str | os.PathLike[str], **settings: Any) -> None:
        """`state` may be the path of a file that holds `RuntimeState.to_json()`."""
        if not isinstance(state, RuntimeState):
            state = _read_run(state)
        super().__init__(**{"model": "replay", **settings}, state=state)

    @classmethod
    async def load(cls, checkpoint: CheckpointConfig | bool, run_id: str, *, strict: bool = True) -> Self:
        return cls(await RuntimeState.load(checkpoint, run_id), strict=strict)

    @cached_property
    def provider(self) -> Provider:
        return _Recording(self.state, self.strict)


def _read_run(path: str | os.PathLike[str]) -> RuntimeState:
    with Path(path).open("rb") as file:
        data = file.read(LARGEST_FILE + 1)
    if len(data) > LARGEST_FILE:
        raise ConfigurationError(
            f"{path} is over the limit of {LARGEST_FILE >> 20} MB. Replay the run from its store, with ReplayLLM.load."
        )
    return RuntimeState.from_json(data)


@dataclass
class _SavedReply(Reply):
    """A copy that is made with other text, as for a hook's edit, keeps the saved text."""

    saved: str | None = None

    def __post_init__(self) -> None:
        self.text = self.saved = self.text if self.saved is None else self.saved


class _Recording:
    def __init__(self, state: RuntimeState, strict: bool) -> None:
        journal = Journal(state.header)
        journal.load(state.records)
        self._run_id, self._strict = state.run_id, strict
        self._by_path = {path: record for path, record in journal.latest.items() if record["kind"] == "llm"}
        self._by_input = {record["fingerprint"]: record for record in self._by_path.values()}

    async def complete(self, request: Request, listener: Listener | None) -> Reply:
        call = current_scope()
        assert isinstance(call, ModelCall)
        record = self._by_path.get(call.path)
        if record is None or record["fingerprint"] != call.fingerprint():
            record = self._by_input.get(call.fingerprint(), None if self._strict else record)
        if record is None:
            raise LLMError(
                f"Run {self._run_id!r} has no reply for the request at {call.path!r}: a prompt, a tool or a tool's "
                "result has changed. Record the run again, or pass strict=False to match by position."
            )
        kind = _SavedReply if record.get("edited") else Reply
        return await stream_words(kind.from_record(record["value"]), listener)
