"""Long projects, in a process whose memory and CPU time are capped."""

from pathlib import Path

import pytest

from tests.capping import ON_LINUX, capped

pytestmark = ON_LINUX


@pytest.mark.parametrize(("order", "said"), [(1, "5000\n"), (-1, "Put each task after those in its context")])
async def test_a_long_chain_of_tasks(order, said):
    tasks = [f"t{n}: {{description: Work, context: [{f't{n - 1}' if n else ''}]}}\n" for n in range(5000)]
    Path("agents.yaml").write_text("worker: {role: Worker}", "utf-8")
    Path("tasks.yaml").write_text("".join(tasks[::order]), "utf-8")

    assert said in await capped(
        "from crewrt.project import project_from_yaml\nprint(len(project_from_yaml('.').tasks))"
    )
