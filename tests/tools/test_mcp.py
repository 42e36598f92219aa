import asyncio
import os
import re
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from mcp import Client

from crewrt.errors import ConfigurationError
from crewrt.resources import aclose
from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tools import MCPServer, ToolError
from tests.builders import agent, crew, python, spawn, tool_results, until
from tests.tools.mcp_flood import flooding

PROGRAM = str(Path(__file__).with_name("mcp_program.py"))


def stdio(**options):
    return MCPServer(command=sys.executable, args=[PROGRAM], **options)


async def call(server, tool, /, **arguments):
    return await {each.name: each for each in await server.get_tools()}[tool].arun(**arguments)


def is_gone(pid):
    """A child that was not reaped still counts as there."""
    with suppress(ProcessLookupError):
        os.kill(int(pid), 0)
        return False
    return True


@pytest.fixture(autouse=True)
async def _closed():
    yield
    await aclose()


@pytest.fixture
async def serve():
    processes = []

    async def start(port=0):
        processes.append(process := await spawn(PROGRAM, port))
        return process, int(await process.stdout.readline())

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def test_concurrent_runs_share_one_child_that_ends_with_the_loops_resources():
    server = stdio()
    scripts = [[[ToolCall("add", {"a": number}), ToolCall("pid")], "Done"] for number in range(4)]

    outputs = await asyncio.gather(*(agent(ScriptedLLM(script), server).kickoff("Go") for script in scripts))
    sums, pids = zip(*(tool_results(output.messages) for output in outputs), strict=True)

    assert sums == ("1", "2", "3", "4")
    [pid] = set(pids)
    assert not is_gone(pid)
    await aclose()
    assert is_gone(pid)


async def test_one_server_serves_loop_after_loop_and_leaves_nothing_behind():
    code = f"""
import os, sys
from crewrt import Agent
from crewrt.testing import ScriptedLLM, ToolCall
from crewrt.tools import MCPServer
server = MCPServer(command=sys.executable, args=[{PROGRAM!r}])
for _ in range(2):
    output = Agent(name="A", llm=ScriptedLLM([ToolCall("pid"), "Done"]), tools=[server]).kickoff_sync("Go")
    try:
        os.kill(int(output.messages[-2]["content"]), 0)
    except ProcessLookupError:
        print("gone")
"""
    assert await python("-W", "error", "-c", code) == (0, "gone\ngone\n", "")


