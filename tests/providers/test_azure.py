import pytest

from crewrt import LLM
from crewrt.errors import LLMConfigurationError
from tests.builders import agent
from tests.model_server import KEY, responses

CHAT = "/chat/completions?api-version="


@pytest.mark.parametrize(
    ("suffix", "settings", "path"),
    [
        ("/", {}, "/openai/v1/chat/completions"),
        ("/openai/v1/", {"api_version": "2024-06-01"}, "/openai/v1/chat/completions"),
        ("", {"api_version": "2024-06-01"}, f"/openai/deployments/mine{CHAT}2024-06-01"),
        ("/openai/deployments/other", {}, f"/openai/deployments/other{CHAT}2024-10-21"),
        (f"/gate/openai/deployments/d{CHAT}2025-01-01", {}, f"/gate/openai/deployments/d{CHAT}2025-01-01"),
        ("", {"api": "responses", "api_version": "2024-06-01"}, "/openai/v1/responses"),
        ("", {"api": "responses", "api_version": "2025-04-01"}, "/openai/responses?api-version=2025-04-01"),
        ("/openai/deployments/mine", {"api": "responses"}, "/openai/v1/responses"),
    ],
)
async def test_each_form_of_address(server, suffix, settings, path):
    server.script(responses() if "api" in settings else "ok")
    await LLM("azure/mine", endpoint=server.url.removesuffix("/v1") + suffix, api_key=KEY, **settings).complete("Hi")
    assert (server.paths, server.headers[0]["api-key"], server.requests[0]["model"]) == ([path], KEY, "mine")
    assert "Authorization" not in server.headers[0]


@pytest.mark.parametrize(
    ("key", "address", "version", "header"),
    [
        ("AZURE_API_KEY", "AZURE_API_BASE", "AZURE_API_VERSION", "api-key"),
        ("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_ENDPOINT", "OPENAI_API_VERSION", "api-key"),
        ("AZURE_OPENAI_AD_TOKEN", "AZURE_ENDPOINT", "OPENAI_API_VERSION", "Authorization"),
    ],
)
async def test_the_environment_sets_it_up(server, monkeypatch, key, address, version, header):
    for name, value in {key: KEY, address: server.url.removesuffix("/v1"), version: "2024-10-21"}.items():
        monkeypatch.setenv(name, value)
    server.script("ok")

    output = await agent("azure/gpt-4o-mini").kickoff("Hi")

    assert server.paths == [f"/openai/deployments/gpt-4o-mini{CHAT}2024-10-21"]
    assert server.headers[0][header].endswith(KEY)
    assert output.cost > 0


@pytest.mark.parametrize(
    ("name", "version", "limit"),
    [("mine", None, "max_completion_tokens"), ("mine", "2024-06-01", "max_tokens"), ("Mistral-3", None, "max_tokens")],
)
async def test_the_token_limit_has_the_name_that_the_deployment_knows(server, name, version, limit):
    await server.script("ok").llm(f"azure/{name}", api_version=version, max_tokens=5).complete("Hi")
    assert server.requests[0][limit] == 5


def test_a_missing_address_names_its_variable():
    with pytest.raises(LLMConfigurationError, match="AZURE_ENDPOINT"):
        LLM("azure/mine", api_key=KEY).check()
