"""`crewrt new` and `crewrt run`, as processes."""

import asyncio
import json
import os
import re
import shlex
import signal
import sys
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import pytest

from tests.builders import ROOT, python, spawn, tool_results, until
from tests.model_server import HANG, Chat, Raw, delta, failure

APP = '''
from crewrt import Agent, Crew, Task, tool

print("loading")

@tool(requires_approval=True)
def refund(cents: int) -> str:
    """Refund an order."""
    return "Refunded."

clerk = Agent(role="Clerk", llm="openai/own", tools=[refund], verbose=True)
tasks = [Task(description="Study {topic}", name="study", agent=clerk), Task(description="Reply", agent=clerk)]
crew = Crew(agents=[clerk], tasks=tasks)
'''
PROJECT = """
from crewrt import Agent, Crew, Task
from crewrt.project import CrewBase, crew

@CrewBase
class Shop:
    @crew
    def crew(self):
        return Crew(tasks=[Task(description="Study {topic}", agent=Agent(role="Clerk"))])

def build():
    return Shop().crew()
"""
REFUND = Chat(calls=[("refund", {"cents": 500})])
START = ("run", "app.py", "--input", "topic=a=b")


@pytest.fixture(autouse=True)
def _project(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    write({"app.py": APP, ".env": "OPENAI_API_KEY=test\n"})
    server.script("Done.")


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")


async def crewrt(*arguments, **environment):
    return await python("-m", "crewrt", *arguments, **environment)


def printed_command(text, containing):
    return next(
        shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  crewrt") and containing in line
    )


async def test_a_new_project_runs_as_it_is(server, monkeypatch):
    assert (await crewrt("new", "My bee-site"))[0] == 0
    assert "not an empty folder" in (await crewrt("new", "My bee-site"))[2]
    monkeypatch.chdir("My bee-site")
    server.script("Facts.", Chat(calls=[("count_words", {"text": "a b c"})]), "# Bees")

    code, out, err = await crewrt("run", OPENAI_API_KEY="test")

    assert (code, out, "Warning" in err) == (0, "# Bees\n", False), err
    assert "honey bees" in str(server.requests[0])
    assert tool_results(server.requests[-1]["messages"]) == ["3"]
    assert Path("output/article.md").read_text("utf-8") == "# Bees"


async def test_piped_output_is_only_the_answer_and_progress_is_plain(server):
    server.script("Notes.", "\x1b[2JThe [bold]reply")

    code, out, err = await crewrt(*START)

    assert (code, out) == (0, "\x1b[2JThe [bold]reply\n")
    assert re.search(r"loading\nTask 1: study \(Clerk\)\n.*2 model calls, 30 tokens", err, re.DOTALL)
    assert "\x1b" not in err
    assert "Study a=b" in str(server.requests[0])


async def test_json_is_one_object_in_any_locale_and_model_replaces_the_agents_own(server):
    server.script("北 →")

    _, out, err = await crewrt(*START, "--json", "-q", "--model", "openai/other", PYTHONIOENCODING="ascii")

    result = json.loads(out)
    assert (result["status"], result["output"]["raw"], err) == ("completed", "北 →", "loading\n")
    assert result["output"]["token_usage"]["total_tokens"] == 30
    assert {request["model"] for request in server.requests} == {"other"}


@pytest.mark.parametrize(
    "target", ["app.py:crew", "app", "shop.crew:Shop", "shop.crew:build", "src/shop/crew.py:Shop.crew", ".", "plain"]
)
async def test_each_kind_of_target(target, server):
    write({"src/shop/crew.py": "from .parts import Shop, build", "src/shop/parts.py": PROJECT})
    write({"plain/agents.yaml": "crew:\n  role: Clerk\n", "plain/tasks.yml": "crew:\n  description: Study {topic}\n"})

    code, out, err = await crewrt("run", target, "-i", "topic=bees", "--no-checkpoint")

    assert (code, out) == (0, "Done.\n"), err
    assert "Study bees" in str(server.requests[0])
    assert not Path(".checkpoints").exists()


async def test_an_agent_takes_a_message(server):
    assert (await crewrt("run", "app.py:clerk", "-m", "Hello"))[:2] == (0, "Done.\n")
    assert server.requests[0]["messages"][-1]["content"] == "Hello"


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["ap.py"], "no file, folder or module 'ap.py'. Did you mean 'app.py'?"),
        (["app.py:crow"], "app.py has no 'crow'. Did you mean 'crew'?"),
        (["app.py:tasks"], "not a crewrt crew"),
        (["app.py"], "Missing input 'topic' (task 'study'). Give each with --input"),
        (["app.py", "-i", "topic"], "is not NAME=VALUE"),
        (["app.py", "--resume", "nope"], "'nope'"),
        (["app.py:clerk"], "--message"),
        (["two.py"], "several to run: crew, other"),
        (["old.py"], "Rename crewai to crewrt"),
        (["."], "crewrt new NAME"),
    ],
)
async def test_a_mistake_gets_a_message_and_no_traceback(arguments, said, server):
    write({"two.py": APP + "other = Crew(tasks=tasks)", "old.py": "from crewai import Crew"})

    code, out, err = await crewrt("run", *arguments)

    assert (code in (1, 2), out, server.requests) == (True, "", [])
    assert said in err
    assert "Traceback" not in err


