"""What only a database server can do to a store. test_store_contract.py has the rest."""

import asyncio

import asyncpg
import pytest

import crewrt
from crewrt import CheckpointConfig, JsonProvider, Session
from crewrt.errors import CheckpointError, ConfigurationError, RunConflictError
from crewrt.flow import Flow, start
from crewrt.testing import ScriptedLLM, ToolCall
from tests.builders import agent, python, spawn
from tests.services import free_port
from tests.state.test_processes import WORKER


async def sql(url, query):
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetch(query)
    finally:
        await connection.close()


async def test_a_crash_of_the_database_in_mid_run_loses_and_repeats_nothing(postgres, database):
    calls, busy = [], asyncio.Event()

    async def pay(order: str) -> str:
        calls.append(order)
        if len(calls) == 100:
            busy.set()
        await asyncio.sleep(0.01)
        return "paid"

    def model(messages):
        paid = sum(message["role"] == "tool" for message in messages)
        return "done" if paid == 8 else ToolCall("pay", {"order": f"{messages[1]['content']}.{paid}"})

    store = CheckpointConfig(database)
    helper = agent(model, pay, checkpoint=store)
    runs = asyncio.gather(
        *(helper.kickoff(str(n), run_id=str(n), session=Session(str(n), store=store)) for n in range(40))
    )
    await busy.wait()
    await asyncio.to_thread(postgres.stop)
    await asyncio.to_thread(postgres.start)

    assert [output.raw for output in await runs] == ["done"] * 40
    assert len(calls) == len(set(calls)) == 320
    assert [(await helper.resume(str(n), session=Session(str(n), store=store))).raw for n in range(40)] == ["done"] * 40
    assert (len(calls), len(await Session("7", store=store).main.transcript())) == (320, 18)


async def test_a_write_whose_reply_is_lost_is_saved_once(postgres, database):
    """A proxy passes each write on, and every few times cuts the connection before the reply."""
    seen, cuts, pipes = 0, 0, set()

    async def proxy(reader, writer):
        pipes.add(asyncio.current_task())
        from_server, to_server = await asyncio.open_connection("127.0.0.1", postgres.port)
        is_doomed = False

        async def pipe(source, sink):
            nonlocal seen, cuts, is_doomed
            while data := await source.read(65536):
                if source is from_server and is_doomed:
                    cuts += 1
                    break
                if source is reader and b"MARK" in data:
                    seen += 1
                    is_doomed = seen % 2 == 1
                sink.write(data)
            writer.close()
            to_server.close()

        await asyncio.gather(pipe(reader, to_server), pipe(from_server, writer), return_exceptions=True)

    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as listener:
        store = CheckpointConfig(database.replace(str(postgres.port), str(listener.sockets[0].getsockname()[1])))
        session = Session("s", store=store)
        await agent(ScriptedLLM(["MARK"]), checkpoint=store).kickoff("MARK", run_id="r", session=session)
        await session.update("count", lambda count: count + 1, 0)
        records = (await store.store.read("r"))[2]
        assert (await session.get("count"), len(await session.main.transcript())) == (1, 2)
        await crewrt.aclose()
        await asyncio.wait(pipes)

    assert cuts >= 4
    assert len({(record["op"], record["path"]) for record in records}) == len(records) > 3


async def test_a_live_holder_stays_alive_across_a_restart_and_a_dead_one_is_free_at_once(postgres, database):
    store, holder = CheckpointConfig(database), await spawn(WORKER, "hold", database)

    async def status_becomes(status):
        async with asyncio.timeout(30):
            while (await store.list_runs())[0].status != status:  # noqa: ASYNC110
                await asyncio.sleep(0.02)

    await holder.stdout.readline()
    with pytest.raises(RunConflictError, match="alive"):
        await store.store.claim("r")
    await asyncio.to_thread(postgres.stop)
    await asyncio.to_thread(postgres.start)
    await status_becomes("running")
    holder.kill()
    await holder.communicate()
    await status_becomes("interrupted")


async def test_a_newer_format_is_refused_and_left_alone(database):
    await python(WORKER, "pause", database)
    await sql(database, "UPDATE crewrt.versions SET version = 99")
    with pytest.raises(CheckpointError, match="format 99"):
        await agent(ScriptedLLM(["Hi"]), checkpoint=CheckpointConfig(database)).kickoff("Go")
    assert len(await sql(database, "SELECT FROM crewrt.runs")) == 1


async def test_the_command_line_reads_it_and_no_password_is_shown(database):
    await python(WORKER, "pause", database)
    code, out, _ = await python("-m", "crewrt", "runs", "list", "--store", database)
    assert (code, "paused" in out) == (0, True)
    shown = [repr(CheckpointConfig(database)), CheckpointConfig(database).model_dump()]
    shown.append(repr(CheckpointConfig("postgresql://h:1/db?password=p@hunter2")))
    for wrong in (
        f"postgresql://u:hunter2@127.0.0.1:{free_port()}/db",
        database + "x",
        "postgresql://u:hunter2/x@h/db",
    ):
        with pytest.raises((CheckpointError, ConfigurationError)) as caught:
            await CheckpointConfig(wrong).list_runs()
        shown.append(str(caught.value))
    assert "hunter2" not in str(shown)


def test_an_address_is_never_taken_for_a_path():
    others = ["mysql://host/db", "host=db user=app password=hunter2", "app:hunter2@db:5432/runs"]
    for location, provider in [*((each, {}) for each in others), ("postgresql://h/db", {"provider": JsonProvider()})]:
        with pytest.raises(ConfigurationError, match="postgresql://") as caught:
            CheckpointConfig(location, **provider)
        assert "hunter2" not in str(caught.value)


async def test_a_persisted_run_that_lost_the_database_does_not_end_beside_the_next_turn(postgres, database):
    going, link, writers, pipes = asyncio.Event(), asyncio.Event(), [], set()

    class Basket(Flow):
        @start()
        async def add(self):
            if self.state["item"] == "a":
                link.clear()
                for writer in writers:
                    writer.close()
                going.set()

    async def pipe(source, sink):
        while data := await source.read(65536):
            sink.write(data)
        sink.close()

    async def proxy(reader, writer):
        pipes.add(asyncio.current_task())
        await link.wait()
        from_server, to_server = await asyncio.open_connection("127.0.0.1", postgres.port)
        writers.extend([writer, to_server])
        await asyncio.gather(pipe(reader, to_server), pipe(from_server, writer), return_exceptions=True)

    link.set()
    async with await asyncio.start_server(proxy, "127.0.0.1", 0) as listener:
        remote = CheckpointConfig(database.replace(str(postgres.port), str(listener.sockets[0].getsockname()[1])))
        first = asyncio.create_task(Basket(remote).kickoff({"id": "ann", "item": "a"}))
        await going.wait()
        await Basket(CheckpointConfig(database)).kickoff({"id": "ann", "item": "b"})
        link.set()

        with pytest.raises(RunConflictError, match="taken over"):
            await first
        await crewrt.aclose()
        await asyncio.wait(pipes)
