"""Many mixed runs under random trouble. The soak has a process to itself, so that all it holds can be counted."""

import json

import pytest

from tests.builders import python
from tests.soak.jobs import AT_ONCE, STOPS, WAYS
from tests.soak.work import KINDS


async def soak(jobs, rounds, folder):
    """Run it, check what must hold at any length, and return its figures."""
    code, out, err = await python("-W", "error", "-m", "tests.soak", jobs, rounds, 1, folder)
    assert code == 0, err
    figures = json.loads(out)
    counts = figures["counts"]

    assert figures["faults"] == []
    assert counts["steps started"] == counts["steps ended"]
    assert figures["after"] == figures["before"]
    for at_rest in figures["rounds"]:
        assert at_rest["tasks"] == []
        assert at_rest["open steps"] == []
        # Idle threads and pooled sockets stay for reuse, no more than were busy at once: a job has up to two branches.
        assert at_rest["threads"] <= 4 * AT_ONCE
        assert at_rest["descriptors"] <= 4 * AT_ONCE
        assert at_rest["runs in memory"] <= 4 * AT_ONCE
    assert list(folder.glob("runs.db-locks/[0-9]*")) == []

    tried = {*(f"kind: {kind}" for kind in KINDS), *(f"way: {way}" for way in WAYS)}
    assert {*tried, *(f"stops: {stop}" for stop in STOPS if stop), "resumes after a stop"} <= counts.keys()
    assert {"429", "503", "dropped", "cut short"} <= figures["served"].keys()
    assert counts["ending: right"] > 0.7 * counts["runs"]
    return figures


async def test_a_short_soak(tmp_path):
    await soak(600, 2, tmp_path)


@pytest.mark.slow
@pytest.mark.timeout(3600)
async def test_memory_stays_flat_over_100_000_runs(tmp_path):
    figures = await soak(92_000, 20, tmp_path)  # a job with a session is two runs

    runs, blocks = figures["counts"]["runs"], [at_rest["blocks"] for at_rest in figures["rounds"]]
    assert runs >= 100_000
    # One object kept by each run would add 75,000 blocks between the first rounds and the last.
    assert min(blocks[-5:]) - min(blocks[:5]) < runs / 10
    assert figures["rounds"][-1]["peak MB"] < 1.25 * figures["rounds"][4]["peak MB"]
