import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from crewrt import LLMError, Memory
from crewrt.errors import ConfigurationError


@pytest.fixture
async def endpoint():
    async def embeddings(request):
        body = await request.json()
        server.seen.append((request.headers.get("Authorization"), body))
        if server.failures:
            status, message = server.failures.pop()
            return web.json_response({"error": {"message": message}}, status=status, headers={"retry-after-ms": "1"})
        vectors = [[float("cat" in text or "kitten" in text), float("truck" in text)] for text in body["input"]]
        return web.json_response({"data": [{"index": n, "embedding": v} for n, v in enumerate(vectors)][::-1]})

    app = web.Application()
    app.router.add_post("/v1/embeddings", embeddings)
    server = TestServer(app)
    server.seen, server.failures = [], []
    async with server:
        yield server


@pytest.mark.parametrize(
    ("provider", "key", "path"), [("openai", "api_base", "/v1"), ("ollama", "url", "/api/embeddings")]
)
async def test_an_endpoint_in_crewais_form_is_used_and_retried(endpoint, provider, key, path, place):
    config = {key: str(endpoint.make_url(path)), "model_name": "small", "api_key": "secret-key", "dimensions": 2}
    memory = Memory(place, embedder={"provider": provider, "config": config})
    endpoint.failures.append((429, "slow down"))
    memory.remember("a cat")
    memory.remember("a truck")

    assert [record.content for record in await memory.recall("kitten")] == ["a cat"]
    assert endpoint.seen[-1] == ("Bearer secret-key", {"model": "small", "dimensions": 2, "input": ["kitten"]})


async def test_a_refused_key_is_explained_and_not_repeated(endpoint, monkeypatch):
    memory = Memory(embedder={"provider": "openai", "config": {"headers": {"X-Token": "secret-token"}}})
    monkeypatch.setenv("OPENAI_BASE_URL", str(endpoint.make_url("/v1")))
    monkeypatch.setenv("OPENAI_API_KEY", "secret-key")
    endpoint.failures.append((401, "Bad key secret-key or secret-token"))

    with pytest.raises(LLMError, match="OPENAI_API_KEY") as caught:
        await memory.recall("cat")
    assert "secret-" not in str(caught.value)
    assert len(endpoint.seen) == 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"provider": "cohere"}, "no embedder provider"),
        ({"provider": "openai", "config": {"modle": "x"}}, "has no 'modle'"),
        ({"provider": "vllm"}, "needs a model"),
        ({"provider": "custom"}, "embedding_callable"),
        (7, "An embedder is"),
    ],
)
def test_an_embedder_that_cannot_work_is_refused_at_once(given, message):
    with pytest.raises(ConfigurationError, match=message):
        Memory(embedder=given)


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="onnxruntime has no build for it")
async def test_minilm_finds_what_shares_no_word_with_the_question():
    lexical, hybrid = Memory(), Memory(embedder="local")
    for memory in (lexical, hybrid):
        for text in ("The physician prescribed antibiotics", "Our invoice is overdue", "It snowed all night. " * 200):
            memory.remember(text)

    assert await lexical.recall("Which medicine did my doctor give me?") == []
    assert [record.content for record in await hybrid.recall("Which medicine did my doctor give me?")] == [
        "The physician prescribed antibiotics"
    ]
