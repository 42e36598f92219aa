import asyncio
import random
import signal
from collections import Counter
from contextlib import AsyncExitStack
from pathlib import Path

import openai
import pytest

from crewrt import Approve, Deny, HumanFeedbackPending, Result
from crewrt.distributed import Fleet, RunFailedError
from crewrt.errors import (
    AnswerError,
    ConfigurationError,
    RunCancelledError,
    RunConflictError,
    RunExistsError,
    RunNotFoundError,
    SchedulerUnavailableError,
)
from tests.builders import ROOT, spawn, until
from tests.model_server import HANG, Raw, delta
from tests.server.hosting import serving_process, text_in
from tests.services import free_port

APP = ROOT / "tests/distributed/app.py"


def effects():
    """Each call with the process that made it."""
    lines = Path("effects.log").read_text("utf-8").splitlines() if Path("effects.log").exists() else []
    return [line.rpartition(" ")[::2] for line in lines]


def calls():
    return [call for call, _ in effects()]


async def held_at(call):
    await until(lambda: call in calls())


def hold(call):
    (gate := Path(f"hold {call}")).touch()
    return gate


async def pause_of(run):
    with pytest.raises(HumanFeedbackPending) as caught:
        await run.result()
    [request] = caught.value.requests
    return request


async def kill(process):
    process.kill()
    await process.wait()


@pytest.fixture
def fleet(database, temporal):
    return Fleet(database, temporal.address, task_queue=database.rpartition("/")[2], heartbeat_timeout=2)


@pytest.fixture
def options(fleet, database, temporal):
    return APP, "--store", database, "--temporal", temporal.address, "--task-queue", fleet.task_queue


@pytest.fixture
async def start_worker(options, server):
    started = []

    async def start(*more):
        process = await spawn("-m", "crewrt", "worker", *options, *more, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="k")
        started.append((process, asyncio.create_task(process.stderr.read())))
        assert b"Working on" in await process.stdout.readline(), (await started[-1][1]).decode()
        return process

    yield start
    for process, errors in started:
        if process.returncode is None:
            await kill(process)
        print((await errors).decode(), await process.stdout.read())


async def test_agents_crews_and_flows_run_unchanged_and_only_ids_pass_through_temporal(fleet, start_worker):
    await start_worker()
    run = await fleet.submit("desk", {"plan": "look:SECRET"}, run_id="r")
    events, result = [event async for event in run.events()], await run.result()

    assert result.raw == "".join(event.get("chunk", "") for event in events) == "saw SECRET"
    assert ([event["id"] for event in events], events[-1]["type"]) == ([*range(1, len(events) + 1)], "run_completed")
    assert [event async for event in run.events(after=5)] == events[5:]
    assert result.token_usage.successful_requests == 2
    workflow = (await fleet.client()).get_workflow_handle(f"{await fleet.in_temporal(fleet.task_queue)}/r")
    assert await workflow.result() == "completed"
    assert not any(b"SECRET" in event.SerializeToString() for event in (await workflow.fetch_history()).events)
    with pytest.raises(RunExistsError):
        await fleet.submit("desk", {"plan": "look:b"}, run_id="r")
    for text in ("a", "b"):
        said = await (await fleet.submit("echo", message=text, session="s")).result()
    assert said.raw == "a|b"
    for count in (1, 2):
        flow = await fleet.submit("Tally", {"id": "t"})
        await flow.answer({(await pause_of(flow)).id: "yes"})
        assert (await flow.result()).output == {"n": count}
    assert not Path(".checkpoints").exists()
    await fleet.checkpoint.prune()
    with pytest.raises(RunNotFoundError):
        await run.status()


