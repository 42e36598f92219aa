"""Each program in docs/examples runs, against a scripted model."""

import pytest

from tests.builders import ROOT, python
from tests.model_server import Chat

TOOL_FILE = """
from crewrt.tools import tool

@tool(description="Take a square root.", param_descriptions={"number": "The number"})
def sqrt_tool(number: float) -> float:
    return number**0.5
"""


def call(tool, /, **arguments):
    return Chat(calls=[(tool, arguments)])


def repeat(body):
    return body["messages"][-1]["content"]


SCRIPTS = {
    "weather_agent": ([call("get_weather", city="Oslo"), repeat], ["Oslo: sunny"]),
    "research_report": (["Notes", '{"topic": "bees", "score": 9}'], ["Writer: final", '{"topic":"bees","score":9}']),
    "specialists": (
        [call("transfer_to_agent", agent_name="Maths"), call("calculate", expression="25*48+100"), repeat, "650"],
        ["[calculate] 1300 (Maths)", "650 (Maths)", "8 messages, 60 tokens"],
    ),
    "careful_assistant": (
        [call("greet"), call("delete_draft", name="old-plan"), "Done"],
        ["Hello, Ann! Your theme is dark.", "Really delete it?", "Deleted old-plan", "'greeted': True"],
    ),
    "from_files": ([call("sqrt_tool", number=25), "Five"], ["tool_use {'number': 25}", "tool_result 5.0", "Five"]),
}


# tests/server/test_streams.py serves these on real sockets.
WEB_APPS = ("aiohttp_sse", "fastapi_sse", "fastapi_websocket")
PROGRAMS = [path for path in sorted((ROOT / "docs" / "examples").glob("*.py")) if path.stem not in WEB_APPS]


@pytest.mark.parametrize("example", PROGRAMS, ids=lambda path: path.stem)
async def test_an_example_runs(example, server, tmp_path):
    replies, printed = SCRIPTS[example.stem]
    server.script(*replies)
    (tmp_path / "my_tools").mkdir()
    settings = f"OPENAI_BASE_URL={server.url}\nOPENAI_API_KEY=test\nMODEL=m\n"
    for name, text in {
        ".env": settings,
        "system.md": "Solve.",
        "rules.txt": "Use tools.",
        "my_tools/a.py": TOOL_FILE,
    }.items():
        (tmp_path / name).write_text(text, "utf-8")

    code, out, err = await python(example, OPENAI_BASE_URL=server.url, OPENAI_API_KEY="test", PYTHONUTF8="1")

    assert (code, err) == (0, "")
    assert [part for part in printed if part not in out] == []