async def test_a_pause_prints_the_commands_that_answer_and_continue(server):
    server.script(REFUND, "Notes.", "The reply.")
    code, out, err = await crewrt(*START, "--store", "my runs.db")
    assert (code, out, 'refund {"cents": 500}' in err) == (3, "", True)

    assert (await crewrt(*printed_command(err, "--approve")))[0] == 0
    assert (await crewrt(*printed_command(err, "--resume")))[:2] == (0, "The reply.\n")

    assert tool_results(server.requests[1]["messages"]) == ["Refunded."]


async def test_a_failed_run_can_be_resumed(server):
    server.script("Notes.", failure(401), "The reply.")
    code, out, err = await crewrt(*START, "--json")
    assert (code, json.loads(out)["status"]) == (1, "failed")

    assert (await crewrt(*printed_command(err, "--resume")))[:2] == (0, "The reply.\n")
    assert len(server.requests) == 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_ctrl_c_stops_cleanly_and_the_printed_command_resumes(server, number):
    server.script("Notes.", Raw([delta(content="Dear"), HANG]), "The reply.")
    process = await spawn("-m", "crewrt", *START)
    await server.hanging.wait()

    process.send_signal(number)
    err = (await process.communicate())[1].decode()

    assert (process.returncode, "Traceback" in err) == (130, False)
    assert (await crewrt(*printed_command(err, "--resume")))[:2] == (0, "The reply.\n")
    assert len(server.requests) == 3


@asynccontextmanager
async def on_a_terminal(*arguments):
    """Yield the process, all that it has shown, and a function that types."""
    ours, theirs = pytest.importorskip("pty").openpty()
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "TERM": "xterm", "COLUMNS": "100", "LINES": "30"}
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "crewrt", *arguments, stdin=theirs, stdout=theirs, stderr=theirs, env=environment
    )
    shown, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(ours, lambda: shown.extend(os.read(ours, 65536)))
    try:
        yield process, shown, lambda keys: os.write(ours, keys)
    finally:
        loop.remove_reader(ours)
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()
        os.close(ours)
        os.close(theirs)


async def test_the_live_view_makes_way_for_a_prompt_and_shows_text_as_it_is(server):
    server.script(REFUND, Raw([delta(content="[/red] [bold]so far \x1b]0;title\x07"), HANG]))
    async with on_a_terminal(*START) as (process, shown, press):
        await until(lambda: b"Approve?" in shown)
        assert shown.endswith(b"is the reason] ")
        press(b"y\n")
        await until(lambda: b"[/red] [bold]so far" in shown)
        process.send_signal(signal.SIGINT)
        await until(lambda: b"--resume" in shown)

        assert await process.wait() == 130
    assert b"refund(cents=500) -> Refunded." in shown
    assert b"15 tokens" in shown
    assert b"\x1b]0;" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l"), "the cursor is back"


async def test_a_pipe_gets_the_answer_unaltered_and_a_terminal_its_words_apart(server):
    answer = "a,b\r\none\ftwo\rthree\x07four\x1b[2J\u2067end\n"
    command = ("run", "app.py:clerk", "-m", "Hello", "-q")
    server.script(answer, answer)

    assert (await crewrt(*command))[:2] == (0, answer)
    async with on_a_terminal(*command) as (process, shown, _):
        await until(lambda: b"end" in shown)
        assert await process.wait() == 0
    assert b"a,b\r\none two three four[2Jend" in shown


