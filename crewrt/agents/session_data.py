"""The data of a session: one small document, changed whole or not at all, and a log of messages for each topic."""

import asyncio
from collections.abc import Callable, Sequence
from threading import Lock
from typing import TYPE_CHECKING, Any

from crewrt.llm.messages import Message
from crewrt.resources import lock_for
from crewrt.runtime.codec import pack, unpack
from crewrt.state.store import DocumentWrite
from crewrt.usage import Charge, UsageMetrics

if TYPE_CHECKING:
    from crewrt.state.config import CheckpointConfig

TURNS_REMEMBERED = 20

Data = dict[str, Any]


def empty() -> Data:
    return {"state": {}, "discussions": {}, "spent": {}}


class SessionData:
    def __init__(self, key: str, config: "CheckpointConfig | None") -> None:
        self.key, self._config = key, config
        self.data = empty()
        """As of its last use."""
        self.is_read = config is None
        self._logs: dict[str, list[Message]] = {}
        self._lock = Lock()

    async def read(self) -> int:
        """Returns the stored version."""
        if self._config is None:
            return 0
        version, stored = await self._config.store.read_document(self.key)
        self.data, self.is_read = empty() if stored is None else {**stored, "state": unpack(stored["state"])}, True
        return version

    async def log(self, topic: str) -> list[Message]:
        return await self._config.store.read_log(self.key, topic) if self._config else list(self._logs.get(topic, ()))

    async def change(self, change: Callable[[Data], Any], topic: str = "", entries: Sequence[Message] = ()) -> None:
        """Apply `change` to the latest data, and add the entries to a log. If it returns False, nothing is written."""
        if self._config is None:
            with self._lock:
                if (data := self._changed(change)) is not None:
                    self._logs.setdefault(topic, []).extend(entries)
                    self._logs = {kept: self._logs[kept] for kept in self._logs.keys() & _topics(data)}
                    self.data = data
            return
        async with self.turn_at("write"):
            while True:  # another process may write between our read and our write
                version = await self.read()
                if (data := self._changed(change)) is None:
                    return
                stored = {**data, "state": pack(data["state"], "The session's state")}
                dropped = sorted(_topics(self.data) - _topics(data))
                write = DocumentWrite(self.key, version, stored, topic, entries, dropped)
                if await self._config.store.write_document(write):
                    self.data = data
                    return

    def turn_at(self, what: str) -> asyncio.Lock:
        """Take turns with all that use this data on this loop, through this object or another."""
        return lock_for((id(self._config.store if self._config else self), self.key, what))

    def _changed(self, change: Callable[[Data], Any]) -> Data | None:
        data = {name: part.copy() for name, part in self.data.items()}
        return None if change(data) is False else data


def _topics(data: Data) -> set[str]:
    return {discussion["topic"] for discussion in data["discussions"].values() if "topic" in discussion}


def count_usage(data: Data, turn_id: str, charges: Sequence[Charge]) -> None:
    """A turn that stopped and was resumed reports its first requests again, so those are skipped."""
    counted = data.setdefault("counted", {})
    for model, usage in charges[counted.get(turn_id, 0) :]:
        key = f"{model} {usage.prompt_tokens // 8000}"  # requests of like length, since some prices depend on it
        entry = data["spent"].get(key, {"requests": 0, "usage": {}})
        total = (UsageMetrics(**entry["usage"]) + usage).model_dump(exclude_defaults=True)
        data["spent"][key] = {"model": model, "requests": entry["requests"] + 1, "usage": total}
    counted[turn_id] = max(len(charges), counted.pop(turn_id, 0))
    data["counted"] = dict(list(counted.items())[-TURNS_REMEMBERED:])
