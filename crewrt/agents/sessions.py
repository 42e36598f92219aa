"""`Session`: what lasts from one turn of a conversation to the next."""

import asyncio
import os
from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, Self

from crewrt.definition import checked_id
from crewrt.errors import ConfigurationError
from crewrt.llm.messages import Message
from crewrt.pricing import cost_of
from crewrt.resources import lock_for
from crewrt.runnable import as_checkpoint
from crewrt.state.codec import pack, unpack
from crewrt.state.store import DocumentWrite
from crewrt.usage import Charge, UsageMetrics

MAIN = "main"
TRAIL_KEPT = 100
TURNS_REMEMBERED = 20

Data = dict[str, Any]


class Session:
    """Its properties show the session as of its last use; `await session.load()` refreshes a stored one."""

    def __init__(self, id: str | None = None, *, history_window: int | None = 20, store: Any = None) -> None:
        """`history_window` is how many messages the model is shown. `store` is a `CheckpointConfig`, or True."""
        if history_window is not None and history_window < 1:
            raise ConfigurationError("history_window must be at least 1, or None for no limit.")
        self.id = os.urandom(16).hex() if id is None else checked_id(id, "A session's id")
        self.history_window, self.store = history_window, as_checkpoint(store)
        self._data: Data = _empty()
        self._transcripts: dict[str, list[Message]] = {}
        self._agents: dict[str, Any] = {}
        """The active agent of each discussion, where this process knows the object."""
        self._lock = Lock()

    @property
    def main(self) -> "Discussion":
        """The discussion that is used when kickoff is given the session itself."""
        return Discussion(self, MAIN)

    @property
    def history(self) -> list[Message]:
        return self.main.history

    @property
    def active_agent(self) -> str | None:
        return self.main.active_agent

    @property
    def discussions(self) -> "list[Discussion]":
        return [Discussion(self, key) for key in self._data["discussions"]]

    @property
    def token_usage(self) -> UsageMetrics:
        return UsageMetrics.total([UsageMetrics(**entry["usage"]) for entry in self._data["spent"].values()])

    @property
    def cost(self) -> float | None:
        total = 0.0
        for entry in self._data["spent"].values():
            mean = {name: count / entry["requests"] for name, count in entry["usage"].items()}
            if (cost := cost_of([(entry["model"], UsageMetrics.model_construct(**mean))])) is None:
                return None
            total += cost * entry["requests"]
        return total

    async def load(self) -> Self:
        if self.store:
            await self._read()
        return self

    async def get(self, key: str, default: Any = None) -> Any:
        return (await self.load())._data["state"].get(key, default)

    async def set(self, key: str, value: Any) -> None:
        await self._change(lambda data: data["state"].update({key: value}))

    async def update(self, key: str, change: Callable[[Any], Any], default: Any = None) -> None:
        """Set a value from the present one, with no other write in between. `change` may be called more than once."""
        await self._change(lambda data: data["state"].update({key: change(data["state"].get(key, default))}))

    async def delete(self, key: str) -> None:
        await self._change(lambda data: data["state"].pop(key, None))

    async def reset_usage(self) -> None:
        await self._change(lambda data: data["spent"].clear())

    async def clear(self) -> None:
        """Erase everything: discussions, state and usage."""
        await self._change(lambda data: data.update(_empty()))

    async def create_discussion(self, name: str, description: str = "", *, starting_agent: Any = None) -> "Discussion":
        """Pass the result to kickoff as its `session`."""
        key, first = os.urandom(8).hex(), getattr(starting_agent, "run_name", starting_agent)

        def create(data: Data) -> None:
            _check_free(data, name)
            data["discussions"][key] = {**_new_discussion(name), "description": description, "starting_agent": first}

        await self._change(create)
        return Discussion(self, key)

    async def find_discussion(self, name_or_id: str) -> "Discussion | None":
        return next((each for each in (await self.load()).discussions if name_or_id in (each.id, each.name)), None)

    async def _read(self) -> int:
        version, stored = await self.store.store.read_document(self.id)
        self._data = _empty() if stored is None else {**stored, "state": unpack(stored["state"])}
        return int(version)

    async def _change(self, change: Callable[[Data], Any], topic: str = "", entries: Sequence[Message] = ()) -> None:
        """Apply `change` to the latest data, whole or not at all. If it returns False, nothing is written."""
        if not self.store:
            with self._lock:
                if (data := self._changed(change)) is not None:
                    self._data = data
                    self._transcripts.setdefault(topic, []).extend(entries)
                    self._transcripts = {key: log for key, log in self._transcripts.items() if key in _topics(data)}
            return
        async with self._turn_at("write"):
            while True:  # another process may write between our read and our write
                version = await self._read()
                if (data := self._changed(change)) is None:
                    return
                stored = {**data, "state": pack(data["state"], "The session's state")}
                dropped = sorted(_topics(self._data) - _topics(data))
                if await self.store.store.write_document(
                    DocumentWrite(self.id, version, stored, topic, entries, dropped)
                ):
                    self._data = data
                    return

    def _changed(self, change: Callable[[Data], Any]) -> Data | None:
        data = {name: part.copy() for name, part in self._data.items()}
        return None if change(data) is False else data

    def _turn_at(self, what: str) -> asyncio.Lock:
        """Take turns with all that use this session on this loop, through this object or another."""
        return lock_for((self.store.store if self.store else id(self), self.id, what))


