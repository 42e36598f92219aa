"""Have a person approve a tool call."""

from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Any

from crewrt.errors import HookError
from crewrt.introspection import signature
from crewrt.runtime.questions import Question
from crewrt.runtime.step import describe
from crewrt.threads import call_user

if TYPE_CHECKING:
    from crewrt.agents.dispatch import ToolUse

_ALL_ARGUMENTS = frozenset({"args", "arguments", "kwargs", "kw", "params", "inputs", "call", "tool_input", "tool_args"})


async def seek_approval(use: "ToolUse", keywords: dict[str, Any], *, was_asked: bool) -> dict[str, Any] | None:
    """The answer, or None if the call needs none. A request that was made stands, whatever the predicate says now."""
    rule = use.tool.requires_approval
    if callable(rule) and not was_asked:
        try:
            if not await _apply(rule, keywords):
                return None
        except Exception as error:
            raise HookError(f"The requires_approval of {use.label} raised {describe(error)}.") from error
    message = use.tool.approval_message or f"Allow this call to {use.label}?"
    question = Question("approval", message, about=use.fingerprint(), tool_name=use.label, arguments=use.arguments)
    return await question.perform(use, "approval")


async def _apply(predicate: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    parameters = signature(predicate).parameters
    if any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters.values()):
        return await call_user(predicate, **keywords)
    unknown = [p for name, p in parameters.items() if name not in keywords and p.default is p.empty]
    if not unknown:
        return await call_user(predicate, **{name: keywords[name] for name in parameters if name in keywords})
    # A misspelt argument must not quietly get the whole dict, compare unequal, and let the call through.
    name, hint = unknown[0].name, str(unknown[0].annotation).lower()
    if len(unknown) == 1 and (len(name) == 1 or name in _ALL_ARGUMENTS or "dict" in hint or "mapping" in hint):
        return await call_user(predicate, dict(keywords))
    raise TypeError(f"the tool has no argument {name!r}. Take some of {list(keywords)}, or a dict named `arguments`")
