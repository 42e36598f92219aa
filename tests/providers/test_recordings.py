"""Real responses, each read whole and in small pieces."""

import json
import random

import pytest

from crewrt import LLMError
from tests.builders import ROOT
from tests.model_server import Raw

WIRE = ROOT.parent / "shared" / "wire"
PREFIXES = {"openai-chat": "openai", "openai-responses": "openai", "anthropic": "anthropic", "gemini": "gemini"}
FILES = sorted(file for protocol in PREFIXES for file in (WIRE / protocol).glob("*.json"))
ABSENT = pytest.param(None, id="absent", marks=pytest.mark.skip(reason="the recordings are not in ../shared/wire"))


def cut(data, longest):
    sizes, start = random.Random(longest), 0
    while start < len(data):
        size = sizes.randint(1, longest)
        yield data[start : start + size]
        start += size


@pytest.mark.parametrize("longest", [10**9, 7, 300], ids=["whole", "tiny", "medium"])
@pytest.mark.parametrize(
    "file", [pytest.param(file, id=f"{file.parent.name}-{file.stem}") for file in FILES] or [ABSENT]
)
async def test_a_recorded_response_is_read_right(server, file, longest):
    recording = json.loads(file.read_bytes())
    expected, pieces = recording["expected"], list(cut(recording["body"].encode(), longest))
    server.script(Raw(pieces, recording["status"], {"Content-Type": recording["content_type"]}))
    api = "responses" if recording["protocol"] == "openai-responses" else "completions"
    llm = server.llm(f"{PREFIXES[recording['protocol']]}/m", api=api, max_retries=0)
    call = llm.complete("Hi", stream=recording["stream"])

    if expected.get("error"):
        with pytest.raises(LLMError) as raised:
            await call
        assert expected["message_contains"] in str(raised.value)
        assert ("context-overflow" in file.name) == (type(raised.value).__name__ == "ContextWindowError")
        return
    reply = await call
    assert reply.text == expected["text"]
    assert [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls] == expected["tool_calls"]
    assert all(call.id and not call.problem for call in reply.tool_calls)
    assert reply.usage.prompt_tokens == (expected["input_tokens"] or 0)
    assert reply.usage.completion_tokens == (expected["output_tokens"] or 0)
