"""A structure that was asked for reaches the model, even where the protocol has no field for it."""

import json

import pytest
from pydantic import BaseModel

from tests.model_server import claude

SCHEMA = {"type": "object", "properties": {"score": {"type": "integer"}}, "required": ["score"]}


class Open(BaseModel):
    score: dict[str, int]


@pytest.mark.parametrize(
    ("model", "given", "said"),
    [
        ("anthropic/test", {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}, "score"),
        ("anthropic/test", {"type": "json_object"}, "only with JSON"),
        ("anthropic/test", Open, "score"),
        ("deepseek/test", Open, "score"),
    ],
)
async def test_a_format_is_never_dropped(server, model, given, said):
    server.script(claude({"type": "text", "text": "{}"}) if "anthropic" in model else "{}")

    await server.llm(model, response_format=given).complete("Rate it")

    assert said in json.dumps(server.requests)
