"""What a tool can know about the run that calls it."""

from typing import TYPE_CHECKING, Any, Self

from crewrt.errors import ConfigurationError
from crewrt.runtime.scope import active_scope
from crewrt.runtime.values import fingerprint_of

if TYPE_CHECKING:
    from crewrt.agents.dispatch import ToolUse
    from crewrt.agents.sessions import Session


class ToolContext:
    """Give a tool a parameter of this type, which the model does not see, or call `ToolContext.get()`."""

    def __init__(self, call: "ToolUse") -> None:
        self._call = call
        call.saw_context = True
        self.run_id = call.run.run_id
        self.context: Any = call.cast.options.get("context")
        """What kickoff was given as `context`."""
        self.agent, self.task, self.crew = call.cast.agent, call.cast.task, call.cast.crew

    @property
    def session(self) -> "Session | None":
        given: Any = self._call.cast.options.get("session")
        return getattr(given, "session", given)  # type: ignore[no-any-return]

    @classmethod
    def get(cls) -> Self:
        scope = active_scope.get()
        for outer in scope.lineage() if scope else ():
            if getattr(outer, "kind", None) == "tool":
                return cls(outer)  # type: ignore[arg-type]
        raise ConfigurationError("ToolContext.get() works only inside a tool that an agent is calling.")

    @property
    def idempotency_key(self) -> str:
        """The same for each attempt at this call, in any process, and different for every other call."""
        return fingerprint_of(self.run_id, self._call.path, self._call.fingerprint())

    @property
    def cancelled(self) -> bool:
        """Nobody waits for this call any more. A sync tool's thread can't be killed, so it may check this to stop."""
        return not self._call.is_open

    async def ask(self, message: str, *, metadata: dict[str, Any] | None = None) -> Any:
        """Ask a person. If the run pauses for the answer, the tool's code up to here runs again on resume."""
        from crewrt.runtime.questions import ask

        return await ask(message, metadata=metadata)

    def ask_sync(self, message: str, *, metadata: dict[str, Any] | None = None) -> Any:
        from crewrt.runtime.blocking import block_on

        return block_on(lambda: self.ask(message, metadata=metadata), "context.ask")
