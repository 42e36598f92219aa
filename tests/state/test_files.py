"""What is on the disk, and what happens when the disk fails."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from crewrt import CheckpointConfig, JsonProvider, RuntimeState, aclose, tool
from crewrt.errors import CheckpointError
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, crew, python
from tests.model_server import KEY, Chat

WORKER = Path(__file__).with_name("worker.py")


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def size(folder):
    return sum(path.stat().st_size for path in files(folder))


async def test_no_key_context_or_definition_is_stored_and_files_are_private(server, checkpoint, tmp_path):
    def act():
        """MARK tool"""

    llm = server.script(Chat(calls=[("act", {})], extra={"reasoning_content": "hm"}), "ok").llm()
    team = crew(agent(llm, act, goal="MARK goal", backstory="MARK story"), "MARK task", checkpoint=checkpoint)
    await team.kickoff(context={"token": "MARK context"})

    stored = b"".join(path.read_bytes() for path in files(tmp_path / "store"))
    assert b"hm" in stored
    assert KEY.encode() not in stored
    assert b"MARK" not in stored
    assert {path.stat().st_mode & 0o077 for path in [tmp_path / "store", *(tmp_path / "store").rglob("*")]} == {0}


async def test_a_deleted_run_leaves_no_bytes(checkpoint, tmp_path):
    await agent(ScriptedLLM(["MARK"]), checkpoint=checkpoint).kickoff("MARK", run_id="r")
    await checkpoint.delete("r")
    await aclose()
    assert not any(b"MARK" in path.read_bytes() for path in files(tmp_path))


async def test_storage_grows_with_the_length_of_a_run(checkpoint, tmp_path):
    sizes = []
    for rounds in (50, 500):
        store = CheckpointConfig(tmp_path / str(rounds) / "runs.db", provider=checkpoint.provider)
        llm = ScriptedLLM([*(ToolCall("act") for _ in range(rounds)), "done"])
        await agent(llm, tool(lambda: "x" * 200, name="act"), max_iter=1000, checkpoint=store).kickoff("Go")
        await aclose()
        sizes.append(size(tmp_path / str(rounds)))
    assert sizes[1] < 10.5 * sizes[0]


@pytest.mark.parametrize("program", ["fill_disk", "without_rights"])
async def test_a_disk_that_takes_no_writes_gives_a_clear_error_and_harms_nothing(checkpoint, tmp_path, program):
    helper = agent(ScriptedLLM(["early", "late"]), checkpoint=checkpoint)
    await helper.kickoff("Go", run_id="early")
    await aclose()
    stored = [tmp_path / "store", *(tmp_path / "store").rglob("*")]
    for path in stored if program == "without_rights" else ():
        path.chmod(0o500)

    code, out, err = await python(WORKER, program, checkpoint.location)

    for path in (tmp_path / "store").rglob("*"):
        path.chmod(0o700)
    stored[0].chmod(0o700)
    assert (code, err) == (0, "")
    assert "Check that the disk has room and that this user may write there" in out
    assert (await helper.resume("early")).raw == "early"
    if program == "fill_disk":
        assert (await helper.resume("late")).raw == "late"


async def test_a_json_run_torn_at_any_point_recovers(tmp_path):
    checkpoint = CheckpointConfig(tmp_path, provider=JsonProvider())
    act = tool(lambda: "é", name="act", idempotent=True)
    helper = agent(lambda m: "done" if len(m) > 2 else ToolCall("act", id="a"), act, checkpoint=checkpoint)
    await helper.kickoff("Go", run_id="r")
    [file] = tmp_path.glob("*.jsonl")
    whole = file.read_bytes()

    for end in range(whole.index(b"\n") + 1, len(whole), 23):
        file.write_bytes(whole[:end])
        assert (await helper.resume("r")).raw == "done"
        assert (await RuntimeState.load(checkpoint, "r")).status == "completed"


async def test_a_torn_sqlite_log_loses_only_the_last_commit(tmp_path):
    helper = agent(lambda messages: "done", checkpoint=CheckpointConfig(tmp_path / "live" / "runs.db"))
    for run_id in ("first", "second"):
        await helper.kickoff("Go", run_id=run_id)
    shutil.copytree(tmp_path / "live", tmp_path / "torn", ignore=shutil.ignore_patterns("*-shm", "*-locks"))
    log = tmp_path / "torn" / "runs.db-wal"
    log.write_bytes(log.read_bytes()[:-100])

    helper.checkpoint = torn = CheckpointConfig(tmp_path / "torn" / "runs.db")

    assert [run.status for run in await torn.list_runs()] == ["interrupted", "completed"]
    assert (await helper.resume("second")).raw == "done"


async def test_a_damaged_json_run_names_its_line_and_spares_the_others(tmp_path):
    checkpoint = CheckpointConfig(tmp_path, provider=JsonProvider())
    helper = agent(lambda messages: "done", checkpoint=checkpoint)
    for run_id in ("good", "bad"):
        await helper.kickoff("Go", run_id=run_id)
    [file] = tmp_path.glob("bad.*")
    file.write_bytes(file.read_bytes().replace(b'{"op":"done"', b"{oops", 1))

    with pytest.raises(CheckpointError, match=r"Line 4 of .*bad"):
        await helper.resume("bad")
    assert (await helper.resume("good")).raw == "done"
    await checkpoint.delete("bad")


async def test_a_newer_format_is_refused_and_left_alone(checkpoint, tmp_path):
    helper = agent(lambda messages: "done", checkpoint=checkpoint)
    await helper.kickoff("Go", run_id="r")
    await aclose()
    if isinstance(checkpoint.provider, JsonProvider):
        [file] = (tmp_path / "store").glob("*.jsonl")
        file.write_bytes(file.read_bytes().replace(b'{"format":1', b'{"format":2'))
    else:
        with closing(sqlite3.connect(file := Path(checkpoint.location))) as db:
            db.execute("PRAGMA user_version = 2")
    before = file.read_bytes()

    with pytest.raises(CheckpointError, match=r"format 2.*Upgrade crewrt"):
        await helper.resume("r")
    assert file.read_bytes() == before


async def test_someone_elses_file_is_left_alone(tmp_path):
    with closing(sqlite3.connect(tmp_path / "app.db")) as db:
        db.execute("CREATE TABLE users (name)")
    (tmp_path / "notes.db").write_bytes(b"not a database" * 100)
    for name, message in [("app.db", "another program's"), ("notes.db", "not a checkpoint store")]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(CheckpointError, match=message):
            await agent(lambda messages: "x", checkpoint=CheckpointConfig(tmp_path / name)).kickoff("Go")
        assert (tmp_path / name).read_bytes() == before


async def test_a_loop_that_is_never_shut_down_does_not_hang_the_exit():
    program = """
from tests.builders import *
print(asyncio.new_event_loop().run_until_complete(agent(lambda m: "ok", checkpoint=True).kickoff("Go")).raw)
"""
    assert (await python("-c", program))[:2] == (0, "ok\n")
