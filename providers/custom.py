"""A user's function or object as the model."""

from collections.abc import AsyncIterable, Coroutine, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from inspect import Parameter, isasyncgenfunction
from typing import Any
from weakref import WeakValueDictionary

from pydantic import BaseModel

from crewrt.errors import LLMError
from crewrt.introspection import signature
from crewrt.llm.call import bill_failure
from crewrt.llm.messages import Listener, Reply, Request, ToolCall
from crewrt.llm.model import CustomLLM
from crewrt.llm.registry import Vendor
from crewrt.threads import call_user, in_thread
from crewrt.usage import UsageMetrics

_COUNTS = [name for name in UsageMetrics.model_fields if name != "estimated"]

_meters: WeakValueDictionary[int, Meter] = WeakValueDictionary()
"""One for each object, by its id, however many agents it was given to."""


class CustomModel:
    def __init__(self, llm: CustomLLM, vendor: Vendor, model: str) -> None:
        target = llm.target
        self._function = getattr(target, "acall", None) or getattr(target, "call", target)
        self._parameters = signature(self._function).parameters
        has_usage = getattr(target, "get_usage_metrics", None) or getattr(target, "get_token_usage_summary", None)
        self._meter = _meters.setdefault(id(target), Meter(target)) if has_usage else None

    def complete(self, request: Request, listener: Listener | None) -> Coroutine[Any, Any, Reply]:
        return self._reply(request, listener) if self._meter is None else self._metered(self._meter, request, listener)

    async def _metered(self, meter: Meter, request: Request, listener: Listener | None) -> Reply:
        with meter.in_use() as is_first:
            if is_first:
                await meter.start()
            try:
                reply = await self._reply(request, listener)
            except BaseException:
                bill_failure(await meter.read(failed=True))
                raise
            usage = await meter.read(failed=False)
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

    def __init__(self, target: Any) -> None:
        self._target = target  # held, so that no other object can take its id
        self._read = getattr(target, "get_usage_metrics", None) or target.get_token_usage_summary
        self._cumulative = not hasattr(target, "get_usage_metrics")
        self._seen: dict[str, int] = {}
        self._in_flight = 0
        self._overlap = self._mixed = self._varies = False

    @contextmanager
    def in_use(self) -> Iterator[bool]:
        """Gives whether the object was idle. Counts that got mixed stay so until it is idle again."""
        self._overlap = self._in_flight > 0
        self._mixed &= self._overlap
        self._in_flight += 1
        try:
            yield not self._overlap
        finally:
            self._in_flight -= 1

    async def start(self) -> None:
        self._seen = await self._counts()

    async def read(self, *, failed: bool) -> UsageMetrics | None:
        """None when the counts can't be told apart from another call's, so that they are estimated instead."""
        counts = await self._counts()
        seen, self._seen = self._seen, counts
        grown = {name: count - seen.get(name, 0) for name, count in counts.items()}
        self._cumulative |= counts["successful_requests"] > max(seen.get("successful_requests", 0), 1)
        self._varies |= counts != seen
        if self._overlap:
            # A total is clear while each call that ends has added one request. The last call could be any of them.
            self._mixed |= failed or (grown["successful_requests"] != 1 if self._cumulative else self._varies)
        if self._mixed or (failed and counts == seen):
            return None
        if self._cumulative and any(grown.values()) and min(grown.values()) >= 0:
            counts = grown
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
