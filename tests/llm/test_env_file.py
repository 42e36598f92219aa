import os

import pytest

from crewrt import LLM
from crewrt.errors import LLMConfigurationError
from tests.model_server import KEY, claude, failure

OK = claude({"type": "text", "text": "ok"})


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_file_sets_up_a_model_and_leaves_the_environment_alone(
    server, tmp_path, monkeypatch, encoding, newline
):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "from-the-process")
    lines = [f"ANTHROPIC_API_KEY={KEY}", "# a note", f'export ANTHROPIC_BASE_URL="{server.url}"', "EMPTY", ""]
    (tmp_path / "a.env").write_bytes(newline.join(lines).encode(encoding))
    before = dict(os.environ)
    server.script(OK)

    llm = LLM.from_env("a.env", model="deepseek-v3.2", temperature=0.5)

    assert await llm.acall("Hi") == "ok"
    assert (server.headers[0]["x-api-key"], server.requests[0]["model"]) == (KEY, "deepseek-v3.2")
    assert dict(os.environ) == before
    assert KEY not in repr(llm) + str(llm.model_dump()) + repr(llm.environment)


@pytest.mark.parametrize(
    ("text", "model"),
    [
        ("MODEL=groq/m\nOPENAI_API_KEY=k", "groq/m"),
        ("GEMINI_API_KEY=k", "gemini/gemini-3.1-flash-lite"),
        ("MODEL=claude-x\nOPENAI_API_KEY=k\nANTHROPIC_API_KEY=k", "anthropic/claude-x"),
        ("MODEL=meta/x\nOPENAI_BASE_URL=http://localhost/v1", "openai/meta/x"),
    ],
)
def test_the_file_picks_the_model(tmp_path, text, model):
    (tmp_path / ".env").write_text(text, encoding="utf-8")
    assert LLM.from_env().model == model


async def test_a_fallback_given_by_name_reads_the_same_file(server, tmp_path):
    lines = [f"OPENAI_BASE_URL={server.url}", f"ANTHROPIC_BASE_URL={server.url}", f"ANTHROPIC_AUTH_TOKEN={KEY}"]
    (tmp_path / ".env").write_text("\n".join(lines), encoding="utf-8")
    server.script(failure(404), OK)
    assert await LLM.from_env(model="m", fallbacks=["anthropic/m"]).acall("Hi") == "ok"
    assert [headers.get("Authorization") for headers in server.headers] == [None, f"Bearer {KEY}"]


@pytest.mark.parametrize(("data", "message"), [(None, "can't be read"), (b"\xe9=1", "UTF-8"), (b"A=1", "no model")])
def test_an_unusable_file_says_why(tmp_path, data, message):
    if data:
        (tmp_path / ".env").write_bytes(data)
    with pytest.raises(LLMConfigurationError, match=message):
        LLM.from_env()