async def test_ctrl_c_at_a_prompt_ends_the_process(server):
    server.script(REFUND)
    async with on_a_terminal(*START) as (process, shown, _):
        await until(lambda: b"Approve?" in shown)
        process.send_signal(signal.SIGINT)
        await until(lambda: b"--resume" in shown and process.returncode is not None)
    assert process.returncode == 130


async def test_help_loads_none_of_the_runtime():
    _, out, err = await python("-X", "importtime", "-m", "crewrt", "--help")
    assert {"new", "run"} <= set(out.split())
    assert not {"pydantic", "rich", "yaml", "dotenv", "asyncio", "aiohttp"} & set(err.split())


HANDOFFS = """
from crewrt import Agent, Escalation
from crewrt.flow import Flow, start

def build():
    billing = Agent(name="Billing", llm="openai/own", escalation=Escalation(llm="openai/strong"))
    return Agent(name="Front", llm="openai/own", sub_agents=[billing])

front = build()

class Desk(Flow):
    @start()
    async def answer(self):
        return await front.kickoff("Hi")
"""


@pytest.mark.parametrize("target", [("app.py:build", "-m", "Hi"), ("app.py:Desk",)])
async def test_the_model_option_leaves_no_agent_on_its_own_model(server, target):
    write({"app.py": HANDOFFS})
    transfer = ("transfer_to_agent", {"agent_name": "Billing"})
    server.script(Chat(calls=[transfer]), Chat(calls=[("think", {"thought": "Hard", "confidence": 0.1})]), "Done.")

    assert (await crewrt("run", *target, "--model", "openai/chosen"))[:2] == (0, "Done.\n")
    assert [request["model"] for request in server.requests] == ["chosen"] * 3


@pytest.mark.skipif(sys.platform == "win32", reason="needs file modes")
async def test_only_its_owner_can_read_a_new_projects_keys():
    await crewrt("new", "bees")

    assert Path("bees/.env").stat().st_mode & 0o077 == 0


async def test_a_project_reads_its_own_knowledge_from_any_folder(server):
    sources = "knowledge_sources=[TextFileKnowledgeSource('bees.txt')]"
    code = "from crewrt.knowledge import TextFileKnowledgeSource" + PROJECT.replace('"Clerk"', f'"Clerk", {sources}')
    write({"shop/crew.py": code, "shop/knowledge/bees.txt": "Bees dance.", "knowledge/bees.txt": "Bees sting."})

    assert (await crewrt("run", "shop", "-i", "topic=bees"))[0] == 0
    assert "Bees dance." in server.requests[0]["messages"][-1]["content"]


async def test_an_input_that_misses_the_prompts_is_pointed_out():
    write({"app.py": APP + "crew.before_kickoff_callbacks = [lambda inputs: {'topic': 'bees', **inputs}]"})
    chat = await spawn("-m", "crewrt", "chat", "app.py")

    assert "Did you mean 'topic'?" in (await crewrt("run", "app.py", "-i", "topc=ants"))[2]
    assert "Warning" not in (await crewrt(*START, "-i", "topics=for a callback"))[2]
    assert b"use --input topic" in (await chat.communicate(b""))[1]


async def test_a_redirected_answer_keeps_its_letters_whatever_the_locale(server):
    server.script("Café 蜂")

    assert (await crewrt(*START, "-q", PYTHONIOENCODING="cp1252"))[:2] == (0, "Café 蜂\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
async def test_an_answer_that_cannot_be_written_fails_the_command():
    write({"app.py": "import os\nos.dup2(os.open('/dev/full', os.O_WRONLY), 1)" + APP})

    code, _, err = await crewrt(*START, "-q", PYTHONUNBUFFERED="")

    assert (code, err.splitlines()[-1]) == (1, "Error: The answer could not be written: No space left on device.")


async def test_a_chat_without_a_terminal_shows_the_request_that_it_cannot_ask(server):
    server.script(REFUND)
    chat = await spawn("-m", "crewrt", "chat", "app.py:clerk")

    _, err = await chat.communicate(b"Refund it\n")

    assert b'refund {"cents": 500}\nThat turn is not finished' in err


async def test_a_redirected_rule_keeps_its_letters_whatever_the_locale():
    await crewrt("rules", "init", "handbook")
    await crewrt("rules", "create", "a.md", "--content", "Café 蜂", "-C", "handbook")

    for command in ("show", "diff"):
        assert "Café 蜂" in (await crewrt("rules", command, "a.md", "-C", "handbook", PYTHONIOENCODING="ascii"))[1]
