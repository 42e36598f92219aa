import pytest
from pydantic import BaseModel, Field

from crewrt import LLMError
from crewrt.errors import LLMConnectionError
from tests.builders import agent, chunks_of
from tests.model_server import KEY, Chat, Raw, claude, failure, sse

THINKING = [{"type": "thinking", "thinking": "", "signature": "sig"}, {"type": "redacted_thinking", "data": "xyz"}]
START = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 7, "output_tokens": 1}}}
TEXT = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Half"}}


def text(words):
    return {"type": "text", "text": words}


def use(call_id="t1", name="nothing", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def nothing() -> None:
    """Do nothing."""


async def test_the_request_has_anthropics_shape(server):
    server.script(claude(use("a"), use("b", "missing")), claude(text("done")))

    await agent(server.llm("anthropic/claude"), nothing).kickoff("Go")

    body = server.requests[1]
    assert (server.paths[0], server.headers[0]["x-api-key"]) == ("/v1/messages", KEY)
    assert server.headers[0]["anthropic-version"] == "2023-06-01"
    assert body["system"].startswith("You are Helper.")
    assert body["max_tokens"] > 0
    assert body["tools"][0]["input_schema"]["type"] == "object"
    assert [turn["role"] for turn in body["messages"]] == ["user", "assistant", "user"]
    empty, failed = body["messages"][2]["content"]
    assert empty == {"type": "tool_result", "tool_use_id": "a"}
    assert failed["is_error"] is True


async def test_thinking_goes_back_whole_and_in_place_across_a_checkpoint(server, checkpoint):
    turn = [THINKING[0], text("One. "), THINKING[1], text("Two."), use()]
    server.script(claude(*turn), failure(400), claude(text("done")))
    worker = agent(server.llm("anthropic/claude"), nothing, checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await worker.kickoff("Go", run_id="r")

    await worker.resume("r")

    assert server.requests[2]["messages"][1]["content"] == turn


async def test_another_providers_thinking_is_left_out(server):
    server.script(claude(*THINKING, text("Hi")), claude(text("Again")), "Plain")
    first = await agent(server.llm("anthropic/a")).kickoff("Go")
    history = [*first.messages, {"role": "user", "content": "More"}]

    await agent(server.llm("anthropic/b")).kickoff(history)
    await agent(server.llm("openai/c")).kickoff(history)

    assert server.requests[1]["messages"][1]["content"] == [text("Hi")]
    assert server.requests[2]["messages"][2] == {"role": "assistant", "content": "Hi"}


async def test_an_empty_turn_is_not_sent_back(server):
    server.script(claude(use()), claude(), claude(text("ok")))
    worker = agent(server.llm("anthropic/claude"), nothing)

    first = await worker.kickoff("Go")
    await worker.kickoff([*first.messages, {"role": "user", "content": "Well?"}])

    turns = server.requests[2]["messages"]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "user"]
    assert [block["type"] for block in turns[2]["content"]] == ["tool_result", "text"]


async def test_cached_tokens_count_the_same_on_both_protocols(server):
    server.script(
        claude(text("a"), usage={"input_tokens": 10, "cache_read_input_tokens": 1000, "output_tokens": 1}),
        Chat(
            "a", usage={"prompt_tokens": 1010, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 1000}}
        ),
    )
    first, second = await server.llm("anthropic/m").complete("Hi"), await server.llm().complete("Hi")
    assert first.usage == second.usage
    assert (first.usage.prompt_tokens, first.usage.cached_prompt_tokens) == (1010, 1000)


async def test_the_forced_answer_keeps_the_tools_defined_but_off(server):
    server.script(claude(use()), claude(text("done")))
    await agent(server.llm("anthropic/m"), nothing, max_iter=1).kickoff("Go")
    assert server.requests[1]["tool_choice"] == {"type": "none"}
    assert server.requests[1]["tools"]


async def test_a_call_that_the_limit_cut_off_is_not_run(server):
    reply = await server.script(claude(use(path="a"), stop="max_tokens")).llm("anthropic/m").complete("Hi")
    assert "cut off" in reply.tool_calls[0].problem


async def test_an_overload_in_mid_stream_is_retried_with_a_reset(server):
    overloaded = 'event: error\ndata: {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}\n\n'
    server.script(Raw([sse(START, TEXT), overloaded]), Raw([sse(START, TEXT, {"type": "message_stop"})]))

    chunks, output = await chunks_of(agent(server.llm("anthropic/m")).stream("Go"))

    assert [chunk.type for chunk in chunks] == ["text", "reset", "text"]
    assert (output.token_usage.prompt_tokens, output.token_usage.successful_requests) == (14, 1)


async def test_a_stream_with_no_end_is_cut_off(server):
    with pytest.raises(LLMConnectionError, match="cut off"):
        await server.script(Raw([sse(START, TEXT)])).llm("anthropic/m", max_retries=0).complete("Hi", stream=True)


async def test_bounds_move_into_the_description_of_an_output_schema(server):
    class Score(BaseModel):
        value: int = Field(ge=1)
        note: str = ""

    await server.script(claude(text("{}"))).llm("anthropic/m").complete("Hi", response_format=Score)

    schema = server.requests[0]["output_config"]["format"]["schema"]
    assert schema["properties"]["value"] == {"type": "integer", "description": "(minimum: 1)"}
    assert (schema["required"], schema["additionalProperties"]) == (["value"], False)
