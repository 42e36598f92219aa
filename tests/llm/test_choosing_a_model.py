import asyncio

import pytest

from crewrt import LLM, Agent, LLMError, UsageMetrics, register_llm_provider, unregister_llm_provider
from crewrt.errors import ConfigurationError, LLMConfigurationError
from tests.builders import agent, chunks_of, crew
from tests.model_server import Raw, failure


def test_an_unknown_prefix_names_the_nearest_and_the_alternatives():
    with pytest.raises(LLMConfigurationError, match=r"Did you mean 'anthropic'.*base_url"):
        LLM("antropic/claude")


@pytest.mark.parametrize(
    ("model", "variable"),
    [("gpt-4o-mini", "OPENAI_API_KEY"), ("claude-haiku-4-5", "ANTHROPIC_API_KEY"), ("groq/m", "GROQ_API_KEY")],
)
def test_a_missing_key_names_its_variable(model, variable):
    with pytest.raises(LLMConfigurationError, match=variable):
        LLM(model).check()


async def test_no_model_at_all_lists_the_ways_to_set_one():
    with pytest.raises(LLMConfigurationError, match=r"llm=.*MODEL.*OPENAI_API_KEY.*local/"):
        await Agent(role="Helper").kickoff("Hi")


@pytest.mark.parametrize(
    ("variables", "model"),
    [
        ({"MODEL": "a", "MODEL_NAME": "b"}, "a"),
        ({"MODEL_NAME": "b", "OPENAI_MODEL_NAME": "c"}, "b"),
        ({"OPENAI_MODEL_NAME": "c", "OPENAI_API_KEY": "k"}, "c"),
        ({"OPENAI_API_KEY": "k"}, "gpt-4.1-mini"),
        ({"DEEPSEEK_API_KEY": "k"}, "deepseek-chat"),
    ],
)
async def test_the_environment_picks_the_model(server, monkeypatch, variables, model):
    for name, value in {"OPENAI_BASE_URL": server.url, "DEEPSEEK_BASE_URL": server.url, **variables}.items():
        monkeypatch.setenv(name, value)
    server.script("ok")
    await Agent(role="Helper").kickoff("Hi")
    assert server.requests[0]["model"] == model


@pytest.mark.parametrize(
    ("model", "sent"),
    [("openrouter/openai/gpt", "openai/gpt"), ("hosted_vllm/a/b", "a/b"), ("meta-llama/x", "meta-llama/x")],
)
async def test_only_a_known_prefix_is_stripped(server, model, sent):
    await server.script("ok").llm(model).complete("Hi")
    assert server.requests[0]["model"] == sent


async def test_a_bare_ollama_host_gets_its_path_and_no_other_vendors_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-other")
    server.script("ok")
    await LLM("ollama/m", base_url=server.url.removesuffix("/v1")).complete("Hi")
    assert server.paths == ["/v1/chat/completions"]
    assert "Authorization" not in server.headers[0]


@pytest.mark.parametrize("settings", [{"base_url": "localhost:8000"}, {"api_key": "a\r\nX: b"}])
def test_a_malformed_address_or_key_is_refused(settings):
    with pytest.raises(LLMConfigurationError):
        LLM("vllm/m", **settings).check()


async def test_a_setting_assigned_later_takes_effect(server):
    llm = server.script("ok").llm()
    await llm.complete("Hi")
    llm.temperature = 0.5
    await llm.complete("Hi")
    assert [request.get("temperature") for request in server.requests] == [None, 0.5]


async def test_a_registered_name_wins_over_a_prefix():
    helper = agent("local/research")
    register_llm_provider("local/research", lambda messages: "registered")
    try:
        assert (await helper.kickoff("Hi")).raw == "registered"
        assert await LLM("local/research").acall("Hi") == "registered"
    finally:
        unregister_llm_provider("local/research")


@pytest.fixture
def register():
    names = []
    yield lambda name, model: (names.append(name), register_llm_provider(name, model))
    for name in names:
        unregister_llm_provider(name)


async def test_settings_beside_a_registered_name_win_and_the_rest_is_kept(server, register):
    server.script(lambda body: failure(401) if body["model"] == "down" else "ok")
    llm = LLM("fast", temperature=0, max_tokens=50, stop="END", base_url=None)
    register("fast", server.llm("openai/down", temperature=1, seed=7, fallbacks=[server.llm("openai/spare")]))

    assert await llm.acall("Hi") == (await agent(llm).kickoff("Hi")).raw == await LLM("fast").acall("Hi") == "ok"

    sent = [[body.get(key) for key in ("temperature", "max_tokens", "stop", "seed")] for body in server.requests[::2]]
    assert sent == [[0, 50, "END", 7], [0, 50, "END", 7], [1, None, None, 7]]


async def test_a_model_can_be_registered_under_its_own_name(server, register):
    def echo(messages):
        return "echo"

    register("echo", echo)
    register("openai/test", server.script("ok").llm(seed=7))

    assert [await LLM(name, temperature=0).acall("Hi") for name in ("echo", "openai/test")] == ["echo", "ok"]
    assert (server.requests[0]["seed"], server.requests[0]["temperature"]) == (7, 0)


