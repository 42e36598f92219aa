"""Hooks inspect, change or refuse model and tool calls. They are awaited in order, and they fail closed."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from inspect import isfunction, unwrap
from typing import TYPE_CHECKING, Any, overload

from crewrt.errors import FatalError, HookAborted, HookError
from crewrt.runtime.answers import Deny
from crewrt.runtime.blocking import block_on
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.llm.messages import Message, Reply


__all__ = [
    "HookAborted",
    "LLMCallHookContext",
    "ToolCallHookContext",
    "after_llm_call",
    "after_tool_call",
    "before_llm_call",
    "before_tool_call",
    "clear_all_global_hooks",
    "register_after_llm_call_hook",
    "register_after_tool_call_hook",
    "register_before_llm_call_hook",
    "register_before_tool_call_hook",
    "unregister_after_llm_call_hook",
    "unregister_after_tool_call_hook",
    "unregister_before_llm_call_hook",
    "unregister_before_tool_call_hook",
]

Hook = Callable[[Any], Any]


@dataclass(slots=True, kw_only=True)
class HookContext:
    run_id: str
    context: Any
    agent: Any
    task: Any
    crew: Any

    async def ask(self, message: str, *, metadata: dict[str, Any] | None = None) -> Any:
        """Ask a person. If the run pauses for the answer, this hook runs again from its top on resume."""
        from crewrt.runtime.questions import ask

        return await ask(message, metadata=metadata)

    def request_human_input(self, prompt: str, default_message: str = "") -> str:
        """`ask` for a sync hook, in CrewAI's form."""
        return str(block_on(lambda: self.ask(f"{prompt}\n{default_message}".strip()), "context.ask")).strip()


@dataclass(slots=True, kw_only=True)
class LLMCallHookContext(HookContext):
    llm: Any
    messages: "list[Message]"
    """A copy of the conversation. Edits apply to this one request."""
    iterations: int
    response: str | None = None
    reply: "Reply | None" = None


@dataclass(slots=True, kw_only=True)
class ToolCallHookContext(HookContext):
    tool: Any
    tool_name: str
    """As the model sees it, such as `delete_file`. It also equals the declared name, but does not hash like it."""
    tool_input: dict[str, Any]
    tool_result: str | None = None


@dataclass(frozen=True, slots=True)
class Registration:
    """A hook with its filters. It may stand among an agent's own hooks."""

    point: HookPoint
    hook: Hook
    agents: frozenset[str] | None
    tools: frozenset[str] | None

    def bound(self, method: Hook) -> Registration:
        return replace(self, hook=method)

    def __call__(self, context: Any) -> Any:
        return self.hook(context)


