"""Stored values, and journals that were torn or damaged."""

import asyncio
import json
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from hypothesis import strategies as st
from pydantic_core import from_json, to_json

from crewrt import CheckpointConfig, JsonProvider
from crewrt.errors import CheckpointError
from crewrt.llm.messages import ToolCall
from crewrt.runtime.codec import pack, unpack
from crewrt.testing import ScriptedLLM
from tests.builders import agent, crew
from tests.properties.examples import choices, holds_for, json_values, scalars, texts, with_one_part_replaced


class Colour(Enum):
    RED = "red"


@dataclass
class Box:
    item: Any


keys = st.one_of(
    scalars,
    st.sampled_from(["$", Colour.RED, Path("a/b")]),
    st.datetimes(),
    st.dates(),
    st.times().map(lambda value: value.replace(fold=0)),  # with no date, a fold means nothing
    st.timedeltas(),
    st.uuids(),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.binary(max_size=4),
)
values = st.recursive(
    keys | st.sets(keys, max_size=1) | st.frozensets(keys, max_size=1),
    lambda inner: st.one_of(
        *(st.lists(inner, max_size=3).map(kind) for kind in (list, tuple, deque)),
        st.dictionaries(keys | texts, inner, max_size=3),
        inner.map(Box),
    ),
    max_leaves=6,
)


@holds_for(values)
def test_a_value_comes_back_with_its_types(value):
    assert repr(unpack(from_json(to_json(pack(value, "state"))))) == repr(value)


@holds_for(values, choices, json_values | st.sampled_from(["object", "enum", "datetime", "fraction", "deque"]))
def test_a_damaged_value_is_read_or_refused(value, choice, replacement):
    with suppress(CheckpointError):
        unpack(with_one_part_replaced(pack(value, "state"), choice, replacement))


def in_a_store(work):
    with TemporaryDirectory() as folder, asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        return runner.run(work(CheckpointConfig(location=folder, provider=JsonProvider()), Path(folder)))


@cache
def saved_run():
    async def ping():
        return "pöng\n"

    async def save(checkpoint, folder):
        await crew(agent(ScriptedLLM([ToolCall("ping"), "done"]), ping), checkpoint=checkpoint).kickoff(run_id="r")
        [file] = await asyncio.to_thread(list, folder.glob("*.jsonl"))
        return file.name, await asyncio.to_thread(file.read_bytes)

    return in_a_store(save)


def records_in(data):
    name, _ = saved_run()

    async def read(checkpoint, folder):
        await asyncio.to_thread((folder / name).write_bytes, data)
        await checkpoint.requests("r")
        return (await checkpoint.store.read("r"))[2]

    return in_a_store(read)


@holds_for(choices)
def test_a_torn_journal_gives_exactly_its_whole_records(choice):
    first, rest = saved_run()[1].split(b"\n", 1)
    kept = rest[: choice % (len(rest) + 1)]
    whole = map(json.loads, kept.split(b"\n")[:-1])

    assert records_in(first + b"\n" + kept) == [record for record in whole if record["op"] != "status"]


@holds_for(choices, st.integers(0, 40), st.binary(max_size=3) | st.sampled_from([b"x", b"\n", b"\0" * 40]))
def test_a_journal_with_damaged_bytes_is_read_or_refused(choice, length, replacement):
    data = saved_run()[1]
    place = choice % len(data)

    with suppress(CheckpointError):
        records_in(data[:place] + replacement + data[place + length :])


@holds_for(choices, json_values)
def test_a_journal_with_a_line_of_the_wrong_shape_is_read_or_refused(choice, replacement):
    lines = [json.loads(line) for line in saved_run()[1].splitlines()]
    choice, index = divmod(choice, len(lines))
    lines[index] = with_one_part_replaced(lines[index], choice, replacement)

    with suppress(CheckpointError):
        records_in(b"".join(to_json(line) + b"\n" for line in lines))