async def test_a_function_is_a_model_with_usage_marked_as_an_estimate():
    def add(a: int, b: int) -> int:
        return a + b

    def model(messages, tools):
        if messages[-1]["role"] == "tool":
            return f"It is {messages[-1]['content']}"
        return {"tool_name": tools[0]["function"]["name"], "arguments": {"a": 1, "b": 2}}

    output = await agent(model, add).kickoff("Add")

    assert output.raw == "It is 3"
    assert (output.token_usage.estimated, output.token_usage.successful_requests) == (True, 2)
    assert output.token_usage.total_tokens > 0


async def test_a_generator_streams():
    async def flowing(messages):
        yield "a"
        yield "b"

    def blocking(messages):
        yield from "ab"

    for model in (flowing, blocking):
        chunks, output = await chunks_of(agent(model).stream("Hi"))
        assert ([chunk.content for chunk in chunks], output.raw) == (["a", "b"], "ab")


class ReportsEachCall:
    def call(self, messages, options):
        return f"{len(options['tools'])} tools"

    def get_usage_metrics(self):
        return {"prompt_tokens": 8, "completion_tokens": 4, "successful_requests": 1}


class KeepsARunningTotal:
    total = UsageMetrics()

    async def acall(self, messages):
        await asyncio.sleep(0.001)
        self.total += UsageMetrics(prompt_tokens=8, completion_tokens=4, total_tokens=12, successful_requests=1)
        return "ok"

    def get_token_usage_summary(self):
        return self.total


@pytest.mark.parametrize("model", [ReportsEachCall, KeepsARunningTotal])
async def test_an_objects_own_usage_is_exact_for_each_run(model):
    shared = crew(agent(model()), "One", "Two")
    outputs = [await shared.kickoff(), *await asyncio.gather(*(shared.kickoff() for _ in range(10)))]
    assert {(o.token_usage.total_tokens, o.token_usage.estimated) for o in outputs} == {(24, False)}


async def test_what_cannot_be_a_model_or_a_reply_is_refused():
    with pytest.raises(ConfigurationError, match="llm= takes"):
        agent(42)
    with pytest.raises(LLMError, match="returned a NoneType"):
        await agent(lambda messages: None).kickoff("Hi")


@pytest.mark.parametrize(
    ("model", "sent"),
    [
        ("qwen/qwen3-8b", "qwen/qwen3-8b"),
        ("meta-llama/Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
        ("openai/google/gemma-3-12b", "google/gemma-3-12b"),
    ],
)
async def test_a_name_with_an_owner_goes_to_the_server_on_this_machine(server, monkeypatch, model, sent):
    monkeypatch.setenv("OPENAI_BASE_URL", server.script("ok").url)
    await agent(model).kickoff("Hi")
    assert (server.paths, server.requests[0]["model"]) == (["/v1/chat/completions"], sent)


@pytest.mark.parametrize(
    ("model", "url", "settings"),
    [
        ("antropic/claude", "http://localhost:1234/v1", {}),
        ("Gorq/llama", "http://localhost:1234/v1", {}),
        ("gogle/gemini-3", "http://localhost:1234/v1", {}),
        ("cohere/command", "http://localhost:1234/v1", {"api_key": "for cohere"}),
        ("cohere/command", "http://localhost:1234/v1", {"default_headers": {"X-Key": "for cohere"}}),
        ("cohere/command", "https://gateway.invalid/v1", {}),
        ("cohere/command", "http://localhost.invalid/v1", {}),
        ("cohere/command", "http://localhost:1@gateway.invalid/v1", {}),
    ],
)
def test_an_unknown_prefix_that_may_mean_a_vendor_is_refused(monkeypatch, model, url, settings):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    with pytest.raises(LLMConfigurationError, match=f"write 'openai/{model}'"):
        LLM(model, **settings)


@pytest.mark.parametrize(
    ("model", "reply"),
    [
        ("google/gemma-3-12b", failure(404)),
        ("google/gemma-3-12b", Raw(['{"error": "Unexpected endpoint or method."}'])),
        ("openai/gpt-oss-20b", failure(404)),
    ],
)
async def test_the_error_for_an_owner_taken_for_a_vendor_names_the_fix(server, model, reply):
    with pytest.raises(LLMError, match=f"write 'openai/{model}'"):
        await server.script(reply).llm(model, max_retries=0).acall("Hi")


def test_a_missing_key_names_that_fix_only_if_there_is_a_server_to_mean(monkeypatch):
    with pytest.raises(LLMConfigurationError, match=r"GOOGLE_API_KEY\.$"):
        LLM("google/gemma-3-12b").check()
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:1234/v1")
    with pytest.raises(LLMConfigurationError, match="write 'openai/google/gemma-3-12b'"):
        LLM("google/gemma-3-12b").check()


async def test_a_server_that_cannot_stream_gives_whole_replies_to_a_stream(server):
    server.script("One two three")

    whole, _ = await chunks_of(agent(server.llm(can_stream=False)).stream("Hi"))
    await chunks_of(agent(server.llm(stream=False)).stream("Hi"))

    assert [chunk.content for chunk in whole] == ["One two three"]
    assert [request.get("stream") for request in server.requests] == [None, True]
