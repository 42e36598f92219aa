"""The rules that every store keeps. Add a provider to the `any_checkpoint` fixture to hold it to them."""

import asyncio
import json

import pytest

from crewrt.errors import RunConflictError, RunExistsError, RunNotFoundError


def header(run_id):
    return {"run_id": run_id, "kind": "crew", "name": "crew", "request": {"inputs": {"text": "é\n\u2028'\"\0"}}}


def records(*numbers):
    return [json.dumps({"op": "done", "path": str(number), "at": 0}).encode() for number in numbers]


async def paths(store, run_id):
    return [int(record["path"]) for record in (await store.read(run_id))[2]]


@pytest.fixture
async def store(any_checkpoint):
    return any_checkpoint.store


async def test_records_come_back_in_the_order_that_they_were_queued(store):
    claim = await store.create(header("r"), records(0))
    await asyncio.gather(*(claim.append(records(number)) for number in range(1, 700)), claim.append([], "paused"))

    info, stored_header, _ = await store.read("r")

    assert (info.status, info.kind, stored_header) == ("paused", "crew", header("r"))
    assert await paths(store, "r") == list(range(700))


async def test_an_id_is_never_taken_twice(store):
    results = await asyncio.gather(*(store.create(header("r"), records(n)) for n in range(5)), return_exceptions=True)
    winner, *losers = results
    await winner.append([], "completed")

    assert all(isinstance(loser, RunExistsError) for loser in losers)
    with pytest.raises(RunExistsError):
        await store.create(header("r"))
    assert await paths(store, "r") == [0]


async def test_any_text_is_an_id_of_its_own(store, tmp_path):
    ids = ["a", "A", "../a", "/etc/a", "a b", "a_b", "'; DROP TABLE runs; --", "蜂" * 300, ".", "*"]
    for number, run_id in enumerate(ids):
        await (await store.create(header(run_id))).append(records(number), "completed")

    assert [await paths(store, run_id) for run_id in ids] == [[number] for number in range(len(ids))]
    assert [info.run_id for info in await store.list_runs()] == ids[::-1]
    assert [info.run_id for info in await store.list_runs("a")] == ["a_b", "a b", "a"]
    assert [info.run_id for info in await store.list_runs("a", limit=2)] == ["a_b", "a b"]
    assert {path.name for path in tmp_path.iterdir()} <= {"store"}


async def test_of_many_claims_one_wins(store):
    await (await store.create(header("r"))).append([], "paused")

    results = await asyncio.gather(*(store.claim("r") for _ in range(8)), return_exceptions=True)

    [(claim, status)] = [result for result in results if not isinstance(result, RunConflictError)]
    assert status == "paused"
    await claim.append([], "completed")


async def test_a_live_run_is_taken_only_by_force_and_its_old_writer_is_refused(store):
    old, bystander = await store.create(header("r")), await store.create(header("other"))
    with pytest.raises(RunConflictError, match="takeover=True"):
        await store.claim("r")
    with pytest.raises(RunConflictError):
        await store.delete("r")

    new, _ = await store.claim("r", takeover=True)
    writes = old.append(records(1), "failed"), bystander.append(records(2), "completed"), new.append(records(3))
    stale, *others = await asyncio.gather(*writes, return_exceptions=True)

    assert (type(stale), others) == (RunConflictError, [None, None])
    assert (await paths(store, "r"), await paths(store, "other")) == ([3], [2])
    assert (await store.read("r"))[0].status == "running"
    await new.append([], "completed")


async def test_a_takeover_that_asks_first_loses_to_one_that_comes_meanwhile(store):
    first = await store.create(header("r"))
    await first.append([], "paused")
    later = []

    async def stall():
        later.append((await store.claim("r", takeover=True))[0])
        return True

    with pytest.raises(RunConflictError):
        await store.claim("r", takeover=stall)
    await later[0].append(records(1), "completed")


async def test_an_old_writer_cannot_reach_a_new_run_with_the_same_id(store):
    old = await store.create(header("r"), records(1))
    await (await store.claim("r", takeover=True))[0].append([], "failed")
    await store.delete("r")
    new = await store.create(header("r"), records(2))

    with pytest.raises(RunConflictError):
        await old.append(records(3), "failed")

    await new.append([], "completed")
    assert await paths(store, "r") == [2]


async def test_a_write_lands_even_if_nobody_waits_for_it(store):
    claim = await store.create(header("r"))
    asyncio.ensure_future(claim.append(records(1), "cancelled")).cancel()
    assert (await store.read("r"))[0].status == "cancelled"
    assert await paths(store, "r") == [1]


async def test_looking_at_an_empty_store_creates_nothing(store, tmp_path):
    assert await store.list_runs() == []
    for action in (store.read, store.claim, store.delete):
        with pytest.raises(RunNotFoundError):
            await action("missing")
    assert list(tmp_path.iterdir()) == []