async def test_names_results_and_the_childs_environment(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ours")
    async with stdio(env={"TOKEN": "token-secret"}) as server:
        tools = await server.get_tools()
        names = [tool.spec.name for tool in tools]
        odd = [tool for tool in tools if tool.name.startswith(("a_b", "xx"))]

        assert len(set(names)) == len(names)
        assert all(re.fullmatch(r"[a-z_]\w{0,63}", name) for name in names)
        assert [await tool.arun() for tool in odd] == ["a-b", "a_b", "x" * 90, "x" * 91]
        assert await call(server, "variable", name="OPENAI_API_KEY") == "unset"
        assert await call(server, "variable", name="TOKEN") == "token-secret"
        assert "image/png" in await call(server, "picture")
        assert "secret" not in repr(server)
        with pytest.raises(ToolError, match=r"No luck with \[key\]"):
            await call(server, "fail")


async def test_a_child_killed_in_mid_call_is_a_tool_error_and_the_next_call_reconnects(tmp_path):
    server, log = stdio(), tmp_path / "calls"
    first = await call(server, "pid")
    llm = ScriptedLLM([ToolCall("hang", {"log": str(log)}), ToolCall("pid"), "Done"])
    run = asyncio.create_task(agent(llm, server).kickoff("Go"))
    await until(lambda: log.exists() and log.read_text(encoding="utf-8"))

    os.kill(int(first), signal.SIGKILL)
    lost, second = tool_results((await run).messages)

    assert "lost during the call" in lost
    assert second.isdigit()
    assert second != first
    assert log.read_text(encoding="utf-8") == "called\n"
    await server.aclose()
    assert is_gone(first)


async def test_a_child_that_died_while_idle_is_replaced_with_no_error():
    server = stdio()
    first = await call(server, "pid")

    os.kill(int(first), signal.SIGKILL)
    await until(lambda: is_gone(first))
    for _ in range(50):  # the loop has yet to read the end of the pipe
        await asyncio.sleep(0)

    assert await call(server, "pid") != first


@pytest.fixture
def older_protocol(monkeypatch):
    """The one with a handshake and sessions, which the test's server would not choose."""
    monkeypatch.setattr("crewrt.tools.mcp_connection.Client", partial(Client, mode="legacy"))


async def test_a_session_that_the_server_forgot_is_opened_again(serve, older_protocol):
    process, port = await serve()
    server = MCPServer(url=f"http://127.0.0.1:{port}/mcp")
    await call(server, "pid")
    process.kill()
    await process.wait()
    restarted, _ = await serve(port)

    with pytest.raises(ToolError, match="refused the call"):
        await call(server, "pid")

    assert await call(server, "pid") == str(restarted.pid)


@pytest.mark.parametrize("is_older", [False, True])
async def test_http_with_headers_killed_in_mid_call_and_restarted(serve, tmp_path, request, is_older):
    if is_older:
        request.getfixturevalue("older_protocol")
    process, port = await serve()
    server, log = MCPServer(url=f"http://127.0.0.1:{port}/mcp", headers={"X-Team": "red"}), tmp_path / "calls"
    assert await call(server, "header", name="x-team") == "red"
    pending = asyncio.create_task(call(server, "hang", log=str(log)))
    await until(lambda: log.exists() and log.read_text(encoding="utf-8"))

    process.kill()
    with pytest.raises(ToolError, match="lost during the call"):
        await pending
    await process.wait()
    restarted, _ = await serve(port)

    assert await call(server, "pid") == str(restarted.pid)
    assert log.read_text(encoding="utf-8") == "called\n"


async def test_servers_close_in_any_order_from_any_task_and_need_a_prefix_to_be_used_together():
    servers = [stdio(allowed_tools=["pid"]), stdio(allowed_tools=["pid"])]
    pids = await asyncio.gather(*(call(server, "pid") for server in servers))
    with pytest.raises(ConfigurationError, match="pid"):
        await agent(ScriptedLLM(["Done"]), *servers).kickoff("Go")
    servers[1].prefix = "second"
    llm = ScriptedLLM([[ToolCall("pid"), ToolCall("second_pid")], "Done"])
    assert tool_results((await agent(llm, *servers).kickoff("Go")).messages) == pids

    for server in servers:
        await asyncio.gather(server.aclose(), server.aclose())

    assert all(map(is_gone, pids))


async def test_a_timeout_a_cancelled_call_and_an_inner_block_leave_the_connection_up(tmp_path):
    log = tmp_path / "calls"
    async with stdio() as server:
        async with server:
            pid = await call(server, "pid")
        pending = asyncio.create_task(call(server, "hang", log=str(log)))
        await until(log.exists)
        pending.cancel()
        server.timeout = 0.05
        with pytest.raises(ToolError, match="did not answer within"):
            await call(server, "hang", log=str(log))
        server.timeout = 60

        assert await call(server, "pid") == pid
        pending = asyncio.create_task(call(server, "hang", log=str(tmp_path / "last")))
        await until((tmp_path / "last").exists)

    assert is_gone(pid)
    with pytest.raises(ToolError, match="lost during the call"):
        await pending


async def test_options_name_the_servers_tools():
    server = stdio(allowed_tools=["add", "pid"], requires_approval=["add"], idempotent=["pid"])

    tools = await server.get_tools()

    assert [(t.name, t.requires_approval, t.idempotent) for t in tools] == [("add", True, False), ("pid", False, True)]
    server.requires_approval = ["ad"]
    with pytest.raises(ConfigurationError, match=r"requires_approval names \['ad'\]"):
        await server.get_tools()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"command": "./missing"}, "FileNotFoundError"),
        ({"command": sys.executable, "args": ["-c", "pass"]}, "Connection closed"),
        ({"command": sys.executable, "args": ["-c", "open(0).read()"], "connect_timeout": 0.05}, "did not answer"),
    ],
)
async def test_a_server_that_does_not_start_says_why(options, message):
    with pytest.raises(ToolError, match=message):
        await MCPServer(**options).get_tools()


async def test_a_refusing_url_is_named_without_its_key(site):
    with pytest.raises(ToolError, match="could not be connected") as raised:
        await MCPServer(url=f"{site.url}/mcp?key=url-secret").get_tools()

    assert "url-secret" not in str(raised.value)


@pytest.mark.parametrize("options", [{}, {"command": "a", "url": "http://a"}, {"command": "a", "headers": {"a": "b"}}])
def test_one_transport_is_needed(options):
    with pytest.raises(ConfigurationError, match="command="):
        MCPServer(**options)


async def test_without_the_package_the_error_names_the_extra():
    code = "import asyncio, sys; sys.modules['mcp'] = None; from crewrt.tools import MCPServer as S"

    _, _, error = await python("-c", f"{code}; asyncio.run(S(command='a').get_tools())")

    assert "needs the `mcp` extra" in error


async def test_a_cache_does_not_stand_in_for_a_call_that_may_have_an_effect(heard):
    llm = ScriptedLLM([ToolCall("add", {"a": 1}), ToolCall("pid", {})] * 2 + ["done"])

    await crew(agent(llm, stdio(idempotent=["pid"])), cache=True).kickoff()

    assert [event.tool_name for event in heard if getattr(event, "from_cache", False)] == ["pid"]


async def test_notifications_in_a_stream_do_not_add_up_to_the_limit_of_a_message():
    async with flooding("events") as server:
        assert await call(server, "chatty") == "pong"


async def test_structured_content_is_given_unless_the_text_says_the_same():
    async with stdio() as server:
        both = partial(call, server, "both", structured={"ids": ["é"], "more": False})
        repeated = ["Found one.", '{"more": false,\n "ids": ["\\u00e9"]}']

        assert await both(texts=["Found one."]) == 'Found one.\n{"ids":["é"],"more":false}'
        assert await both(texts=[]) == '{"ids":["é"],"more":false}'
        assert await both(texts=repeated) == "\n".join(repeated)
        assert await both(texts=["Done"], structured={"result": 5}) == 'Done\n{"result":5}'
        assert await call(server, "add", a=4) == "5"
        assert await call(server, "rows") == "1\n2\nc"