async def test_a_run_that_cannot_work_fails_with_the_cause_and_can_be_resumed(fleet, start_worker):
    await start_worker()
    for name, cause in [("dsk", "Did you mean 'desk'"), ("desk", "Missing input 'plan'")]:
        with pytest.raises(RunFailedError, match=cause):
            await (await fleet.submit(name)).result()
    gate, run = hold("pay a"), await fleet.submit("clerk", message="do pay:a")
    await held_at("pay a")
    gate.rename("model is down")
    with pytest.raises(RunFailedError, match="model is down"):
        await run.result()
    Path("model is down").unlink()
    await run.resume()
    assert ((await run.result()).raw, calls().count("pay a")) == ("paid a", 1)


async def test_a_request_past_the_limit_is_refused_and_leaves_nothing(fleet):
    with pytest.raises(ConfigurationError, match="limit of 32 MB"):
        await fleet.submit("desk", {"plan": "x" * 2**25}, run_id="large")

    with pytest.raises(RunNotFoundError):
        await fleet.run("large").status()


async def test_turns_of_one_session_follow_each_other_over_all_workers(fleet, start_worker):
    workers, gate = [await start_worker("--max-runs", "1") for _ in range(2)], hold("hear a")
    turns = [await fleet.submit("listener", message=text, session="s") for text in "abcd"]
    await held_at("hear a")
    of_another_owner = await fleet.submit("listener", message="x", session="s", owner="bob")
    assert ((await of_another_owner.result()).raw, sorted(calls())) == ("x", ["hear a", "hear x"])

    await turns.pop(2).cancel()
    await kill(next(each for each in workers if ("hear a", str(each.pid)) in effects()))
    gate.unlink()

    assert [(await turn.result()).raw for turn in turns] == ["a", "a|b", "a|b|d"]


async def test_turns_that_are_submitted_at_once_are_all_kept_and_each_sees_those_before(fleet, start_worker):
    for _ in range(2):
        await start_worker()
    turns = await asyncio.gather(*(fleet.submit("listener", message=text, session="s") for text in "abcdefgh"))

    *_, last = seen = sorted([(await turn.result()).raw.split("|") for turn in turns], key=len)

    assert (seen, sorted(last)) == ([last[:count] for count in range(1, 9)], [*"abcdefgh"])


async def test_a_turn_that_pauses_or_is_cancelled_lets_the_next_begin(fleet, start_worker):
    await start_worker()
    hold("hear a")
    paused = await fleet.submit("clerk", message="do refund:a", session="s")
    held, last = [await fleet.submit("listener", message=text, session="s") for text in "ab"]
    await held_at("hear a")
    await paused.answer({(await pause_of(paused)).id: True})
    await held.cancel()

    assert [(await turn.result()).raw for turn in (last, paused)] == ["b", "refunded a for None"]
    assert calls().index("hear b") < calls().index("refund a")


async def test_an_owner_is_not_shown_the_details_of_a_run_that_was_submitted_for_them(fleet, start_worker, options):
    await start_worker()
    Path("model is down").touch()
    runs = [await fleet.submit("clerk", message="do pay:a", owner="ana", detailed=each) for each in (None, True)]
    with pytest.raises(RunFailedError, match="model is down"):
        await runs[0].result()
    async with serving_process(*options) as (_, ana):
        assert ["model is down" in str(await ana.events(run.run_id)) for run in runs] == [False, True]


async def test_another_worker_finishes_the_run_of_a_killed_one(fleet, start_worker):
    first, gate = await start_worker(), hold("model a2")
    run = await fleet.submit("desk", {"plan": "pay:a pay:b pay:c"})
    following = asyncio.create_task(_all(run.events()))
    await held_at("model a2")
    await start_worker()
    await kill(first)
    gate.unlink()

    assert (await run.result()).raw == "paid a, paid b, paid c"
    assert calls() == ["model a0", "pay a", "model a1", "pay b", "model a2", "model a2", "pay c", "model a3"]
    events = await following
    since_reset = events[max([0] + [index for index, event in enumerate(events) if event["type"] == "reset"]) :]
    outputs = [event["output"] for event in since_reset if event["type"] == "tool_usage_finished"]
    assert outputs == ["paid a", "paid b", "paid c"]


async def _all(events):
    return [event async for event in events]


