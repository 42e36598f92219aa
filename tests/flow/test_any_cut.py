"""Random flows, cut at each position of their journal and resumed with other timing."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest

from crewrt import CheckpointConfig, RuntimeState
from crewrt.flow import SUM, Flow, and_, listen, or_, router, start
from crewrt.runtime.scope import current_scope

pytestmark = pytest.mark.filterwarnings("ignore:.*can never run")


def random_flow(dice, timing, ran):
    """`head` begins each lap, the others hang on those before them, and `again` closes the cycle."""

    def condition(names, depth=2):
        if depth == 0 or len(names) < 2 or dice.random() < 0.3:
            return dice.choice(names)
        return dice.choice([and_, or_])(*(condition(names, depth - 1) for _ in range(dice.randint(2, 3))))

    def method(name, laps=None):
        async def body(self, cause):
            key = current_scope().path.rpartition("/")[2]
            ran.append(key)
            self.state["total"] += 1
            await asyncio.sleep(timing.choice([0, 0, 0.001, 0.003]))
            self.state["log"].append(key)
            self.state["causes"][key] = str(cause)
            return ("lap" if int(key.partition(":")[2]) < laps else "end") if laps else key

        return body

    names = ["head"]
    members = {"first": start()(method("first")), "head": listen(or_("first", "lap"))(method("head"))}
    for index in range(dice.randint(3, 6)):
        members[f"m{index}"] = listen(condition(names))(method(f"m{index}"))
        names.append(f"m{index}")
    members["again"] = router(condition(names))(method("again", dice.randint(1, 2)))
    members |= {"initial_state": {"total": 0, "log": [], "causes": {}}, "state_merge": {"total": SUM}}
    return type("Random", (Flow,), members)


@pytest.mark.parametrize("seed", [*range(8), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(8, 80))])
async def test_a_flow_cut_anywhere_resumes_with_nothing_lost_or_doubled(seed, tmp_path):
    ran, checkpoint = [], CheckpointConfig(tmp_path / "runs.db")
    cls = random_flow(random.Random(seed), random.Random(), ran)
    whole = cls(checkpoint=checkpoint)
    await whole.kickoff(run_id="whole")
    saved = await RuntimeState.load(checkpoint, "whole")

    for cut in range(len(saved.records) + 1):
        part = replace(saved, header={**saved.header, "run_id": str(cut)}, records=saved.records[:cut], status="failed")
        await part.restore(checkpoint)
        states = {path.rpartition("/")[2]: step.state for path, step in part.steps.items() if step.kind == "method"}
        finished = [key for key in whole.state["log"] if states.get(key) == "done"]
        ran.clear()
        flow = cls(checkpoint=checkpoint)

        await flow.resume(str(cut))

        log, causes = flow.state["log"], flow.state["causes"]
        assert not set(ran) & set(finished)
        assert log[: len(finished)] == finished
        assert sorted(log) == sorted(finished + ran) == sorted(causes)
        assert flow.state["total"] == len(log)
        # Whatever had fired, finished or not, keeps the result that fired it: the winner of each or_ holds.
        assert all(causes[key] == whole.state["causes"][key] for key in states)
        assert Counter(key.partition(":")[0] for key in log) == whole.method_execution_counts
