"""`Discussion`: one thread of a session.

A stored session only lists its further discussions. Each has data of its own, so a turn costs the same beside many.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from crewrt.agents.session_data import TURNS_REMEMBERED, Data, SessionData, count_usage
from crewrt.errors import ConfigurationError
from crewrt.llm.messages import Message, as_messages
from crewrt.usage import Charge

if TYPE_CHECKING:
    from crewrt.agents.sessions import Session

MAIN = "main"
TRAIL_KEPT = 100


class History(list[Message]):
    """It is a copy, so a change to it would be lost without a word."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("A history is read-only. Use await session.main.add_messages(...), or copy it to a list.")

    append = extend = insert = remove = pop = clear = sort = reverse = __setitem__ = __delitem__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


class Discussion:
    """It has its own history, active agent and trail of transfers."""

    def __init__(self, session: "Session", id: str) -> None:
        self.session, self.id = session, id

    @property
    def name(self) -> str:
        return str(self._in(self.session._shared.data)["name"])

    @property
    def description(self) -> str:
        return str(self._in(self.session._shared.data)["description"])

    @property
    def starting_agent(self) -> str | None:
        return self._data["starting_agent"]  # type: ignore[no-any-return]

    @property
    def active_agent(self) -> str | None:
        return self._data["active_agent"] or self.starting_agent

    @property
    def history(self) -> list[Message]:
        """The messages within the window."""
        return History(self._data["messages"])

    @property
    def trail(self) -> list[dict[str, Any]]:
        """The latest transfers, each with `from`, `to` and `reason`."""
        return list(self._data["trail"])

    async def transcript(self) -> list[Message]:
        """All its messages, whatever the window."""
        await self._load()
        return await self._home.log(self._data["topic"])

    async def add_messages(self, messages: Sequence[Mapping[str, Any]]) -> None:
        """Put messages at the end of its history without calling a model, such as those of an earlier conversation."""
        if messages not in ([], ()):
            await self._add_turn(os.urandom(8).hex(), as_messages(messages), (), {})

    async def rename(self, name: str, description: str | None = None) -> None:
        def rename(data: Data) -> None:
            old = self._in(data)
            if name != old["name"]:
                _check_free(data, name)
            new = {"name": name, "description": old["description"] if description is None else description}
            data["discussions"][self.id] = old | new

        await self.session._shared.change(rename)

    async def clear(self) -> None:
        """Erase its messages and go back to its starting agent."""

        def clear(data: Data) -> None:
            old = self._in(data)
            data["discussions"][self.id] = old | _untouched(os.urandom(8).hex(), old["starting_agent"])

        await self._home.change(clear)

    async def delete(self) -> None:
        # Its messages go first, so that a crash leaves none that nobody can find.
        for holder in dict.fromkeys([self._home, self.session._shared]):
            await self._erase(holder)

    async def _erase(self, holder: SessionData) -> None:
        await holder.change(lambda data: data["discussions"].pop(self.id, False))

    async def _create(self, name: str, description: str, starting_agent: str | None) -> None:
        entry, own = {"name": name, "description": description}, _untouched(os.urandom(8).hex(), starting_agent)
        if starting_agent:
            own["start_is_chosen"] = True  # otherwise it only records who spoke first
        if self.session.store:
            await self.session._data_of(self.id).change(lambda data: data["discussions"].update({self.id: own}))

        def add(data: Data) -> None:
            _check_free(data, name)
            data["discussions"][self.id] = entry if self.session.store else entry | own

        await self.session._shared.change(add)

    async def _add_turn(self, turn_id: str, messages: list[Message], charges: Sequence[Charge], changes: Data) -> None:
        """Append a whole turn and count its usage, once however often it is called."""
        await self._load()
        topic, home, shared = self._data["topic"], self._home, self.session._shared
        window = self.session.history_window

        def add(data: Data) -> bool:
            old = self._in(data)
            if turn_id in old["turns"] or old["topic"] != topic:  # it is there already, or was cleared meanwhile
                return False
            recent = within_window([*old["messages"], *messages], window)
            data["discussions"][self.id] = {
                **old,
                **{part: old[part] | changes.get(part, {}) for part in ("states", "collected")},
                "active_agent": (not changes.get("has_moved") and old["active_agent"]) or changes.get("speaker"),
                "starting_agent": old["starting_agent"] or changes.get("starting_agent"),
                "trail": [*old["trail"], *changes.get("trail", ())][-TRAIL_KEPT:],
                "messages": recent,
                "cut_to": window if len(recent) < len(old["messages"]) + len(messages) else old.get("cut_to"),
                "turns": [*old["turns"], turn_id][-TURNS_REMEMBERED:],
            }
            if home is shared:
                count_usage(data, turn_id, charges)
            return True

        await home.change(add, topic, messages)
        if home is not shared:
            await shared.change(lambda data: count_usage(data, turn_id, charges))

    async def _widen(self) -> None:
        """Fill its window from the transcript, if the last to write had a narrower one."""
        seen, window = self._data, self.session.history_window
        if (cut_to := seen.get("cut_to")) is None or (window is not None and window <= cut_to):
            return
        wider = {"messages": within_window(await self._home.log(seen["topic"]), window), "cut_to": window}

        def widen(data: Data) -> bool:
            if is_as_seen := (old := self._in(data))["turns"] == seen["turns"]:
                data["discussions"][self.id] = old | wider
            return bool(is_as_seen)

        await self._home.change(widen)

    async def _load(self) -> None:
        await self.session._shared.read()
        if self._home is not self.session._shared:
            await self._home.read()

    @property
    def _home(self) -> SessionData:
        """What holds its messages."""
        shared = self.session._shared
        is_only_listed = self.id != MAIN and "topic" not in shared.data["discussions"].get(self.id, ())
        return self.session._data_of(self.id) if is_only_listed and self.session.store else shared

    @property
    def _data(self) -> Data:
        home = self._home
        return self._in(home.data) if home.is_read else _untouched(MAIN, None)

    def _in(self, data: Data) -> Data:
        if self.id not in data["discussions"] and self.id != MAIN:
            raise ConfigurationError("This discussion has been deleted. Create another, or use the session itself.")
        return data["discussions"].get(self.id) or {"name": MAIN, "description": "", **_untouched(MAIN, None)}

    def __repr__(self) -> str:
        return f"Discussion(id={self.id!r})"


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


def _untouched(topic: str, starting_agent: str | None) -> Data:
    agents = {"starting_agent": starting_agent, "active_agent": None}
    return {"topic": topic, "messages": [], "turns": [], "states": {}, "collected": {}, "trail": [], **agents}


def _check_free(data: Data, name: str) -> None:
    if name == MAIN or any(discussion["name"] == name for discussion in data["discussions"].values()):
        raise ConfigurationError(f"The session has a discussion named {name!r} already. Find it, or pick another name.")
