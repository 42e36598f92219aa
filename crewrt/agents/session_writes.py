"""Keys that tools set in a session in memory. A resume may be given a new one, so each tool's record holds its own."""

import time
from typing import TYPE_CHECKING, Any

from crewrt.errors import CheckpointError, ConfigurationError
from crewrt.runtime.codec import pack, unpack
from crewrt.runtime.copies import clone
from crewrt.runtime.recording import Recording, replayable_below
from crewrt.runtime.scope import Scope, current_scope

if TYPE_CHECKING:
    from crewrt.agents.sessions import Session

Entry = tuple[int, str, list[Any] | None]
"""When a key was written, the key, and a list of its value: empty if it was deleted, None if it can't be stored."""


class SessionWrites:
    """The ledger of one turn."""

    def __init__(self, session: "Session", turn: Scope) -> None:
        self.session, self._path, self._is_stored = session, turn.path, turn.run.journal.claim is not None
        self._entries: dict[Scope, dict[str, Entry]] = {}

    def note(self, writer: Scope, key: str, at: int) -> None:
        state = self.session._shared.data["state"]
        value = [state[key]] if key in state else []
        try:
            self._credit(writer, (at, key, pack(value, key) if self._is_stored else clone(value)))
        except CheckpointError, ConfigurationError:
            self._credit(writer, (at, key, None))

    def entries_of(self, step: Recording[Any]) -> list[Entry]:
        return list(self._entries.get(step, {}).values())

    def redo(self, step: Recording[Any], entries: list[Entry]) -> None:
        state, written_at = self.session._shared.data["state"], self.session._written_at
        for at, key, value in entries:
            self._credit(step, (at, key, value))
            if at <= written_at.get(key, 0):
                continue
            written_at[key] = at
            if value is None:
                self.session._lost.add(key)
            elif value:
                state[key] = (unpack(value) if self._is_stored else clone(value))[0]
            else:
                state.pop(key, None)
                self.session._lost.discard(key)

    def _credit(self, writer: Scope, entry: Entry) -> None:
        for step in replayable_below(self._path, writer):
            step.ledgers = {**step.ledgers, self._path: self}
            own = self._entries.setdefault(step, {})
            own[entry[1]] = max(entry, own.get(entry[1], entry), key=lambda each: each[0])


def note_write(session: "Session", key: str) -> None:
    session._lost.discard(key)
    if (scope := current_scope()) is None:
        return
    for outer in scope.lineage():
        if isinstance(ledger := outer.turn_ledger, SessionWrites) and ledger.session is session:
            at = session._written_at[key] = max(time.time_ns(), session._written_at.get(key, 0) + 1)
            ledger.note(scope, key, at)
