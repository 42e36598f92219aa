"""JSON in a model's answer, and placeholders in a prompt."""

import json
from contextlib import suppress
from typing import Any

import pytest
from hypothesis import strategies as st
from pydantic import BaseModel

from crewrt.agents.placeholders import check_inputs, fill
from crewrt.agents.structured import parse_answer
from crewrt.errors import MissingInputError, OutputValidationError
from tests.properties.examples import choices, holds_for, json_values, texts


class Answer(BaseModel):
    value: Any


BEFORE = ["Sure: ", "```json\n", "See [1] and {this}. ", 'Like {"value": "an example"}, so ', "\n", "a } or ] "]
AFTER = ["\n```", " Enjoy!", " [2]", ' {"other": 1}', " {"]
NOISE = ["{", "}", "[", "]", '"', '"value"', ":", ",", "1", "\\", "<think>", "</think>", "\ud83d", "NaN", " "]


def joined(pieces):
    return st.lists(st.sampled_from(pieces)).map("".join)


@holds_for(st.sampled_from(["", '<think>{"value": [</think>']), joined(BEFORE), json_values, joined(AFTER))
def test_the_answer_is_found_in_any_wrapping(thought, before, value, after):
    text = thought + before + json.dumps({"value": value}, ensure_ascii=False) + after

    assert parse_answer(text, Answer).value == value


@holds_for(json_values, choices)
def test_no_part_of_a_cut_off_answer_passes(value, choice):
    text = json.dumps({"value": [{"value": value}, {"value": 1}]})

    with pytest.raises(OutputValidationError):
        parse_answer(text[: choice % len(text)], Answer)


@holds_for(joined(NOISE))
def test_noise_gives_an_answer_or_a_typed_error(text):
    with suppress(OutputValidationError):
        parse_answer(text, Answer)


def test_an_example_does_not_pass_because_the_answer_is_out_of_reach():
    with pytest.raises(OutputValidationError, match="over 200 JSON values"):
        parse_answer('Like {"value": "an example"}' + " [1]" * 200 + '{"value": "the answer"}', Answer)


NAMES = ["a", "b-c", "_d", "é1"]
LITERALS = ["text", " ", '{"a": 1}', "{ a }", "{a.b}", "{0}", "{}", "\\1", "{\n", " }"]
parts = st.lists(st.sampled_from(NAMES + LITERALS))
values = texts | st.sampled_from(["{a}", "{b-c}", "\\g<0>"]) | st.integers()


def template_of(parts):
    return "".join(f"{{{part}}}" if part in NAMES else part for part in parts)


@holds_for(parts, st.fixed_dictionaries(dict.fromkeys(NAMES, values)))
def test_each_placeholder_is_filled_once_and_all_else_stays(parts, inputs):
    assert fill(template_of(parts), inputs) == "".join(str(inputs.get(part, part)) for part in parts)


@holds_for(parts, st.dictionaries(st.sampled_from(NAMES), values))
def test_exactly_the_missing_names_are_listed(parts, inputs):
    listed = []
    try:
        check_inputs([("a task", template_of(parts))], inputs)
    except MissingInputError as error:
        listed = error.names

    assert listed == [part for part in dict.fromkeys(parts) if part in NAMES and part not in inputs]