async def test_a_tool_that_a_kill_cut_off_leaves_a_request(fleet, start_worker):
    first, gate = await start_worker(), hold("pay a")
    run = await fleet.submit("clerk", message="do pay:a")
    await held_at("pay a")
    await kill(first)
    gate.unlink()
    await start_worker()

    request = await pause_of(run)
    with pytest.raises(AnswerError):
        await run.answer({request.id: True})
    await run.answer({request.id: Result("it went through")})
    assert (request.kind, (await run.result()).raw, calls().count("pay a")) == ("unknown_outcome", "it went through", 1)


async def test_a_frozen_worker_that_wakes_is_refused_and_starts_no_tool(fleet, start_worker):
    frozen, gate = await start_worker(), hold("model a1")
    run = await fleet.submit("clerk", message="do pay:a pay:b")
    await held_at("model a1")
    frozen.send_signal(signal.SIGSTOP)
    successor, last_gate = await start_worker(), hold("model a2")
    gate.unlink()
    await held_at("model a2")
    records = (await fleet.checkpoint.store.read(run.run_id))[2]

    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()  # it exits once its attempt has ended
    assert await frozen.wait() == 0

    assert (await fleet.checkpoint.store.read(run.run_id))[2] == records
    last_gate.unlink()
    assert (await run.result()).raw == "paid a, paid b"
    assert [each for each in effects() if "pay" in each[0]] == [
        ("pay a", str(frozen.pid)),
        ("pay b", str(successor.pid)),
    ]


async def test_a_restart_of_postgres_in_mid_run_loses_nothing(fleet, start_worker, postgres):
    await start_worker()
    gate, run = hold("pay a"), await fleet.submit("clerk", message="do pay:a pay:b")
    following = asyncio.create_task(_all(run.events()))
    await held_at("pay a")
    await asyncio.to_thread(postgres.stop)
    gate.unlink()
    await asyncio.sleep(0.3)
    await asyncio.to_thread(postgres.start)

    assert (await run.result()).raw == "paid a, paid b"
    assert calls() == ["model a0", "pay a", "model a1", "pay b", "model a2"]
    assert await following == await _all(run.events())


async def test_a_pause_is_answered_while_no_worker_lives(fleet, start_worker):
    worker = await start_worker("--max-runs", "1")
    runs = [await fleet.submit("clerk", message=f"do refund:{item}", owner="ana") for item in "ab"]
    request, _ = [await pause_of(run) for run in runs]  # the second has had the only slot
    await kill(worker)

    answers = [fleet.run(runs[0].run_id).answer({request.id: Approve({"item": "x"})}) for _ in range(2)]
    assert {type(each) for each in await asyncio.gather(*answers, return_exceptions=True)} == {
        type(None),
        RunConflictError,
    }
    await runs[1].cancel()
    await start_worker()

    assert (await runs[0].result()).raw == "refunded x for Ana"
    assert (
        await (await fleet.client())
        .get_workflow_handle(f"{await fleet.in_temporal(fleet.task_queue)}/{runs[1].run_id}")
        .result()
        == "cancelled"
    )
    assert [call for call in calls() if "refund" in call] == ["refund x"]


async def test_cancelling_closes_the_request_in_flight(fleet, start_worker, server):
    server.script(Raw([delta(content="Once"), HANG]))
    unstarted = await fleet.submit("clerk", message="do pay:a")
    await unstarted.cancel()
    await start_worker()
    run = await fleet.submit("teller", message="Go")
    await server.hanging.wait()
    await run.cancel()
    await server.left.wait()
    with pytest.raises(RunCancelledError):
        await run.result()
    assert (calls(), [each.status for each in await fleet.checkpoint.list_runs()]) == ([], ["cancelled"])


