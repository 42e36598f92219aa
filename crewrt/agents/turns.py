"""One run's turn in a session: read the history as a step, work, and append the turn as a step."""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from crewrt.agents.attachments import describe_files, file_parts
from crewrt.agents.brief import with_notes
from crewrt.agents.discussions import Discussion, within_window
from crewrt.agents.handoffs import team_of
from crewrt.agents.output import AgentOutput
from crewrt.agents.session_data import count_usage
from crewrt.agents.session_writes import SessionWrites
from crewrt.agents.sessions import Session
from crewrt.errors import CheckpointError, ConfigurationError
from crewrt.llm.messages import Message, as_messages, text_of
from crewrt.runtime.recorded import Recorded, recorded
from crewrt.runtime.scope import Scope

if TYPE_CHECKING:
    from crewrt.agents.handoffs import Stage
    from crewrt.agents.loop import AgentRun


class Turn:
    def __init__(self, scope: Scope, discussion: Discussion, before: Mapping[str, Any]) -> None:
        self._scope, self.discussion, self.before = scope, discussion, before
        # What the first step drew tells this turn from any other, even one with the same run id.
        self.id = f"{scope.call_id} {before['nonce']}"

    @property
    def is_in_same_session(self) -> bool:
        """One in memory may have been made anew for a resume."""
        identity = self.discussion.session._identity
        return bool(self.before.get("session", identity) == identity)

    def history_for(self, new: list[Message]) -> list[Message]:
        history = list(self.before["messages"])
        if new[0]["role"] == "tool":  # the results of calls that the last turn returned unrun
            return history
        if _repeats_last_turn(new, history):
            raise ConfigurationError(
                "These messages repeat the session's last turn, so the model would get it twice. "
                "Send only the new messages, or keep the history yourself and use no session."
            )
        # Calls that never got their results can't be sent.
        answered = [*(message["role"] == "tool" for message in history[1:]), False]
        history = [
            m for m, has_results in zip(history, answered, strict=False) if has_results or not m.get("tool_calls")
        ]
        window = self.discussion.session.history_window
        return within_window(history, None if window is None else max(window - len(new), 0))

    async def finish(self, messages: list[Message], changes: dict[str, Any]) -> None:
        scope = self._scope

        async def append() -> None:
            await self.discussion._add_turn(self.id, messages, scope.charges, changes)

        step = Recorded("session", append, messages[-1]["content"])
        await step.perform(scope, "session:write")
        if step.replayed and not self.is_in_same_session:
            await append()


@asynccontextmanager
async def turn_in(scope: Scope, given: Any) -> AsyncIterator[Turn]:
    discussion = given.main if isinstance(given, Session) else given
    if not isinstance(discussion, Discussion):
        raise ConfigurationError("session= takes a Session or one of its discussions.")
    session = discussion.session

    async def read() -> dict[str, Any]:
        await discussion._load()
        await discussion._widen()
        kept = {name: discussion._data[name] for name in ("messages", "states", "collected")}
        return {
            **kept,
            "active_agent": discussion.active_agent,
            "must_start": discussion._data.get("start_is_chosen") and not discussion._data["active_agent"],
            "nonce": os.urandom(4).hex(),
            "session": session._identity,
        }

    async with AsyncExitStack() as stack:
        key = scope.turn_key = session.id, discussion.id
        scope.turn_ledger = None if session.store else SessionWrites(session, scope)
        if not any(outer.turn_key == key for outer in scope.lineage() if outer is not scope):
            await stack.enter_async_context(session._shared.turn_at(discussion.id))  # a turn sees the one before it
        is_made_anew = not session._is_named and "/" in scope.path  # by code that a resume runs again
        turn = Turn(scope, discussion, await recorded(scope, "session:read", read, None if is_made_anew else key))
        try:
            yield turn
        except BaseException:
            if finished := [charge for charge in scope.charges if charge[1].successful_requests]:
                with suppress(CheckpointError):  # the turn's own error is the one to report
                    await session._shared.change(lambda data: count_usage(data, turn.id, finished))
            raise


async def agent_turn(work: "AgentRun", converse: Callable[[], Awaitable[AgentOutput]]) -> AgentOutput:
    """Go on where the last turn ended: with its history, its speaker and its state."""
    async with turn_in(work, work.brief.options["session"]) as turn:
        before, new, discussion = turn.before, work.brief.messages, turn.discussion
        history = turn.history_for(new)
        work.brief.messages = as_messages([*history, *new]) if new[0]["role"] == "tool" else [*history, *new]
        stage, name = work.open_stage(), before["active_agent"]
        entry, known = discussion.session._agents.get(discussion.id, (None, None))
        known = known if entry is work.entry and known.run_name == name else None
        found = (name and stage.find(name)) or known
        if not found and before.get("must_start"):
            raise ConfigurationError(
                f"The discussion starts with the agent {name!r}, but {work.entry.run_name!r} can reach only "
                f"{[agent.run_name for agent in team_of(work.entry)]}. Name one of those as starting_agent, "
                "or add it to sub_agents or known_agents."
            )
        stage.agent = found or work.entry
        stage.states, stage.collected = dict(before["states"]), dict(before["collected"])
        output = await converse()
        discussion.session._agents[discussion.id] = work.entry, stage.agent
        changes = {"starting_agent": work.entry.run_name, "trail": stage.trail, **_moves(turn, stage)}
        if sent := {name: work.files[name] for name in work.brief.files}:  # later turns may ask about them
            new = with_notes(new, [describe_files(sent)], file_parts(sent, work.llm))
        await turn.finish(_lasting(new, output.messages[len(work.brief.messages) :]), changes)
    return output


def _moves(turn: Turn, stage: "Stage") -> dict[str, Any]:
    """Only what this turn has changed, as others may have come and gone while it was paused."""
    before = turn.before if turn.is_in_same_session else {}
    moves: dict[str, Any] = {
        part: {key: value for key, value in now.items() if before.get(part, {}).get(key, ...) != value}
        for part, now in (("states", stage.states), ("collected", stage.collected))
    }
    has_moved = stage.trail or stage.agent.run_name != (before.get("active_agent") or stage.entry.run_name)
    return moves | {"speaker": stage.agent.run_name, "has_moved": bool(has_moved)}


def _repeats_last_turn(new: list[Message], history: list[Message]) -> bool:
    """One answer would not tell, since examples that come with each turn may hold the very same."""
    given, kept = _said("assistant", new), _said("assistant", history)[-2:]
    if not kept or given[-len(kept) :] != kept or not (questions := _said("user", history)):
        return False
    # In an output's messages, a question may have gained notes.
    return any(f"{each}\n".startswith(f"{questions[-1]}\n") for each in _said("user", new[:-1]))


def _said(role: str, messages: list[Message]) -> list[str]:
    return [text_of(message["content"]) for message in messages if message["role"] == role]


def _lasting(new: list[Message], written: list[Message]) -> list[Message]:
    """What the user said, the calls with their results, and the answer: not rejected drafts, or our own reminders."""
    return [*new, *(m for m in written[:-1] if m["role"] == "tool" or m.get("tool_calls")), written[-1]]
