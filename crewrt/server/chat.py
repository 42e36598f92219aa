"""Chat Completions, so that any OpenAI client can talk to what is served."""

import json
from collections.abc import Callable
from contextlib import suppress
from json.encoder import encode_basestring_ascii as quote
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field

from crewrt.agents.agent import Agent
from crewrt.agents.handoffs import team_of
from crewrt.runtime.values import fingerprint_of
from crewrt.server.callers import Refusal
from crewrt.server.catalog import Order
from crewrt.server.ending import answer_in
from crewrt.server.follower import Follower
from crewrt.server.guard import refuse
from crewrt.server.schemas import ChatMessage
from crewrt.server.sending import CALLER, RUNS, read_body, reply
from crewrt.server.served import ServedRun
from crewrt.server.wire import TEXT, Entry, shown_error, shown_requests
from crewrt.usage import total_usage

ACTED = web.AppKey("crewrt_acted", dict[str, str])
"""The latest requests whose runs have called a tool, each with that run's id."""

_NO_RETRY = {"x-should-retry": "false"}  # or the client would start the run again, and its tools would act twice


class StreamOptions(BaseModel):
    include_usage: bool = False


class TextFormat(BaseModel):
    type: Literal["text"]


class ChatRequest(BaseModel):
    """Sampling settings are the agent's own, and are ignored. What would change the reply's shape is refused."""

    model_config = ConfigDict(defer_build=True)

    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = 1
    tools: list[Any] | None = Field(default=None, max_length=0)
    response_format: TextFormat | None = None


async def list_models(request: web.Request) -> web.Response:
    """What is served, by name."""
    return reply({"object": "list", "data": [_model(request, name) for name in request.app[RUNS].catalog.targets]})


async def get_model(request: web.Request) -> web.Response:
    """One agent, crew or flow that is served, by its name."""
    return reply(_model(request, request.app[RUNS].catalog.name_for(request.match_info["name"])))


def _model(request: web.Request, name: str) -> dict[str, Any]:
    kind = request.app[RUNS].catalog.targets[name].run_kind
    return {"id": name, "object": "model", "created": 0, "owned_by": "crewrt", "kind": kind}


async def complete_chat(request: web.Request) -> web.StreamResponse:
    """Talk to an agent, with its name as the model. A disconnect cancels the run."""
    runs, caller, body = request.app[RUNS], request[CALLER], await read_body(request, ChatRequest)
    order = Order(runs.catalog.name_for(body.model), caller.owner, detailed=caller.may_inspect, attached=True)
    messages = [each.model_dump() for each in body.messages]
    key, acted = fingerprint_of(caller.owner, order.name, messages), request.app[ACTED]
    if key in acted and request.headers.get("x-stainless-retry-count", "0") != "0":
        # The official clients send a request again when their timeout passes.
        message = f"The first try has called tools, so it is not repeated. See /v1/runs/{acted[key]}."
        return refuse(Refusal(409, "conflict", message), **_NO_RETRY)

    def note_action() -> None:
        acted[key] = run.id
        if len(acted) > runs.settings.max_runs + runs.settings.max_retained:
            del acted[next(iter(acted))]

    async with runs.attached(caller, order, {"messages": messages}) as run:
        async with Follower(request, run.feed, watchful=True) as client:
            completion = Completion(run, body, note_action, detailed=caller.may_inspect)
            try:
                with suppress(ConnectionError):
                    return await (completion.stream(client) if body.stream else completion.whole(client))
            except Refusal as refusal:
                if not client.response.prepared:
                    return refuse(refusal, **_NO_RETRY)
                with suppress(ConnectionError):
                    await client.send(f"data: {json.dumps(refusal.body)}\n\n")
        return client.response


class Completion:
    def __init__(self, run: ServedRun, body: ChatRequest, on_action: Callable[[], None], *, detailed: bool) -> None:
        self._run, self._on_action, self._detailed = run, on_action, detailed
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {"id": f"chatcmpl-{run.id}", "created": int(run.created_at), "model": body.model}
        self._opening = "data: " + json.dumps({**self._head, "object": "chat.completion.chunk"})[:-1] + ',"choices":['
        # A crew's answer, or a structured one, is known only at the end.
        self._is_live = isinstance(run.target, Agent) and not any(each.response_format for each in team_of(run.target))
        self._spoken: dict[str, None] = {}
        self._finish_reason = "stop"

    async def whole(self, client: Follower) -> web.Response:
        async for entries in client.batches():
            for entry in entries:
                self._note(entry)
        message = {"role": "assistant", "content": self._answer(), "refusal": None}
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason, "logprobs": None}
        return reply({**self._head, "object": "chat.completion", "choices": [choice], "usage": self._usage()})

    async def stream(self, client: Follower) -> web.StreamResponse:
        """The headers wait for the first text, so that an early failure has a status of its own."""
        async for entries in client.batches():
            frames = []
            try:
                for entry in entries:
                    frames.append(self._frames(entry))
            finally:
                if (text := "".join(frames)) or not entries:
                    await client.send(text)
        answer = self._answer()
        end = "" if self._spoken else self._text(Entry(TEXT, "", "", [answer]))
        end += f'{self._opening}{{"index":0,"delta":{{}},"finish_reason":"{self._finish_reason}"}}]}}\n\n'
        if self._with_usage:
            end += f'{self._opening}],"usage":{json.dumps(self._usage())}}}\n\n'
        await client.send(end + "data: [DONE]\n\n")
        return client.response

    def _frames(self, entry: Entry) -> str:
        if entry.type == TEXT:  # not that of agents inside its tools
            return self._text(entry) if self._is_live and entry.path.count("/") == 1 else ""
        if (entry.type == "llm_stream_reset" and entry.path in self._spoken) or (
            entry.type == "reset" and self._spoken
        ):
            raise Refusal(502, "server_error", "The answer broke off after a part was sent. Send the request again.")
        self._note(entry)
        return ""

    def _text(self, entry: Entry) -> str:
        before, after = self._opening + '{"index":0,"delta":{', '},"finish_reason":null}]}\n\n'
        frames = [f'{before}"content":{quote(text)}{after}' for text in entry.texts]
        if entry.path not in self._spoken:  # it speaks again after a tool call
            first = '"content":"\\n\\n"' if self._spoken else '"role":"assistant","content":""'
            frames.insert(0, before + first + after)
            self._spoken[entry.path] = None
        return "".join(frames)

    def _note(self, entry: Entry) -> None:
        if entry.type == "tool_usage_started":
            self._on_action()
        elif entry.type == "llm_call_completed" and entry.path.count("/") == 1:
            self._finish_reason = "length" if entry.fields().get("finish_reason") == "length" else "stop"

    def _answer(self) -> str:
        run, ending = self._run, self._run.ending
        if ending.status == "paused":
            message = f"The run waits for a person. Answer with POST /v1/runs/{run.id}/answers."
            raise Refusal(409, "run_paused", message, run_id=run.id, requests=shown_requests(ending.requests))
        if ending.status != "completed":
            error = ending.error and shown_error(ending.error, detailed=self._detailed)
            raise Refusal(502, "server_error", error or f"The run was {ending.status}.", run_id=run.id)
        return answer_in(ending.output)

    def _usage(self) -> dict[str, Any]:
        return total_usage(self._run.charges).model_dump(include={"prompt_tokens", "completion_tokens", "total_tokens"})
