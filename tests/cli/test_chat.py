from tests.builders import ROOT, spawn
from tests.model_server import Chat

AGENT = ROOT / "docs" / "examples" / "weather_agent.py"


async def chat(server, typed, *options):
    process = await spawn("-m", "crewrt", "chat", AGENT, *options, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="test")
    out, err = await process.communicate(typed.encode())
    assert (process.returncode, err) == (0, b"")
    return out.decode()


async def test_a_chat_streams_remembers_and_can_be_continued(server):
    server.script(Chat(calls=[("get_weather", {"city": "Oslo"})]), "It is sunny", "Yes", "Again", "Anew")

    out = await chat(server, "Oslo?\n\nSure?\n/usage\n/exit\nnever sent\n", "--session", "s", "--model", "openai/m")
    await chat(server, "Well?\n/clear\nHello\n", "--session", "s")

    assert out == "[get_weather {'city': 'Oslo'}]\nWeather: It is sunny\nWeather: Yes\n45 tokens\n"
    assert [len(request["messages"]) for request in server.requests] == [2, 4, 6, 8, 2]


async def test_a_session_is_kept_in_the_store_that_the_environment_names(server, monkeypatch, tmp_path):
    monkeypatch.setenv("CREWRT_STORE", "chats.db")
    server.script("Hello")

    await chat(server, "Hi\n")
    assert list(tmp_path.iterdir()) == []
    await chat(server, "Hi\n", "--session", "s")
    assert ((tmp_path / "chats.db").exists(), (tmp_path / ".checkpoints").exists()) == (True, False)


async def test_a_mistyped_command_lists_the_commands_and_a_path_is_sent(server):
    out = await chat(server.script("A file"), "/claer\n/help me\n/etc/hosts is what?\n")

    assert out == "The commands are /clear, /usage and /exit.\n" * 2 + "Weather: A file\n"
    assert len(server.requests) == 1
