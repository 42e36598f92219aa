import pytest

from crewrt import LLM, LLMError
from crewrt.errors import LLMConfigurationError, LLMConnectionError
from crewrt.hooks import after_llm_call
from tests.builders import agent, chunks_of
from tests.model_server import Raw, failure, responses, sse

THOUGHT = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "opaque"}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "ping", "arguments": "{}"}
HALF = {"type": "response.output_text.delta", "delta": "Half"}


def said(text, **fields):
    return {"type": "message", "id": "msg_1", "content": [{"type": "output_text", "text": text}], **fields}


def ping() -> str:
    return "pong"


@pytest.mark.parametrize("stream", [False, True])
async def test_reasoning_and_phase_go_back_in_order_across_a_checkpoint(server, checkpoint, stream):
    server.script(responses(THOUGHT, said("Wait.", phase="commentary"), CALL), failure(400), responses(said("done")))
    worker = agent(server.llm(api="responses", stream=stream), ping, checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await worker.kickoff("Go", run_id="r")

    assert (await worker.resume("r")).raw == "done"

    thought, message, call, result = server.requests[2]["input"][2:]
    assert (server.paths[0], server.requests[0]["tools"][0]["strict"]) == ("/v1/responses", False)
    assert (thought, message["phase"], message["id"], call) == (THOUGHT, "commentary", "msg_1", CALL)
    assert result == {"type": "function_call_output", "call_id": "call_1", "output": "pong"}


async def test_reasoning_that_the_server_would_refuse_is_left_out(server):
    @after_llm_call
    def silence(context):
        context.response = ""

    unreadable = {"type": "reasoning", "id": "rs_2", "summary": []}
    server.script(responses(THOUGHT, said("secret"), unreadable, CALL, THOUGHT), responses(said("")))

    await agent(server.llm(api="responses"), ping).kickoff("Go")

    assert [(item["type"], item.get("id")) for item in server.requests[1]["input"][2:]] == [
        ("function_call", None),
        ("function_call_output", None),
    ]


@pytest.mark.parametrize(
    "event",
    [
        {"type": "error", "code": "server_error", "message": "Busy"},
        {"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded", "message": "Busy"}}},
    ],
)
async def test_a_failure_in_mid_stream_is_retried_with_a_reset(server, event):
    server.script(Raw([sse(HALF), sse(event)]), responses(said("Whole")))
    chunks, output = await chunks_of(agent(server.llm(api="responses")).stream("Go"))
    assert ([chunk.type for chunk in chunks], output.raw) == (["text", "reset", "text"], "Whole")


async def test_a_stream_with_no_end_is_cut_off(server):
    with pytest.raises(LLMConnectionError, match="cut off"):
        await server.script(Raw([sse(HALF)])).llm(api="responses", max_retries=0).complete("Hi", stream=True)


async def test_a_call_that_the_limit_cut_off_is_not_run(server):
    cut = {**CALL, "arguments": "", "status": "incomplete"}
    server.script(responses(cut, status="incomplete", incomplete_details={"reason": "max_output_tokens"}))
    reply = await server.llm(api="responses").complete("Hi")
    assert reply.finish_reason == "length"
    assert "cut off" in reply.tool_calls[0].problem


async def test_a_model_with_no_encrypted_reasoning_is_not_asked_for_it_again(server):
    server.script(failure(400, "Encrypted content is not supported with this model."), responses(said("ok")))
    llm = server.llm(api="responses")
    assert [await llm.acall("Hi"), await llm.acall("Hi")] == ["ok", "ok"]
    assert ["include" in body for body in server.requests] == [True, False, False]


def test_a_vendor_without_the_protocol_says_so():
    with pytest.raises(LLMConfigurationError, match="no Responses API"):
        LLM("anthropic/m", api="responses")