class HookPoint:
    """A decorator that registers a global hook, bare or as `@point(agents=[roles], tools=[names])`.

    On a method it registers nothing: the project class gives the hook to its own agents.
    """

    def __init__(self, name: str, agent_field: str, result_field: str | None = None) -> None:
        self.name = name
        self.agent_field = agent_field
        self._result_field = result_field
        self._registered: tuple[Registration, ...] = ()
        self._unclaimed: tuple[Registration, ...] = ()

    @overload
    def __call__[F: Callable[..., Any]](self, hook: F, /) -> F: ...
    @overload
    def __call__[F: Callable[..., Any]](
        self, /, *, agents: Iterable[str] = ..., tools: Iterable[str] = ...
    ) -> Callable[[F], F]: ...
    def __call__(self, hook: Any = None, /, *, agents: Any = None, tools: Any = None) -> Any:
        if tools is not None and "tool" not in self.name:
            raise TypeError(f"{self.name} hooks can be limited by `agents`, but not by `tools`.")

        def register(hook: Hook) -> Hook:
            entry = Registration(self, hook, _names(agents), _names(tools))
            if _is_method(hook):
                vars(hook)["declared_hooks"] = (*vars(hook).get("declared_hooks", ()), entry)
                self._unclaimed += (entry,)
            else:
                claim_hooks(getattr(hook, "__func__", None))
                self._registered += (entry,)
            return hook

        return register if hook is None else register(hook)

    def unregister(self, hook: Hook) -> bool:
        before = self._registered
        self._registered = tuple(entry for entry in before if entry.hook != hook)
        return len(self._registered) < len(before)

    def hooks_for(self, agent: Any, role: str | None, tool_names: Sequence[str] = ()) -> Sequence[Hook]:
        """The global hooks that apply, then the agent's own."""
        own: Sequence[Hook] = getattr(agent, self.agent_field, ())
        if self._unclaimed:
            self._refuse_unclaimed()
        if not (self._registered or own):
            return own
        roles = (role, agent.role, agent.name) if agent else ()
        entries: tuple[Hook, ...] = (*self._registered, *own)
        return [
            e.hook if isinstance(e, Registration) else e
            for e in entries
            if not isinstance(e, Registration) or (_admits(e.agents, roles) and _admits(e.tools, tool_names))
        ]

    def _refuse_unclaimed(self) -> None:
        names = ", ".join(entry.hook.__qualname__ for entry in self._unclaimed)
        raise HookError(
            f"@{self.name} is on {names}, which is in no project class, so it would guard nothing. "
            f"Put @CrewBase on the class, or register the method of an instance: {self.name}(instance.method)."
        )

    async def run(self, hooks: Sequence[Hook], context: HookContext) -> None:
        """Raises `HookAborted` if a hook refuses, and `HookError` if one breaks."""
        for hook in hooks:
            try:
                verdict = await call_user(hook, context)
            except HookAborted, FatalError:
                raise
            except Exception as error:
                raise HookError(
                    f"{self._name_of(hook)} raised {type(error).__name__}: {error}. Hooks fail closed, so the "
                    "run has stopped. To refuse a call on purpose, return False or raise HookAborted."
                ) from error
            if not (verdict is None or verdict is True or verdict is context):
                self._obey(hook, verdict, context)

    def _obey(self, hook: Hook, verdict: Any, context: HookContext) -> None:
        match verdict:
            case False:
                raise HookAborted
            case Deny(reason) | (False, str(reason)):
                raise HookAborted(reason)
            case str() if self._result_field:
                setattr(context, self._result_field, verdict)
            case _:  # it may have been meant as a refusal or a redaction
                raise HookError(
                    f"{self._name_of(hook)} returned a {type(verdict).__name__}, which means nothing here, so the run "
                    "has stopped. Return None or True to go on, and False or Deny(reason) to refuse. "
                    + ("To replace the result, return text." if self._result_field else "To edit, change the context.")
                )

    def _name_of(self, hook: Hook) -> str:
        return f"The {self.name} hook {getattr(hook, '__qualname__', type(hook).__name__)}"


def claim_hooks(member: object) -> tuple[Registration, ...]:
    """The hooks declared on a member of a class, which the caller now applies."""
    declared: tuple[Registration, ...] = vars(member).get("declared_hooks", ()) if isfunction(member) else ()
    for entry in declared:
        entry.point._unclaimed = tuple(other for other in entry.point._unclaimed if other is not entry)
    return declared


def _is_method(hook: Hook) -> bool:
    """A function in a class body that takes `self` before the context."""
    if not (isfunction(hook) and isfunction(function := unwrap(hook))):
        return False
    owner = function.__qualname__.rpartition(".")[0]
    required = function.__code__.co_argcount - len(function.__defaults__ or ())
    return bool(owner) and not owner.endswith("<locals>") and required > 1


def _names(names: str | Iterable[str] | None) -> frozenset[str] | None:
    if names is None:
        return None
    return frozenset(name.strip() for name in ([names] if isinstance(names, str) else names))


def _admits(wanted: frozenset[str] | None, names: Iterable[str | None]) -> bool:
    # A tool's name has an equality of its own, which knows its other spellings.
    return wanted is None or any(
        name == each or name.strip().casefold() == each.casefold() for name in names if name for each in wanted
    )


before_llm_call = HookPoint("before_llm_call", "before_model")
after_llm_call = HookPoint("after_llm_call", "after_model", "response")
before_tool_call = HookPoint("before_tool_call", "before_tool")
after_tool_call = HookPoint("after_tool_call", "after_tool", "tool_result")

register_before_llm_call_hook, unregister_before_llm_call_hook = before_llm_call, before_llm_call.unregister
register_after_llm_call_hook, unregister_after_llm_call_hook = after_llm_call, after_llm_call.unregister
register_before_tool_call_hook, unregister_before_tool_call_hook = before_tool_call, before_tool_call.unregister
register_after_tool_call_hook, unregister_after_tool_call_hook = after_tool_call, after_tool_call.unregister


def clear_all_global_hooks() -> None:
    for point in (before_llm_call, after_llm_call, before_tool_call, after_tool_call):
        point._registered = point._unclaimed = ()
