"""Projects written for CrewAI run after the renames, and do what they do there.

The prompts differ, so each sample marks its tasks as [[name]], and answers and tool results as <<name>>.
"""

import asyncio
import json
import os
import re
import shutil
import sys

import pytest

from tests.builders import ROOT, python
from tests.model_server import Chat

SAMPLES = ROOT / "tests/project/samples"
CREWAI = ROOT / "benchmarks/.peers/crewai/bin/python"
NO_TELEMETRY = {
    "CREWAI_DISABLE_TELEMETRY": "true",
    "CREWAI_TRACING_ENABLED": "false",
    "CREWAI_DISABLE_VERSION_CHECK": "true",
    "OTEL_SDK_DISABLED": "true",
}
DRIVER = """
import importlib, json, sys
output = importlib.import_module(sys.argv[1] + ".main").run()
tasks = [[task.name, task.agent.strip(), task.raw] for task in output.tasks_output]
with open("result.json", "w", encoding="utf-8") as file:
    json.dump({"raw": output.raw, "structured": output.to_dict(), "tasks": tasks}, file)
"""
MINI, LARGE = "gpt-4.1-mini", "gpt-4o"
RESEARCH, CULTURE, TRIAGE = "research Heat Pumps 2031", "culture Bäckerei 北風", "triage late parcel"
EXPECTED = {
    "market_report": {
        "raw": "<<report>> -- the market desk",
        "structured": {},
        "tasks": [
            ["research_task", "Heat Pumps Senior Researcher", f"<<{RESEARCH}>>"],
            ["risks_task", "Heat Pumps Reporting Analyst", "<<risks>>"],
            ["reporting_task", "Heat Pumps Reporting Analyst", "<<report>>"],
        ],
        "requests": [
            (RESEARCH, MINI, []),
            (RESEARCH, MINI, ["price of it"]),
            ("risks", MINI, [RESEARCH]),
            ("report", MINI, [RESEARCH, "risks"]),
        ],
        "files": {"report.md": "<<report>>"},
    },
    "job_posting": {
        "raw": '{"title":"Baker"}',
        "structured": {"title": "Baker"},
        "tasks": [
            ["culture", "Culture Analyst", f"<<{CULTURE}>>"],
            ["pay", "Recruiter", "<<pay>>"],
            ["draft", "Writer", "<<draft>>"],
            ["polish", "Writer", '{"title":"Baker"}'],
        ],
        "requests": [
            (CULTURE, MINI, []),
            ("pay", MINI, []),
            ("pay", MINI, ["salary of it"]),
            ("draft", LARGE, ["pay", CULTURE]),
            ("polish json", LARGE, ["draft"]),
        ],
        "files": {"notes.txt": "<<draft>>"},
    },
    "help_desk": {
        "raw": "<<reply>>",
        "structured": {},
        "tasks": [["triage", "Crew Manager", f"<<{TRIAGE}>>"], ["reply", "Crew Manager", "<<reply>>"]],
        "requests": [
            (TRIAGE, LARGE, []),
            ("errand", MINI, []),
            (TRIAGE, LARGE, ["errand"]),
            ("reply", LARGE, [TRIAGE]),
            ("errand", MINI, []),
            ("reply", LARGE, [TRIAGE, "errand"]),
        ],
        "files": {},
    },
}
DIFFERENT_IN_CREWAI = {"job_posting": {"structured": {}}}  # it drops an output_pydantic that the YAML names


def summary(request):
    text = "\n".join(str(message.get("content") or "") for message in request["messages"])
    return re.findall(r"\[\[(.*?)\]\]", text)[0], request["model"], re.findall(r"<<(.*?)>>", text)


def model(request):
    name = summary(request)[0]
    tools = [tool["function"]["name"] for tool in request.get("tools", ())]
    if name.endswith("json"):
        return '{"title":"Baker"}'
    if not tools or any(message["role"] == "tool" for message in request["messages"]):
        return f"<<{name}>>"
    if "delegate_work_to_coworker" in tools:
        return Chat(calls=[("delegate_work_to_coworker", {"task": "[[errand]]", "context": "-", "coworker": "Clerk"})])
    return Chat(calls=[(tools[0], {"query": "it"})])


def renamed(code):
    code = re.sub(r"from crewai\.(project|tools|events|hooks|knowledge|flow)\S*", r"from crewrt.\1", code)
    return re.sub(r"from crewai\S*", "from crewrt", code).replace(".kickoff(", ".kickoff_sync(")


def copy_of(name, folder, change):
    shutil.copytree(SAMPLES / name, folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in folder.rglob("*.py"):
        file.write_text(change(file.read_text("utf-8")), "utf-8")
    (folder / ".env").write_text(f"OPENAI_API_KEY=test\nMODEL={MINI}\n", "utf-8")
    return folder


async def observe(interpreter, name, folder, server, **environment):
    server.script(model).requests.clear()
    environment |= {"PYTHONPATH": os.pathsep.join([str(folder / "src"), str(ROOT)]), "OPENAI_BASE_URL": server.url}
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        interpreter, "-c", DRIVER, name, cwd=folder, env=os.environ | environment, stdin=pipe, stdout=pipe, stderr=pipe
    )
    _, err = await process.communicate(b"")
    assert process.returncode == 0, err.decode()
    requests = list(map(summary, server.requests))
    if name == "job_posting":  # its first two tasks run side by side
        requests[:3] = sorted(requests[:3])
    files = {file.name: file.read_text("utf-8") for file in [*folder.glob("*.txt"), *folder.glob("output/*")]}
    return {**json.loads((folder / "result.json").read_text("utf-8")), "requests": requests, "files": files}


@pytest.mark.parametrize("name", EXPECTED)
async def test_a_project_runs_after_the_renames(name, server, tmp_path):
    assert await observe(sys.executable, name, copy_of(name, tmp_path / name, renamed), server) == EXPECTED[name]


@pytest.mark.slow
@pytest.mark.skipif(not CREWAI.exists(), reason="CrewAI is not installed; `make bench` installs it")
@pytest.mark.parametrize("name", EXPECTED)
async def test_crewai_gives_the_same_order_context_and_outputs(name, server, tmp_path):
    theirs = copy_of(name, tmp_path / "theirs", str)
    there = await observe(CREWAI, name, theirs, server, HOME=str(tmp_path), **NO_TELEMETRY)
    here = await observe(sys.executable, name, copy_of(name, tmp_path / "ours", renamed), server)
    assert there == here | DIFFERENT_IN_CREWAI.get(name, {})


async def test_the_command_line_runs_a_crewai_folder_with_its_env_file(server, tmp_path):
    copy_of("market_report", tmp_path / "project", renamed)
    server.script(model)

    command = ["-m", "crewrt", "run", "project", "--input", "topic=Heat Pumps"]
    code, out, err = await python(*command, OPENAI_BASE_URL=server.url)

    assert (code, out) == (0, "<<report>> -- the market desk\n"), err
    assert list(map(summary, server.requests)) == EXPECTED["market_report"]["requests"]
