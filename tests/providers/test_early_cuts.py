"""Replies that end before their first event."""

import pytest

from tests.model_server import Raw


@pytest.mark.parametrize("start", ["d", "data", "even", "event: message_start\n", ": waiting\n\n"])
async def test_a_stream_that_ends_before_its_first_data_is_tried_again(server, start):
    llm = server.script(Raw([start]), "Hello").llm()

    assert (await llm.complete("Hi", stream=True)).text == "Hello"
