import asyncio
import base64
import io
import json
from pathlib import Path

import pytest
from pydantic import BaseModel

from crewrt import Crew, File, LLMError, Task
from crewrt.errors import ConfigurationError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew, tool_results
from tests.model_server import claude


def read(name, **more):
    return ToolCall("read_file", {"file_name": name, **more})


async def test_files_from_each_level_reach_the_prompt_and_only_they_can_be_read():
    Path("task.txt").write_bytes("\ufeffTASK 蜂\r\nline".encode())
    Path("secret.txt").write_text("SECRET", "utf-8")
    llm = ScriptedLLM([[read("task"), read("secret.txt"), read("long", start=20_000)], "ok"])
    worker = agent(llm, input_files={"own": {"filename": "a.md", "content": "AGENT"}})
    task = Task(description="Read {upload} and {path}", agent=worker, input_files={"task": "task.txt"})

    output = await Crew(tasks=[task]).kickoff(
        {"upload": io.BytesIO(b"UPLOAD"), "path": "secret.txt", "dict": {"path": "secret.txt"}},
        input_files={"long": File(content="x" * 20_000 + "END")},
    )

    prompt = llm.requests[0].messages[1]["content"]
    whole, refused, rest = tool_results(output.tasks_output[0].messages)
    assert all(part in prompt for part in ("Read upload and secret.txt", "AGENT", "UPLOAD", "start=20000"))
    assert (whole, rest, "no input file" in refused) == ("TASK 蜂\nline", "END", True)
    assert "SECRET" not in repr(llm.requests[1].messages)


async def test_a_resumed_run_sees_a_file_that_is_gone(checkpoint):
    (notes := Path("notes.txt")).write_text("NOTES", "utf-8")
    llm = ScriptedLLM([LLMError("down"), "ok"])
    helper = agent(llm, checkpoint=checkpoint)
    with pytest.raises(LLMError):
        await helper.kickoff([{"role": "user", "content": "Sum up", "files": {"notes": notes}}], run_id="r")
    notes.unlink()

    await helper.resume("r")

    assert llm.requests[1].messages[1].keys() == {"role", "content"}
    assert "NOTES" in llm.requests[1].messages[1]["content"]


async def test_images_and_pdfs_go_as_parts_to_models_that_take_them(server):
    files = {"photo": File(b"\x89PNG", filename="a.PNG"), "paper": File(b"%PDF", filename="b.pdf")}
    server.script("ok", claude({"type": "text", "text": "ok"}))

    await agent(server.llm()).kickoff("Look", input_files=files)
    await agent(server.llm("anthropic/m")).kickoff("Look", input_files=files)

    chat, messages = server.requests[0]["messages"][1]["content"], server.requests[1]["messages"][0]["content"]
    assert chat[1]["image_url"]["url"] == "data:image/png;base64," + base64.b64encode(b"\x89PNG").decode()
    assert [[part["type"] for part in parts] for parts in (chat, messages)] == [
        ["text", "image_url", "file"],
        ["text", "image", "document"],
    ]
    with pytest.raises(ConfigurationError, match="vision=True"):
        await agent(server.llm("deepseek/m")).kickoff("Look", input_files=files)


async def test_a_file_that_cannot_be_used_says_why():
    Path("old.txt").write_bytes("café".encode("utf-16"))
    with open("big.txt", "wb") as big:
        big.truncate(2**31)
    for name, message in [("none.txt", "Check the path"), ("old.txt", "Save it as UTF-8"), ("big.txt", "20 MB")]:
        with pytest.raises(ConfigurationError, match=message):
            await agent(ScriptedLLM([])).kickoff("Go", input_files={"f": name})


def writing(template, llm=lambda messages: "蜂 →\n", **options):
    return Crew(tasks=[Task(description="Go", agent=agent(llm), output_file=template, **options)])


async def test_output_files_are_written_whole(tmp_path):
    class Score(BaseModel):
        value: int

    await asyncio.gather(*(writing("reports/{topic}.md").kickoff({"topic": "AI/ML"}) for _ in range(20)))
    await writing(tmp_path / "score.json", lambda messages: 'So: {"value": 1}', output_pydantic=Score).kickoff()

    assert [path.read_text("utf-8") for path in Path("reports/AI").iterdir()] == ["蜂 →\n"]
    assert json.loads(Path("score.json").read_bytes()) == {"value": 1}


async def test_a_missing_folder_is_refused_before_the_tasks_model_call(checkpoint):
    llm = ScriptedLLM(["first", "second", LLMError("down"), "third"])
    team = crew(agent(llm), "1", "2", "3", checkpoint=checkpoint)
    team.tasks[1].output_file, team.tasks[1].create_directory = "missing/a.md", False
    with pytest.raises(ConfigurationError, match=r"missing, but there is no such folder.*create_directory"):
        await team.kickoff(run_id="r")
    assert len(llm.requests) == 1

    Path("missing").mkdir()
    with pytest.raises(LLMError):
        await team.resume("r")
    Path("missing").rename("moved")  # a task that has written its file needs no folder

    assert ((await team.resume("r")).raw, Path("moved/a.md").read_text("utf-8")) == ("third", "second")


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("reports/{name}.md", "../app"),
        ("reports/{name}.md", "..\\app"),
        ("reports/{name}/a.md", ".."),
        ("reports/.{name}/a.md", "."),
        ("reports/{name}.md", "link/a"),
        ("reports/{name}", ""),
        ("reports/{name}.md", "a\0"),
        ("reports/{name}.md", "a" * 300),
        ("{name}.md", "/tmp/a"),
    ],
)
async def test_no_input_steers_an_output_file_out_of_its_folder(template, value, tmp_path):
    Path("reports").mkdir()
    Path("reports/link").symlink_to(tmp_path)
    llm = ScriptedLLM(["a"])
    with pytest.raises(ConfigurationError, match="not a plain name inside"):
        await writing(template, llm).kickoff({"name": value})
    assert llm.requests == []


async def test_the_log_stays_valid_under_concurrent_runs_and_one_line_an_entry():
    for name in ("log.json", True):
        team = crew(agent(lambda messages: 'two\nlines "蜂"'), "1", "2", output_log_file=name)
        await asyncio.gather(*(team.kickoff() for _ in range(10)))

    entries = json.loads(Path("log.json").read_bytes())
    assert sorted(entry["status"] for entry in entries) == ["completed"] * 20 + ["started"] * 20
    assert entries[-1]["output"] == 'two\nlines "蜂"'
    assert len(Path("logs.txt").read_text("utf-8").splitlines()) == 40


async def test_execution_logs_and_task_records():
    team = crew(
        agent(ScriptedLLM(["a", ToolCall("none"), "b"])),
        "1",
        "2",
        task_execution_output_json_files=["1.json", "2.json"],
    )
    output = await team.kickoff({"x": 1})

    record = json.loads(Path("2.json").read_bytes())
    assert output.execution_logs[1] == {"task_index": 1, "inputs": {"x": 1}, "output": record}
    assert (record["raw"], record["prompt_context"], record["used_tools"], record["tools_errors"]) == ("b", "a", 1, 1)
