"""On a plain install, a feature names the one extra that makes it work."""

import pytest

from tests.builders import python

PLAIN = "import sys; sys.modules.update(dict.fromkeys(['numpy', 'onnxruntime', 'temporalio']))"


@pytest.mark.parametrize(
    ("program", "extra"),
    [
        ("from crewrt import Memory; Memory(embedder='local')", "minilm"),
        ("from crewrt import Memory; Memory(embedder='ollama/embed')", "vectors"),
        ("from crewrt.distributed import run_worker", "temporal"),
    ],
)
async def test_the_error_names_the_extra(program, extra):
    _, _, err = await python("-c", f"{PLAIN}\n{program}")

    assert f"needs the `{extra}` extra" in err.splitlines()[-1]
