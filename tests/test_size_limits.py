"""Huge and deep input, in a process whose memory and CPU time are capped: a blow-up or a hang kills it."""

import sys
from pathlib import Path
from textwrap import dedent, indent

import pytest
from pypdf import PdfWriter

from tests.builders import python
from tests.documents.pdfs import write_pdf
from tests.model_server import Raw, delta, sse

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces a cap on address space")

PROGRAM = """
import asyncio, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (15, 15))
from crewrt import *
from crewrt.errors import CrewrtError
from crewrt.llm.messages import ToolCall
from tests.builders import agent, crew

def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value

def model(name="openai/test", **settings):
    return LLM(name, base_url=sys.argv[1], api_key="test", max_retries=0, **settings)

async def main():
{}

try:
    asyncio.run(main())
except CrewrtError as error:
    print(type(error).__name__, str(error)[:3000])
"""
ONE_THREAD = {"MALLOC_ARENA_MAX": "1", "OPENBLAS_NUM_THREADS": "1"}  # each core would reserve address space
MEGABYTE = "x" * 2**20


async def capped(code, server=None):
    """What the code prints, or the crewrt error that it raises. Any other ending fails the test."""
    program = PROGRAM.format(indent(dedent(code), "    "))
    status, out, err = await python("-c", program, server.url if server else "", **ONE_THREAD)
    assert status == 0, err[-2000:]
    return out


