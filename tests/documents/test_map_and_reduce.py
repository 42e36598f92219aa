import asyncio
import re
import signal
from collections import deque
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from crewrt.documents import TEMPLATES, DocumentError, FileLoader, MapLLM, StringLoader, Template
from crewrt.errors import (
    ConfigurationError,
    ContextWindowError,
    LLMError,
    LLMRefusalError,
    OutputValidationError,
    ResumeMismatchError,
)
from crewrt.flow import Flow, start
from crewrt.testing import ScriptedLLM
from tests.builders import agent, chunks_of, spawn, until
from tests.model_server import HANG, Chat, Raw, failure

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1}}, "required": ["n"]}


class Count(BaseModel):
    n: int


def text(count):
    return "".join(f"w{n}\n" for n in range(count))


def lines(count):
    return StringLoader(text(count), by="lines", size=1)


def echo(body):
    return " ".join(re.findall(r"\bw\d+", body["messages"][-1]["content"]))


async def test_map_keeps_the_order_and_bounds_the_calls_in_flight():
    waiting, most = [], 0

    async def model(messages):
        nonlocal most
        waiting.append(turn := asyncio.Event())
        most = max(most, len(waiting))
        if len(waiting) == 3:
            for each in reversed(waiting):
                asyncio.get_running_loop().call_soon(each.set)
        await turn.wait()
        waiting.remove(turn)
        return echo({"messages": messages})

    digests = await MapLLM(lines(9), llm=model, max_concurrency=3).map("Repeat.")

    assert digests == text(9).split()
    assert (most, digests.locations[-1], digests.token_usage.successful_requests) == (3, "line 9", 9)


@pytest.mark.parametrize("count", [1, 2, 7, 20])
async def test_a_tree_merges_every_digest_in_order_and_streams_only_the_last(server, count):
    mapper = MapLLM(lines(count), llm=server.script(echo).llm(), merge_characters=1)

    chunks, output = await chunks_of(mapper.reducing(template="facts").stream())

    assert output.raw.split() == text(count).split()
    assert "".join(chunk.content for chunk in chunks) == output.raw
    assert (output.iterations, output.stop_reason, len(server.requests)) == (count, "end", 2 * count - 1)
    assert (TEMPLATES["facts"].reduce in server.requests[-1]["messages"][-1]["content"]) == (count > 1)


async def test_a_callback_accumulates_and_stops_early(server):
    def collect(state, digest):
        state.acc.append((state.location, digest))
        if state.iterations == 2:
            state.stop()

    initial = []
    output = await MapLLM(lines(9), llm=server.script(echo).llm()).reduce("Repeat.", callback=collect, initial=initial)

    assert output.acc == [("line 1", "w0"), ("line 2", "w1")]
    assert (output.stop_reason, len(server.requests), initial) == ("callback", 2, [])


@pytest.mark.parametrize(("cap", "reason"), [(2, "max_iterations"), (3, "end")])
async def test_a_reduce_prompt_shows_the_result_so_far_up_to_the_cap(server, cap, reason):
    async def replace(state, digest):
        return digest

    mapper = MapLLM(lines(3), llm=server.script(echo).llm())

    output = await mapper.reduce("Repeat.", "Merge.", callback=replace, max_iterations=cap)

    assert (output.raw.split(), output.stop_reason) == (text(cap).split()[::-1], reason)


async def test_a_json_schema_is_sent_checked_and_asked_for_again():
    llm = ScriptedLLM(['{"n": 0}', 'Sorry: {"n": 2}'])

    chunks, digests = await chunks_of(MapLLM(lines(1), llm=llm).mapping("Count.", response_format=SCHEMA).stream())

    assert digests == [{"n": 2}]
    assert llm.requests[0].output.parameters == SCHEMA
    assert "$.n: 0 is less than the minimum" in llm.requests[1].messages[-1]["content"]
    assert [chunk.type for chunk in chunks].count("reset") == 1


async def test_asking_again_is_bounded():
    llm = ScriptedLLM(["no", "{}", "unused"])

    with pytest.raises(OutputValidationError, match="line 1 in 2 tries"):
        await MapLLM(lines(1), llm=llm, max_output_retries=1).map("Count.", response_format={"schema": SCHEMA})


async def test_only_the_top_of_a_tree_takes_the_structure():
    llm = ScriptedLLM(["one", "one", '{"n": 2}'])

    output = await MapLLM(lines(2), llm=llm).reduce("Count.", response_format=Count)

    assert output.pydantic == Count(n=2)
    assert [request.output is None for request in llm.requests] == [True, True, False]


