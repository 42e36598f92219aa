"""A user's function or object as the model."""

from collections.abc import AsyncIterable, Callable, Iterator, Mapping
from dataclasses import replace
from inspect import Parameter, isasyncgenfunction, signature
from typing import Any

from pydantic import BaseModel

from crewrt.errors import LLMError
from crewrt.llm.messages import Listener, Reply, Request, ToolCall
from crewrt.llm.model import CustomLLM
from crewrt.llm.registry import Vendor
from crewrt.threads import call_user, in_thread
from crewrt.usage import UsageMetrics

_COUNTS = [name for name in UsageMetrics.model_fields if name != "estimated"]


class CustomModel:
    def __init__(self, llm: CustomLLM, vendor: Vendor, model: str) -> None:
        target = llm.target
        self._function = getattr(target, "acall", None) or getattr(target, "call", target)
        self._parameters = signature(self._function).parameters
        read_usage = getattr(target, "get_usage_metrics", None) or getattr(target, "get_token_usage_summary", None)
        self._meter = Meter(read_usage, cumulative=not hasattr(target, "get_usage_metrics")) if read_usage else None

    async def complete(self, request: Request, listener: Listener | None) -> Reply:
        if self._meter is None:
            return await self._reply(request, listener)
        before = await self._meter.begin()
        try:
            reply = await self._reply(request, listener)
        finally:
            usage = await self._meter.end(before)
        return replace(reply, usage=usage) if usage else reply

    async def _reply(self, request: Request, listener: Listener | None) -> Reply:
        args, kwargs = self._arguments(request)
        if isasyncgenfunction(self._function):
            result = self._function(*args, **kwargs)
        else:
            result = await call_user(self._function, *args, **kwargs)
        if isinstance(result, Iterator):
            result = _pulled_in_threads(result)
        if not isinstance(result, AsyncIterable):
            return as_reply(result)
        texts = []
        async for text in result:
            if text:  # a vendor's stream has None in the deltas that hold no text
                texts.append(text)
                if listener is not None:
                    await listener("text", (text,))
        return as_reply("".join(texts))

    def _arguments(self, request: Request) -> tuple[list[Any], dict[str, Any]]:
        """Pass the options that the function names, or all of them if it has a second, required parameter."""
        offered = () if request.tool_choice == "none" else request.tools
        options: dict[str, Any] = {
            "tools": [tool.as_function() for tool in offered],
            "tool_choice": request.tool_choice,
            "response_format": request.output.parameters if request.output else None,
        }
        if request.parallel_tool_calls is not None:
            options["parallel_tool_calls"] = request.parallel_tool_calls
        parameters = list(self._parameters.values())
        takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
        args: list[Any] = [[message.copy() for message in request.messages]]
        for second in parameters[1:2]:
            is_positional = second.kind <= Parameter.POSITIONAL_OR_KEYWORD and second.name not in options
            if is_positional and (second.default is second.empty or second.name == "options"):
                return [*args, options], {}
        return args, {name: value for name, value in options.items() if takes_any or name in self._parameters}


class Meter:
    """Reads one call's usage from an object that reports either its last call or a running total."""

    def __init__(self, read: Callable[[], Any], *, cumulative: bool) -> None:
        self._read = read
        self._cumulative = cumulative
        self._seen: dict[str, int] = {}
        self._in_flight = self._begun = 0

    async def begin(self) -> int | None:
        """Return a ticket that tells `end` whether this call had the object to itself."""
        alone = not self._in_flight
        self._in_flight += 1
        self._begun += 1
        if alone:
            self._seen = await self._counts()
        return self._begun if alone else None

    async def end(self, ticket: int | None) -> UsageMetrics | None:
        """None when the counts can't be told apart from another call's, so that they are estimated instead."""
        self._in_flight -= 1
        counts = await self._counts()
        seen, self._seen = self._seen, counts
        requests = counts["successful_requests"]
        self._cumulative |= requests > max(seen.get("successful_requests", 0), 1)
        if self._cumulative:
            grown = {name: count - seen.get(name, 0) for name, count in counts.items()}
            if grown["successful_requests"] != 1 and ticket != self._begun:
                return None
            counts = grown if any(grown.values()) and min(grown.values()) >= 0 else counts
        total = counts["total_tokens"] or counts["prompt_tokens"] + counts["completion_tokens"]
        counts = {**counts, "total_tokens": total, "successful_requests": counts["successful_requests"] or 1}
        return UsageMetrics.model_validate(counts) if total else None

    async def _counts(self) -> dict[str, int]:
        report = self._read()  # not in a thread: no other call may finish between this one and its reading
        if hasattr(report, "__await__"):
            report = await report
        return {
            name: (report.get(name) if isinstance(report, Mapping) else getattr(report, name, 0)) or 0
            for name in _COUNTS
        }


def as_reply(result: Any) -> Reply:
    """Read what a function gave: text, a model, a `Reply`, or tool calls as `ToolCall`s or dicts."""
    if isinstance(result, Reply):
        return replace(result, tool_calls=[replace(call) for call in result.tool_calls])
    if isinstance(result, str | BaseModel):
        return Reply(result if isinstance(result, str) else result.model_dump_json(), finish_reason="stop")
    if isinstance(result, Mapping) and result.keys() & {"content", "tool_calls"}:
        return Reply(result.get("content") or "", [_as_call(call) for call in result.get("tool_calls") or ()])
    calls = result if isinstance(result, list | tuple) else [result]
    return Reply(tool_calls=[_as_call(call) for call in calls], finish_reason="tool_calls")


def _as_call(call: Any) -> ToolCall:
    if isinstance(call, ToolCall):
        return replace(call)
    if isinstance(call, Mapping):
        function = call.get("function", call)
        if name := function.get("name") or function.get("tool_name"):
            return ToolCall.parse(name, function.get("arguments"), call.get("id"))
    raise LLMError(
        f"A function used as a model returned a {type(call).__name__}. Return text, or a tool call such as "
        "{'tool_name': 'search', 'arguments': {'query': 'bees'}}, or a list of those."
    )


async def _pulled_in_threads(texts: Iterator[str]) -> AsyncIterable[str]:
    end: Any = object()
    while (text := await in_thread(next, texts, end)) is not end:
        yield text
