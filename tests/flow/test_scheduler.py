"""In a cycle with no branching router, every method runs once a lap, in whatever order methods finish."""

import random
from collections import Counter

from crewrt.flow import Flow, and_, listen, or_, router, start
from crewrt.flow.scheduler import Scheduler

LAPS = 12


def random_graph(dice):
    def condition(names, depth=2):
        if depth == 0 or dice.random() < 0.3:
            return dice.choice(names)
        return dice.choice([and_, or_])(*(condition(names, depth - 1) for _ in range(dice.randint(2, 3))))

    members = {"first": start()(lambda self: None), "head": listen(or_("first", "lap"))(lambda self: None)}
    for index in range(dice.randint(2, 7)):
        members[f"m{index}"] = listen(condition(list(members)[1:]))(lambda self: None)
    members["again"] = router(condition(list(members)[1:]))(lambda self: None)
    return type("Random", (Flow,), members)._graph


def test_each_method_runs_once_a_lap_in_any_order():
    for seed in range(300):
        dice = random.Random(seed)
        graph, counts = random_graph(dice), Counter()
        scheduler = Scheduler(graph)
        scheduler.begin({})
        speed = {name: dice.choice([1, 1, 30]) for name in graph.methods}
        while firings := list(scheduler.open.values()):
            [firing] = dice.choices(firings, [speed[each.method.name] for each in firings])
            counts[firing.method.name] += 1
            goes_round = firing.method.name == "again" and firing.number < LAPS - 1
            scheduler.complete(firing, None, "lap" if goes_round else None)
        assert counts == {**dict.fromkeys(graph.methods, LAPS), "first": 1}, seed
