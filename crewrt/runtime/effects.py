"""Steps that change the world, and so must not run twice unasked."""

import asyncio
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, overload

from crewrt.runtime.jobs import outcome, start
from crewrt.runtime.scope import host_scope
from crewrt.runtime.step import Step
from crewrt.runtime.values import as_stored, describe_value, fingerprint_of
from crewrt.threads import call_user


class Effect[T](Step[T]):
    replayable = True
    idempotent = False
    _has_acted = False

    @abstractmethod
    async def act(self) -> Any: ...

    async def act_once(self, arguments: dict[str, Any] | None) -> Any:
        """Record the start, then act. After a start with no result, only a person can say what happened."""
        journal = self.run.journal
        earlier = journal.latest.get(self.path)
        if earlier is not None and earlier["op"] == "start" and not self.idempotent:
            verdict = await self._ask_outcome(arguments)
            if not verdict["rerun"]:
                return verdict["result"]
        self.record("start", value=True)
        if journal.claim is not None:
            try:
                await journal.commit()
            except asyncio.CancelledError:
                self.record("pause")  # it never began
                raise
        self._has_acted = True
        return await self.act()

    def on_pause(self, began: float) -> None:
        if self.held:
            super().on_pause(began)
        # An earlier start with no result must stand until a person has spoken on it.
        elif self._has_acted or self.path not in self.run.journal.latest:
            self.record("pause", began=began)

    async def _ask_outcome(self, arguments: dict[str, Any] | None) -> dict[str, Any]:
        from crewrt.runtime.questions import Question

        message = f"{self.label} started, but the run stopped before it finished. Check whether it took effect."
        question = Question("unknown_outcome", message, about=self.label, tool_name=self.label, arguments=arguments)
        return await question.perform(self, f"outcome:{self.run.journal.attempts[self.path]}")

    def _must_commit(self) -> bool:
        return True


class UserStep(Effect[Any]):
    kind = "step"

    def __init__(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], idempotent: bool) -> None:
        self.label, self.idempotent = name, idempotent
        self.known_fingerprint = fingerprint_of(name, describe_value(args, strict=True))
        self._function, self._args = function, args

    async def act(self) -> Any:
        try:
            return await call_user(self._function, *self._args)
        except Exception:
            self.record("pause")  # the caller has seen it fail, so its outcome is not unknown
            raise

    async def execute(self) -> Any:
        result = await self.act_once(None)
        if self.run.journal.claim is None:
            return result
        return self.decode(as_stored(self.encode(result), self._what))

    def encode(self, result: Any) -> Any:
        from crewrt.runtime.codec import pack

        return pack(result, self._what)

    def decode(self, value: Any) -> Any:
        from crewrt.runtime.codec import unpack

        return unpack(value)

    @property
    def _what(self) -> str:
        return f"The result of step {self.label!r}"


@overload
async def step[T](name: str, function: Callable[..., Awaitable[T]], /, *args: Any, idempotent: bool = False) -> T: ...
@overload
async def step[T](name: str, function: Callable[..., T], /, *args: Any, idempotent: bool = False) -> T: ...
async def step(name: str, function: Callable[..., Any], /, *args: Any, idempotent: bool = False) -> Any:
    """Call `function(*args)` as a step of the current run, so that a resume returns its result without calling it."""
    from crewrt.runtime.copies import clone

    result = await outcome(start(UserStep(name, function, args, idempotent), host_scope(), name))
    return clone(result)  # the journal keeps the original