def endless(piece, start="", status=200):
    """Far more than the process has room for."""
    return Raw([start or " ", *[piece.encode()] * (2**32 // len(piece))], status)


async def test_an_event_without_end(server):
    server.script(endless(MEGABYTE, "data: "))

    assert "over 64 MB" in await capped("await model().complete('Hi', stream=True)", server)


@pytest.mark.parametrize(("status", "said"), [(200, "limit of 64 MB"), (400, "HTTP 400")])
async def test_an_embedders_reply_without_end(server, status, said):
    server.script(endless(MEGABYTE, status=status))
    code = """
        from crewrt.knowledge.embedders import as_embedder
        await as_embedder({"provider": "openai", "config": {"base_url": sys.argv[1], "api_key": "test"}}).embed(["Hi"])
    """

    assert said in await capped(code, server)


async def test_many_items_of_a_response_take_linear_time(server):
    items = ({"type": "reasoning", "id": str(n), "summary": [{"text": "x" * 100}]} for n in range(60_000))
    events = [{"type": "response.output_item.done", "item": item} for item in items]
    server.script(Raw([sse(*events, {"type": "response.completed", "response": {}})]))
    code = "print(len((await model(api='responses').complete('Hi', stream=True)).reasoning))"

    assert await capped(code, server) == "6000000\n"


async def test_deep_arguments_go_back_to_the_model():
    assert "recursion limit" in await capped("print(ToolCall.parse('f', '{\"a\":' * 10**6, None).problem)")


async def test_a_deep_schema(server):
    code = """
        schema = {"type": "object", "properties": {"a": {"examples": nested(100_000)}}}
        await model(response_format={"type": "json_schema", "json_schema": {"schema": schema}}).complete("Hi")
    """

    assert "can't be written as JSON" in await capped(code, server)


async def test_answers_and_templates_made_to_be_slow():
    code = """
        from pydantic import create_model
        from crewrt.agents.placeholders import fill
        from crewrt.agents.structured import parse_answer
        from crewrt.errors import OutputValidationError
        for unit in ["[", "{", '{"a":', '{"', "[1] ", "{ ", "{a", "a", " ", "9", "<think>", "[1,"]:
            text = "{" + unit * (10**6 // len(unit))
            assert fill(text, {"a": 1}) == text
            try:
                print(parse_answer(text, create_model("Answer", b=(int, ...))))
            except OutputValidationError:
                pass
    """

    assert await capped(code) == ""


async def test_a_deep_input():
    said = await capped("await crew(agent(lambda messages: 'ok'), 'Use {a}').kickoff({'a': nested(100_000)})")

    assert "nested too deeply" in said


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("pack(nested(100_000), 'state')", "nested too deeply"),
        ("unpack(nested(100_000))", "is damaged"),
        ("unpack({'$': 'fraction', 'value': '1e999999999'})", "is damaged"),
    ],
)
async def test_a_stored_value_that_is_deep_or_would_blow_up(code, said):
    assert said in await capped(f"from crewrt.state.codec import pack, unpack\n{code}")


def aliases(shape):
    levels = (f"a{n + 1}: &a{n + 1} " + shape.format(", ".join([f"*a{n}"] * 9)) for n in range(30))
    return "\n".join(["a0: &a0 {x: 1}", *levels])


YAML = {
    "aliases": (lambda: aliases("[{}]"), "limit of 500,000 values"),
    "merges": (lambda: aliases("{{<<: [{}]}}"), "limit of 500,000 values"),
    "brackets": (lambda: "a: " + "[" * 10**6, "limit of 100 levels"),
    "dashes": (lambda: "- " * 10**6, "limit of 100 levels"),
    "chain": (lambda: "a0: &a0 []\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(900)), "100 levels"),
    "circle": (lambda: "a: &a {b: *a}", "holds itself"),
    "number": (lambda: "a: {b: 1" + ":1" * 10**6 + "}", "thousands of digits"),
    "size": (lambda: "a: " + MEGABYTE * 5, "limit of 5,000,000 characters"),
}


@pytest.mark.parametrize("kind", YAML)
async def test_yaml_that_would_blow_up(kind):
    text, said = YAML[kind]
    Path("agents.yaml").write_text(text(), "utf-8")
    Path("tasks.yaml").write_text("work: {description: Work}", "utf-8")

    assert said in await capped("from crewrt.project import project_from_yaml\nproject_from_yaml('.')")


def huge_file(name):
    """It takes no room on disk."""
    with open(name, "wb") as file:
        file.truncate(2**32)


async def test_a_huge_input_file():
    huge_file("notes.txt")
    code = "await agent(lambda messages: 'ok').kickoff('Go', input_files={'notes': 'notes.txt'})"

    assert "limit of 20 MB" in await capped(code)


def records_of(name):
    read = f"{name.partition('.')[2]}_records"
    return f"""
        import pathlib
        from crewrt.knowledge.{read} import {read}
        list({read}(pathlib.Path({name!r})))
    """


async def test_a_deep_json_document():
    Path("deep.json").write_text("[" * 10**6, "utf-8")

    assert "nested too deeply" in await capped(records_of("deep.json"))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_deep_reply(server, stream):
    server.script(Raw(["data: " * stream + "[" * 10**6 + "\n\n"]))

    assert (await capped(f"await model().complete('Hi', stream={stream})", server)).startswith("LLM")


async def test_comments_before_the_first_event_take_linear_time():
    code = """
        from crewrt.providers.sse import EventReader
        reader = EventReader()
        for _ in range(300_000):
            reader.feed(b":" * 100 + b"\\n\\n")
    """

    assert await capped(code) == ""


@pytest.mark.parametrize(("status", "said"), [(200, "limit of 64 MB"), (500, "HTTP 500: xxx")])
async def test_a_body_without_end(server, status, said):
    server.script(endless(MEGABYTE, status=status))

    assert said in await capped("await model().complete('Hi')", server)


@pytest.mark.parametrize("piece", [delta(content=MEGABYTE), f": {MEGABYTE}\n\n"], ids=["text", "comments"])
async def test_a_stream_without_end(server, piece):
    server.script(endless(piece, "\n"))

    assert "limit of 256 MB" in await capped("await model().complete('Hi', stream=True)", server)


@pytest.mark.parametrize(
    "each",
    [
        "{'content': ' ' * 50}",
        "{'refusal': 'x' * 100}",
        "{'reasoning_details': [{'text': 'x' * 100}]}",
        "{'tool_calls': [{'index': 0, 'id': str(n), 'function': {'name': 'f'}}]}",
        "{'tool_calls': [{'index': 0, 'function': {'name': 'f', 'arguments': 'x'}}]}",
    ],
)
async def test_many_chat_deltas_take_linear_time(each):
    code = f"""
        from crewrt.providers.openai_chat import ChatAssembler
        assembler = ChatAssembler("")
        for n in range(150_000):
            assembler.read_events([dict(choices=[dict(delta={each})])])
        assembler.reply()
    """

    assert await capped(code) == ""


@pytest.mark.parametrize(("count", "said"), [(1000, "1000\n"), (100_000, "over the limit of 1,000")])
async def test_many_tool_calls_in_one_reply(count, said):
    code = f"""
        async def ping():
            return "pong"
        helper = agent(lambda messages: "ok" if messages[2:] else [ToolCall("ping") for _ in range({count})], ping)
        print(len((await helper.kickoff("Go")).tool_results))
    """

    assert said in await capped(code)


@pytest.mark.parametrize(
    "again",
    [
        "async def again(): return await helper.kickoff('Go')",
        "async def again(): return await helper.kickoff('Go', run_id=uuid.uuid4().hex)",
        "def again(): return helper.kickoff_sync('Go')",
    ],
    ids=["inside", "apart", "sync"],
)
async def test_a_tool_that_starts_its_own_agent(again):
    code = f"""
        import uuid
        {again}
        helper = agent(lambda messages: ToolCall("again"), again)
        await helper.kickoff("Go")
    """

    assert "limit of 50 levels" in await capped(code)


async def test_a_flow_that_starts_itself():
    code = """
        from crewrt.flow import Flow, start
        class Again(Flow):
            @start()
            async def again(self):
                await Again().kickoff()
        await Again().kickoff()
    """

    assert "limit of 50 levels" in await capped(code)


@pytest.mark.parametrize(("depth", "said"), [(150, "ok"), (197, "within 190 levels"), (100_000, "can't be saved")])
async def test_what_is_saved_can_be_read_back(depth, said):
    code = f"""
        team = crew(agent(lambda messages: "ok"), checkpoint=True)
        await team.kickoff(dict(a=nested({depth})), run_id="r")
        print((await team.resume("r")).raw)
    """

    assert said in await capped(code)


@pytest.mark.parametrize(
    ("given", "written"), [("nested(100_000)", "1"), ("1", "nested(100_000)"), ("1", "self.state")]
)
async def test_a_deep_flow_state(given, written):
    code = f"""
        from crewrt.flow import Flow, start
        class Deep(Flow):
            @start()
            async def write(self):
                self.state["b"] = {written}
        await Deep().kickoff(dict(a={given}))
    """

    assert "nested too deeply" in await capped(code)


@pytest.mark.parametrize(("name", "said"), [("a.csv", "limit of 2,000,000"), ("a.json", "limit of 100,000,000")])
async def test_a_huge_table(name, said):
    huge_file(name)

    assert said in await capped(records_of(name))


async def test_a_small_pdf_that_unpacks_to_a_huge_page():
    writer = PdfWriter(clone_from=write_pdf("a.pdf", "a) Tj (" * 5_000_000))
    writer.pages[0].compress_content_streams()
    writer.write("a.pdf")
    code = "from crewrt.knowledge.loaders import FileLoader\nlist(FileLoader('a.pdf', 'pages').chunks())"

    assert "limit of 20 MB" in await capped(code)
