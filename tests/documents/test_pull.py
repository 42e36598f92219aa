import asyncio
import re

import pytest

from crewrt.documents import TEMPLATES, DocumentError, FileLoader, StringLoader, pull_tool
from crewrt.errors import LLMError
from tests.builders import agent, tool_results
from tests.model_server import Chat, failure


def reader(body):
    """Follows the cursor to the end, then repeats all that it was shown."""
    results = tool_results(body["messages"])
    if results and "EOF" in results[-1]:
        return " ".join(re.findall(r"\bw\d+", " ".join(results)))
    cursor = {"cursor": re.search(r'cursor="(.*)"', results[-1])[1]} if results else {}
    return Chat(calls=[("read_document", cursor)])


def words(count):
    return [f"w{n}" for n in range(count)]


async def test_concurrent_runs_of_one_agent_each_read_to_the_end(server):
    read = pull_tool(StringLoader("\n".join(words(40)), "lines", 1), template="minutes")
    shared = agent(server.script(reader).llm(), read, max_iter=50)

    outputs = await asyncio.gather(*(shared.kickoff("Read it") for _ in range(3)))

    assert [output.raw.split() for output in outputs] == [words(40)] * 3
    assert TEMPLATES["minutes"].digest in outputs[0].tool_results[0].result


async def test_a_chunk_longer_than_a_tool_result_loses_nothing(server):
    read = pull_tool(StringLoader(" ".join(words(12_000)), "lines"))

    output = await agent(server.script(reader).llm(), read).kickoff("Read it")

    assert output.raw.split() == words(12_000)


async def test_a_new_tool_goes_on_from_the_same_place_after_a_resume(server, checkpoint):
    def fresh():
        return agent(server.llm(), pull_tool(StringLoader("\n".join(words(4)), "lines", 1)), checkpoint=checkpoint)

    server.script(reader, reader, failure(400), reader)
    with pytest.raises(LLMError):
        await fresh().kickoff("Read it", run_id="r")

    assert (await fresh().resume("r")).raw.split() == words(4)


async def test_a_cursor_is_refused_once_the_file_has_changed(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n", "utf-8")
    read = pull_tool(FileLoader("a.txt", "lines", 1))
    cursor = re.search(r'cursor="(.*)"', await read.arun())[1]
    (tmp_path / "a.txt").write_text("new\na\nb\n", "utf-8")

    with pytest.raises(DocumentError, match="has changed"):
        await read.arun(cursor=cursor)
    with pytest.raises(ValueError, match="Pass the cursor"):
        await read.arun(cursor="next")