async def test_a_worker_that_is_told_to_stop_passes_its_runs_on(fleet, start_worker):
    fleet.heartbeat_timeout = 600
    first, gate = await start_worker("--drain-seconds", "0.1"), hold("model a1")
    run = await fleet.submit("clerk", message="do pay:a")
    await held_at("model a1")
    first.terminate()
    assert await first.wait() == 0
    gate.unlink()
    await start_worker()
    assert ((await run.result()).raw, calls().count("pay a")) == ("paid a", 1)


async def test_an_answer_is_kept_when_temporal_is_away_and_reaches_the_runs_own_queue(fleet, start_worker, database):
    await start_worker()
    run = await fleet.submit("clerk", message="do refund:a")
    await Fleet(database, f"127.0.0.1:{free_port()}").run(run.run_id).answer({(await pause_of(run)).id: True})
    await fleet.board.database.fetch("UPDATE crewrt.submissions SET woken_at = woken_at - interval '1 minute'")
    assert (await run.result()).raw == "refunded a for None"


async def test_a_run_cannot_end_its_worker_and_can_be_erased(fleet, start_worker):
    worker = await start_worker()
    for name, cause in [("Quitter", "sys.exit"), ("desk", "Missing input")]:
        with pytest.raises(RunFailedError, match=cause):
            await (run := await fleet.submit(name, run_id="same")).result()
        await run.delete()
    assert (worker.returncode, await fleet.checkpoint.list_runs()) == (None, [])


async def test_a_worker_that_froze_before_its_claim_does_not_displace_its_successor(fleet, start_worker):
    frozen = await start_worker()
    run = await fleet.submit("clerk", message="do refund:a", owner="slow")
    request, gate, last_gate = await pause_of(run), hold("context"), hold("refund a")
    await run.answer({request.id: True})
    await until(lambda: calls().count("context") == 2)
    frozen.send_signal(signal.SIGSTOP)
    gate.unlink()
    await start_worker()
    await held_at("refund a")
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    await frozen.wait()
    last_gate.unlink()
    assert (await run.result()).raw == "refunded a for Slow"


async def test_no_run_on_a_persisted_id_overtakes_one_whose_worker_has_died(fleet, start_worker):
    doomed, gate = await start_worker(), hold("add a")
    first = await fleet.submit("Basket", {"id": "ann@example.com", "item": "a"})
    await held_at("add a")
    await start_worker("--max-runs", "1")
    later = [await fleet.submit("Basket", {"id": "ann@example.com", "item": item}) for item in "bc"]
    await kill(doomed)
    gate.unlink()

    assert (await first.result()).output == ["a"]
    assert sorted(max([(await run.result()).output for run in later], key=len)) == ["a", "b", "c"]


async def test_a_persisted_flow_inside_a_run_is_saved_where_all_workers_find_it(fleet, start_worker):
    await start_worker()
    outputs = [(await (await fleet.submit("Shopper", {"item": item})).result()).output for item in "ab"]

    assert outputs == [["a"], ["a", "b"]]
    assert not Path(".checkpoints").exists()


async def test_a_run_that_is_deleted_as_it_starts_leaves_nothing(fleet, start_worker):
    await start_worker("--max-runs", "1")
    gate, run = hold("context"), await fleet.submit("echo", message="My card", owner="slow")
    await held_at("context")
    await run.delete()
    gate.unlink()
    await (after := await fleet.submit("echo", message="Hi")).result()

    assert [each.run_id for each in await fleet.checkpoint.list_runs()] == [after.run_id]


async def test_a_denial_needs_no_reason_and_a_cancel_reports_what_was_used(fleet, start_worker):
    await start_worker()
    run = await fleet.submit("clerk", message="do refund:a refund:b")
    await run.answer({(await pause_of(run)).id: Deny(None)})
    assert (await pause_of(run)).arguments == {"item": "b"}
    await run.cancel()

    *_, paused, cancelled = [event async for event in run.events()]
    assert (paused["type"], cancelled["type"]) == ("run_paused", "run_cancelled")
    assert cancelled["usage"] == paused["usage"]
    assert cancelled["usage"]["total_tokens"] > 0


