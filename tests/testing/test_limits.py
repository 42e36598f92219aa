"""Very many scenarios, fields and repeats, in a process whose memory and CPU time are capped."""

from pathlib import Path

import pytest

from tests.capping import ON_LINUX, capped

pytestmark = ON_LINUX

FILES = {
    "many that fit": (lambda: "".join(f"s{n}: {{opening_query: a, says: b}}\n" for n in range(20_000)), "20000"),
    "too many": (lambda: "- {opening_query: a, says: b}\n" * 110_000, "limit of 500,000 values"),
    "many fields": (lambda: "opening_query: a\n" + "".join(f"k{n}: a\n" for n in range(100_000)), "has no field"),
}


@pytest.mark.parametrize("kind", FILES)
async def test_a_large_file_of_scenarios(kind):
    text, said = FILES[kind]
    Path("s.yaml").write_text(text(), "utf-8")

    assert said in await capped("from crewrt.testing import load_scenarios\nprint(len(load_scenarios('s.yaml')))")


async def test_too_many_repeats():
    code = """
        from crewrt.testing import AgentSimulator, SimulationScenario
        scenario = SimulationScenario(opening_query="Hi", says="ok")
        await AgentSimulator(agent(lambda messages: "ok")).run_all([scenario], repeat=10**9)
    """

    assert "limit of 100,000 simulations" in await capped(code)