class Discussion:
    """One thread of a session, with its own history, active agent and trail of transfers."""

    def __init__(self, session: Session, id: str) -> None:
        self.session, self.id = session, id

    @property
    def _data(self) -> Data:
        return self._in(self.session._data)

    def _in(self, data: Data) -> Data:
        if self.id not in data["discussions"] and self.id != MAIN:
            raise ConfigurationError("This discussion has been deleted. Create another, or use the session itself.")
        return data["discussions"].get(self.id) or _new_discussion(MAIN)

    @property
    def name(self) -> str:
        return str(self._data["name"])

    @property
    def description(self) -> str:
        return str(self._data["description"])

    @property
    def starting_agent(self) -> str | None:
        return self._data["starting_agent"]  # type: ignore[no-any-return]

    @property
    def active_agent(self) -> str | None:
        return self._data["active_agent"] or self.starting_agent

    @property
    def history(self) -> list[Message]:
        """The messages within the window."""
        return list(self._data["messages"])

    @property
    def trail(self) -> list[dict[str, Any]]:
        """The latest transfers, each with `from`, `to` and `reason`."""
        return list(self._data["trail"])

    async def transcript(self) -> list[Message]:
        """All its messages, whatever the window."""
        session = await self.session.load()
        if session.store:
            return await session.store.store.read_log(session.id, self._data["topic"])  # type: ignore[no-any-return]
        return list(session._transcripts.get(self._data["topic"], ()))

    async def rename(self, name: str, description: str | None = None) -> None:
        def rename(data: Data) -> None:
            old = self._in(data)
            if name != old["name"]:
                _check_free(data, name)
            new = {"name": name, "description": old["description"] if description is None else description}
            data["discussions"][self.id] = old | new

        await self.session._change(rename)

    async def clear(self) -> None:
        """Erase its messages and go back to its starting agent."""

        def clear(data: Data) -> None:
            kept = {name: self._in(data)[name] for name in ("description", "starting_agent")}
            data["discussions"][self.id] = (
                _new_discussion(self._in(data)["name"]) | kept | {"topic": os.urandom(8).hex()}
            )

        await self.session._change(clear)

    async def delete(self) -> None:
        await self.session._change(lambda data: data["discussions"].pop(self.id, None))

    async def add_turn(self, turn_id: str, messages: list[Message], charges: Sequence[Charge], changes: Data) -> None:
        """Append a whole turn, once however often it is called."""
        topic = self._data["topic"]

        def add(data: Data) -> bool:
            old = self._in(data)
            if turn_id in old["turns"] or old["topic"] != topic:  # it is there already, or was cleared meanwhile
                return False
            data["discussions"][self.id] = (
                old
                | changes
                | {
                    "starting_agent": old["starting_agent"] or changes.get("starting_agent"),
                    "trail": [*old["trail"], *changes.get("trail", ())][-TRAIL_KEPT:],
                    "messages": within_window([*old["messages"], *messages], self.session.history_window),
                    "turns": [*old["turns"], turn_id][-TURNS_REMEMBERED:],
                }
            )
            count_usage(data, turn_id, charges)
            return True

        await self.session._change(add, topic, messages)

    def __repr__(self) -> str:
        return f"Discussion(id={self.id!r})"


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


def within_window(messages: list[Message], window: int | None) -> list[Message]:
    """The latest messages. They begin with a user's, and a call stays with its results."""
    if window is None or len(messages) <= window:
        return messages
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    first = len(messages) - window
    if whole_turns := [index for index in users if index >= first]:
        return messages[whole_turns[0] :]
    # The last turn alone is too long: keep its question and its end.
    rest = [index for index in range(first + 1, len(messages)) if messages[index]["role"] == "assistant"]
    return [messages[users[-1]], *messages[rest[0] :]] if users and rest else []


def _empty() -> Data:
    return {"state": {}, "discussions": {}, "spent": {}}


def _new_discussion(name: str) -> Data:
    agents: Data = {"starting_agent": None, "active_agent": None, "states": {}, "collected": {}, "trail": []}
    topic = MAIN if name == MAIN else os.urandom(8).hex()
    return {"name": name, "description": "", "topic": topic, "messages": [], "turns": [], **agents}


def _topics(data: Data) -> "set[str]":
    return {discussion["topic"] for discussion in data["discussions"].values()}


def _check_free(data: Data, name: str) -> None:
    if name == MAIN or any(discussion["name"] == name for discussion in data["discussions"].values()):
        raise ConfigurationError(f"The session has a discussion named {name!r} already. Find it, or pick another name.")