async def test_a_replica_refuses_runs_past_the_fleets_limit(options):
    async with serving_process(*options, "--max-runs", "1") as (_, api):
        await api.start("echo", message="Waits for a worker")
        status, answer = await api.call("POST", "/v1/runs", {"name": "echo", "message": "Hi"})
    assert (status, answer["error"]["code"]) == (429, "too_many_runs")


async def test_a_run_that_keeps_losing_workers_fails(fleet, start_worker):
    run = await fleet.submit("echo", message="Hi")
    await fleet.board.database.fetch("UPDATE crewrt.submissions SET tries = 50")
    await start_worker()
    with pytest.raises(RunFailedError, match="cut off 50 times"):
        await run.result()
    await run.resume()
    assert (await run.result()).raw == "Hi"


async def test_nothing_is_submitted_when_temporal_is_away(database):
    with pytest.raises(SchedulerUnavailableError, match="Can't reach Temporal"):
        await (fleet := Fleet(database, f"127.0.0.1:{free_port()}")).submit("clerk", message="Hi", run_id="r")
    with pytest.raises(RunNotFoundError):
        await fleet.run("r").status()


async def test_any_replica_streams_answers_and_cancels_any_run(start_worker, options, server):
    server.script(Raw([delta(content="Once "), delta(content="upon"), HANG]))
    async with AsyncExitStack() as stack:
        (_, one), (_, other) = [await stack.enter_async_context(serving_process(*options)) for _ in range(2)]
        await start_worker()
        run_id = await one.start("teller", message="Go")
        live = await other.events(run_id, until=lambda frame: frame.data.get("chunk") == "upon")
        assert (text_in(live), (await other.sending(User="bob").call("GET", f"/v1/runs/{run_id}"))[0]) == (
            "Once upon",
            404,
        )
        assert (await other.call("DELETE", f"/v1/runs/{run_id}"))[1]["status"] == "cancelled"
        await server.left.wait()
        assert [frame.type for frame in await one.events(run_id, after=live[-1].id)] == ["run_cancelled"]

        paused = await other.finish(await one.start("clerk", message="do refund:a"))
        assert (await other.answer(paused["run_id"], {paused["requests"][0]["id"]: True}))[0] == 200
        done = await one.finish(paused["run_id"])
        assert (done["output"]["raw"], done["usage"]["successful_requests"]) == ("refunded a for Ana", 2)
        assert [run["status"] for run in (await one.call("GET", "/v1/runs"))[1]["runs"]] == ["completed", "cancelled"]

        server.left.clear()
        async with openai.AsyncOpenAI(base_url=f"{one.url}/v1", api_key="k") as client:
            hello = [{"role": "user", "content": "Hello"}]
            assert (await client.chat.completions.create(model="echo", messages=hello)).choices[
                0
            ].message.content == "Hello"
            async with await client.chat.completions.create(model="teller", messages=hello, stream=True) as stream:
                await anext(stream)
        await server.left.wait()


@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
async def test_many_runs_over_two_workers_with_random_kills(fleet, start_worker, count):
    workers, chance = [await start_worker("--max-runs", "20") for _ in range(2)], random.Random(count)
    runs = [await fleet.submit("clerk", message=f"do look:{n}a look:{n}b look:{n}c") for n in range(count // 2)]
    for _ in range(kills := 2 + count // 200):
        more = range(len(runs), min(len(runs) + count // 4, count))
        runs += [await fleet.submit("clerk", message=f"do look:{n}a look:{n}b look:{n}c") for n in more]
        await asyncio.sleep(chance.uniform(0, 0.2))
        await kill(workers[place := chance.randrange(2)])
        workers[place] = await start_worker("--max-runs", "20")

    results = await asyncio.gather(*(run.result() for run in runs))

    assert [result.raw for result in results] == [f"saw {n}a, saw {n}b, saw {n}c" for n in range(count)]
    assert sum(times - 1 for times in Counter(calls()).values()) <= 20 * kills, "only calls in flight are repeated"