async def test_text_is_never_dropped_silently(server):
    with pytest.raises(OutputValidationError, match="cut off"):  # what came holds a value that fits
        await MapLLM(lines(1), llm=server.script(Chat('{"n": 1} {"n', finish="length")).llm()).map(
            "Count.", response_format=Count
        )
    with pytest.raises(ContextWindowError, match=r"line 1 is too long.*loader's size"):
        await MapLLM(lines(1), llm=ScriptedLLM([ContextWindowError("full")])).map("Repeat.")
    with pytest.raises(DocumentError, match="no text"):
        await MapLLM(StringLoader(" \n"), llm=server.llm()).map("Repeat.")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give a prompt"),
        ({"template": "fact"}, "'facts'"),
        ({"prompt": "x", "response_format": {"type": 3}}, "Schema"),
    ],
)
async def test_a_request_that_can_not_work_is_refused(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        await MapLLM(lines(1)).map(**options)


async def test_cancelling_aborts_the_calls_and_starts_no_more(server, no_tasks_left):
    mapper = MapLLM(lines(50), llm=server.script(Raw([HANG])).llm(), max_concurrency=2)

    async with mapper.mapping("Repeat.").stream() as run:
        await until(lambda: len(server.requests) == 2)

    await server.left.wait()
    assert (run.interrupted, len(server.requests)) == (True, 2)
    no_tasks_left()


async def test_it_joins_the_run_of_the_agent_whose_tool_calls_it(server, heard, checkpoint):
    async def skim():
        return str(await MapLLM(lines(2), llm=server.llm()).map("Repeat."))

    server.script(Chat(calls=[("skim", {})]), echo, echo, "done")

    output = await agent(server.llm(), skim, checkpoint=checkpoint).kickoff("Go")

    assert output.token_usage.successful_requests == 4
    done = {(event.run_id, event.index, event.output) for event in heard if event.type == "chunk_completed"}
    assert done == {(output.run_id, 0, "w0"), (output.run_id, 1, "w1")}


async def test_resume_rebuilds_the_accumulator_and_notices_a_changed_document(server, checkpoint, tmp_path):
    (path := tmp_path / "a.txt").write_text(text(3), "utf-8")
    server.script(echo, echo, failure(400), echo)
    mapper = MapLLM(FileLoader(path, "lines", 1), llm=server.llm(), checkpoint=checkpoint)
    job = mapper.reducing("Repeat.", callback=lambda state, digest: state.acc + digest)
    with pytest.raises(LLMError):
        await job.kickoff(run_id="r")

    path.write_text(text(4), "utf-8")
    with pytest.raises(ResumeMismatchError, match=r"a\.txt.*has changed"):
        await job.resume("r")
    path.write_text(text(3), "utf-8")
    output = await job.resume("r")

    assert (output.raw, len(server.requests)) == ("w0w1w2", 4)


async def test_a_file_that_changes_under_a_run_is_noticed(tmp_path):
    (path := tmp_path / "a.txt").write_text(text(5), "utf-8")

    def model(messages):
        path.write_text("other", "utf-8")
        return "ok"

    with pytest.raises(DocumentError, match="changed while"):
        await MapLLM(FileLoader(path, "lines", 1), llm=model, max_concurrency=1).map("Repeat.")


PROGRAM = """
import asyncio, sys
from crewrt import LLM, CheckpointConfig
from crewrt.documents import FileLoader, MapLLM

llm = LLM("openai/test", base_url=sys.argv[1], api_key="test")
mapper = MapLLM(FileLoader("a.txt", "lines", 1), llm=llm, checkpoint=CheckpointConfig("runs.db"), max_concurrency=4)
print(*asyncio.run(mapper.map("Repeat.", **{sys.argv[2]: "r"})))
"""


async def test_a_process_killed_at_chunk_60_of_100_repeats_no_finished_chunk(server, tmp_path):
    (tmp_path / "a.txt").write_text(text(100), "utf-8")
    server.script(lambda body: echo(body) if int(echo(body)[1:]) < 60 else Raw([HANG]))
    first = await spawn("-c", PROGRAM, server.url, "run_id")
    try:
        await until(lambda: len(server.requests) == 64)  # all four places are taken, so 60 chunks have finished
    finally:
        first.kill()
        await first.communicate()
    server.script(echo).requests.clear()

    second = await spawn("-c", PROGRAM, server.url, "resume")
    out, err = await second.communicate()

    assert (first.returncode, second.returncode, err) == (-signal.SIGKILL, 0, b"")
    assert out.decode().split() == text(100).split()
    assert sorted(map(echo, server.requests)) == text(100).split()[60:]


async def test_a_reduce_prompt_is_followed_for_a_document_of_one_chunk_too():
    llm = ScriptedLLM(["Ann, Bob", '{"n": 2}'])
    job = MapLLM(lines(1), llm=llm).reducing("List the names.", "Count the names.", response_format=Count)

    chunks, output = await chunks_of(job.stream())

    assert llm.requests[-1].messages[-1]["content"].startswith("<part>\nAnn, Bob\n</part>\n\nCount the names.")
    assert (output.pydantic, "".join(chunk.content for chunk in chunks)) == (Count(n=2), '{"n": 2}')


@pytest.mark.parametrize(
    ("finish", "error", "said"),
    [("length", OutputValidationError, "line 2.*max_tokens"), ("content_filter", LLMRefusalError, "line 2.*filter")],
)
async def test_half_a_digest_fails_the_run_and_a_resume_asks_for_it_again(server, checkpoint, finish, error, said):
    server.script(echo, Chat("half", finish=finish), Chat("half", finish=finish), echo)
    mapper = MapLLM(lines(3), llm=server.llm(), checkpoint=checkpoint, max_concurrency=1)
    for how in ("run_id", "resume"):
        with pytest.raises(error, match=said):
            await mapper.map("Repeat.", **{how: "r"})

    assert await mapper.map("Repeat.", resume="r") == await mapper.map("Repeat.", resume="r") == ["w0", "w1", "w2"]
    assert list(map(echo, server.requests)) == ["w0", "w1", "w1", "w1", "w2"]


@pytest.mark.parametrize("second", ["", "NOTHING"])
async def test_a_fold_keeps_what_it_has_when_a_chunk_adds_nothing(second):
    mapper = MapLLM(lines(2), llm=ScriptedLLM(["So far", "", second]))

    assert (await mapper.reduce("Sum up.", "Merge.", callback=lambda state, digest: digest)).acc == "So far"


@pytest.mark.parametrize(("second", "digest"), [("w0", "w0"), ("NOTHING", ""), ("Nothing.\n", ""), ("", "")])
async def test_an_empty_reply_is_asked_about(second, digest):
    llm = ScriptedLLM([" \n", second])

    async with MapLLM(lines(1), llm=llm).mapping("Repeat.").stream() as run:
        assert await run.result() == [digest]

    assert run.get_full_text() == digest
    assert ["NOTHING" in request.messages[-1]["content"] for request in llm.requests] == [False, True]


async def test_a_merge_that_stays_empty_fails_the_run_and_a_resume_asks_again(checkpoint):
    script = ["a", "b", "", "", "", "ab"]
    llm = ScriptedLLM(script)
    mapper = MapLLM(lines(2), llm=llm, checkpoint=checkpoint, max_concurrency=1)
    for how in ("run_id", "resume"):
        with pytest.raises(OutputValidationError, match="empty answer for text, merge 1"):
            await mapper.reduce("Repeat.", **{how: "r"})

    assert [(await mapper.reduce("Repeat.", resume="r")).raw for _ in range(2)] == ["ab", "ab"]
    assert len(llm.requests) == len(script)


class Seen(BaseModel):
    names: set[str]


@dataclass(frozen=True)
class Held:
    value: object


@pytest.mark.parametrize(
    "holding",
    [
        lambda names: Seen(names=names),
        lambda names: Held(set(names)),
        lambda names: {"a": deque([Held(Seen(names=names))])},
        lambda names: {Held(frozenset(names[:10])), Held(frozenset(names[10:]))},
    ],
    ids=["model", "dataclass", "nested", "sets in a set"],
)
async def test_an_accumulated_set_is_shown_in_an_order_that_any_process_repeats(holding):
    llm = ScriptedLLM(["ok"])
    names = [f"n{number:02}" for number in range(20)]

    await MapLLM(lines(1), llm=llm).reduce("List.", "Add.", callback=lambda *_: None, initial=holding(names))

    assert re.findall(r"n\d\d", llm.requests[0].messages[-1]["content"]) == names


@pytest.mark.parametrize(("first", "other"), [("map", "reduce"), ("reduce", "map")])
async def test_a_resume_as_the_other_kind_of_work_is_refused_and_sends_nothing(server, checkpoint, first, other):
    server.script(echo, failure(400), echo)
    mapper = MapLLM(StringLoader(text(2), "lines", 1), llm=server.llm(), checkpoint=checkpoint, max_concurrency=1)
    with pytest.raises(LLMError):
        await getattr(mapper, first)("Repeat.", run_id="r")

    with pytest.raises(ResumeMismatchError, match=f"began as a {first}"):
        await getattr(mapper, other)("Repeat.", resume="r")

    assert len(server.requests) == 2
    assert (await getattr(mapper, first)("Repeat.", resume="r")).run_id == "r"


async def test_verbose_prints_each_digest_and_merge(capsys):
    await MapLLM(lines(2), llm=lambda messages: "Quiet").reduce("List")
    assert capsys.readouterr().out == ""

    await MapLLM(lines(2), llm=lambda messages: "Noted", verbose=True).reduce("List")
    assert sorted(re.findall(r", (.*)\] Noted", capsys.readouterr().out)) == [
        "line 1",
        "line 2",
        "merge 1 of 1 in round 1",
    ]


async def test_a_wrong_option_is_blamed_on_the_public_class():
    with pytest.raises(TypeError, match=r"^MapLLM takes no option 'verbose' here.*MapLLM\(\.\.\., verbose="):
        await MapLLM(lines(1)).reduce("List", verbose=True)


async def test_an_own_template_reduces_a_document_of_one_chunk():
    llm = ScriptedLLM(["notes", "table"])

    output = await MapLLM(lines(1), llm=llm).reduce(template=Template("Take notes.", "Make a table."))

    assert (output.raw, llm.requests[1].messages[-1]["content"]) == ("table", "<part>\nnotes\n</part>\n\nMake a table.")


async def test_a_resume_asks_again_for_a_structure_that_failed(checkpoint):
    llm = ScriptedLLM(["no"] * 4 + ['{"n": 1}'])

    def count(retries, **how):
        mapper = MapLLM(lines(1), llm=llm, checkpoint=checkpoint, max_output_retries=retries)
        return mapper.map("Count.", response_format=Count, **how)

    for how in ("run_id", "resume"):
        with pytest.raises(OutputValidationError, match="in 2 tries"):
            await count(1, **{how: "r"})

    assert await count(0, resume="r") == await count(5, resume="r") == [Count(n=1)]
    assert len(llm.requests) == 5


def write_namesakes(folder):
    for word in ("w1", "w2"):
        (folder / word).mkdir(parents=True)
        (folder / word / "cv.txt").write_text(word, "utf-8")


@pytest.mark.parametrize("begun", [["w1", "w2"], ["w1"]])
@pytest.mark.parametrize("from_files", [False, True])
async def test_documents_of_one_name_resume_in_another_order_and_folder(checkpoint, tmp_path, from_files, begun):
    write_namesakes(folder := tmp_path / "old")
    llm, order = ScriptedLLM([lambda request: echo({"messages": request.messages})] * 2), begun

    async def digest(word):
        loader = FileLoader(folder / word / "cv.txt") if from_files else StringLoader(word)
        return (await MapLLM(loader, llm=llm).reduce("Repeat.")).raw

    class Hiring(Flow):
        @start()
        async def read(self):
            digests = await asyncio.gather(*map(digest, order))
            if order is begun:
                raise RuntimeError("down")
            return digests

    with pytest.raises(RuntimeError, match="down"):
        await Hiring(checkpoint=checkpoint).kickoff(run_id="r")
    folder, order = folder.rename(tmp_path / "new"), ["w2", "w1"]

    assert await Hiring(checkpoint=checkpoint).resume("r") == ["w2", "w1"]
    assert len(llm.requests) == 2


async def test_a_changed_document_is_refused_inside_a_flow(checkpoint, tmp_path):
    (path := tmp_path / "cv.txt").write_text("w1", "utf-8")
    llm = ScriptedLLM(["ok"])

    class Hiring(Flow):
        @start()
        async def read(self):
            await MapLLM(FileLoader(path), llm=llm).map("Repeat.")
            raise RuntimeError("down")

    with pytest.raises(RuntimeError, match="down"):
        await Hiring(checkpoint=checkpoint).kickoff(run_id="r")
    path.write_text("w2", "utf-8")

    with pytest.raises(ResumeMismatchError, match=r"cv\.txt"):
        await Hiring(checkpoint=checkpoint).resume("r")
    assert len(llm.requests) == 1


async def test_jobs_on_one_document_that_differ_only_in_their_model_keep_their_results(checkpoint):
    from crewrt.flow import Flow, start

    class Compare(Flow):
        @start()
        async def go(self):
            jobs = (MapLLM(lines(1), llm=ScriptedLLM([name])).map("Repeat.") for name in "abcdef")
            return await asyncio.gather(*jobs), await self.ask("Go on?")

    flow = Compare(checkpoint=checkpoint)
    await flow.kickoff()
    assert await flow.resume("Yes") == ([[name] for name in "abcdef"], "Yes")
