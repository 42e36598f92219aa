"""Callers' sessions: in the store of what they talk to, or else in memory."""

from collections.abc import Callable, Iterable

from crewrt.agents.sessions import Session
from crewrt.server.callers import Refusal, prefix_of
from crewrt.state.config import CheckpointConfig

_ADVICE = "Delete one, or give the server a store."


class Sessions:
    def __init__(self, stores: Callable[[], list[CheckpointConfig]]) -> None:
        self._stores = stores
        self._in_memory: dict[str, Session] = {}
        self._measured: dict[str, tuple[int, int]] = {}
        """For each in memory, how many messages have been counted, and their size."""
        self._grown: set[str] = set()
        self._bytes = 0

    def open(self, owner: str | None, name: str, store: CheckpointConfig | None) -> Session:
        key = prefix_of(owner) + name
        if store:
            return Session(key, store=store)
        return self._in_memory.get(key) or self._in_memory.setdefault(key, Session(key))

    def note_turn(self, owner: str | None, name: str) -> None:
        if (key := prefix_of(owner) + name) in self._in_memory:
            self._grown.add(key)

    async def check_size(self, most_bytes: int) -> None:
        """Refuse another turn in memory if the sessions there are full."""
        while self._grown:
            if session := self._in_memory.get(key := self._grown.pop()):
                said, (counted, size) = await session.main.transcript(), self._measured.get(key, (0, 0))
                more = sum(len(str(message)) for message in said[counted:])
                if more:
                    self._measured[key], self._bytes = (len(said), size + more), self._bytes + more
        if self._bytes > most_bytes:
            raise Refusal(429, "too_many_sessions", f"The sessions in memory hold over {most_bytes:,} bytes. {_ADVICE}")

    def make_room(self, owner: str | None, name: str, most: int, in_use: Iterable[tuple[str | None, str]]) -> None:
        """Only empty ones are dropped, which refused or failed first turns leave behind."""
        if len(self._in_memory) >= most and prefix_of(owner) + name not in self._in_memory:
            busy = {prefix_of(owner) + name for owner, name in in_use}
            self._in_memory = {key: each for key, each in self._in_memory.items() if each.discussions or key in busy}
            if len(self._in_memory) >= most:
                raise Refusal(429, "too_many_sessions", f"{most} sessions are in memory. {_ADVICE}")

    async def find(self, owner: str | None, name: str) -> list[Session]:
        """One for each place that holds it."""
        key = prefix_of(owner) + name
        stored = [await Session(key, store=store).load() for store in self._stores()]
        if not (found := [each for each in (*stored, self._in_memory.get(key)) if each and each.discussions]):
            raise Refusal(404, "not_found", "There is no such session.")
        return found

    async def erase(self, owner: str | None, name: str) -> None:
        for session in await self.find(owner, name):
            await session.clear()
        self._bytes -= self._measured.pop(prefix_of(owner) + name, (0, 0))[1]
