import asyncio
import re
from itertools import chain, zip_longest
from pathlib import Path

import pytest

from crewrt.documents import TEMPLATES, DocumentError, FileLoader, StringLoader, pull_tool
from crewrt.errors import LLMError
from tests.builders import agent, tool_results
from tests.capping import ON_LINUX
from tests.documents.pdfs import write_pdf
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


def parts(read):
    """The words of each part, read only when they are asked for."""
    cursor = ""
    while cursor is not None:
        result = read(cursor=cursor)
        yield re.findall(r"\bw\d+", result)
        cursor = (found := re.search(r'cursor="(.*)"', result)) and found[1]


@pytest.mark.parametrize(("gap", "passes"), [(0, 1), (5, 1), (100, 3)])
def test_readers_in_order_cut_the_document_at_most_once_each(gap, passes):
    cut = []

    class Counting(StringLoader):
        def chunks(self):
            for chunk in super().chunks():
                cut.append(chunk)
                yield chunk

    read = pull_tool(Counting("\n".join(words(500)), "lines", 1))
    readers = [chain([[]] * gap * n, parts(read)) for n in range(3)]

    seen = zip(*zip_longest(*readers, fillvalue=[]), strict=True)

    assert [list(chain(*each)) for each in seen] == [words(500)] * 3
    assert len(cut) <= 500 * passes


@ON_LINUX
@pytest.mark.parametrize("name", ["a.txt", "a.pdf"])
def test_no_file_is_open_between_calls(tmp_path, name):
    (tmp_path / "a.txt").write_text("\f".join(f"{word} {'é' * 999}\r\n" for word in words(60)), "utf-8-sig")
    write_pdf("a.pdf", *words(60))
    seen = []

    for part in parts(pull_tool(FileLoader(name, "pages"))):
        seen += part
        assert (tmp_path / name).resolve() not in [each.resolve() for each in Path("/proc/self/fd").iterdir()]

    assert seen == words(60)


def test_a_fault_in_the_file_is_never_taken_for_its_end(tmp_path):
    (tmp_path / "a.txt").write_bytes((b"w" * 999 + b"\n") * 100 + b"\xff")
    read = pull_tool(FileLoader("a.txt", "lines", 1))
    cursor = "100-" + re.search(r'cursor="2-(.*)"', read())[1]

    for _ in range(2):
        with pytest.raises(DocumentError, match="not UTF-8"):
            read(cursor=cursor)
