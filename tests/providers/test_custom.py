import pytest

from tests.builders import agent

PIECES = [None, "One ", None, "", "two"]


def generator(messages):
    yield from PIECES


async def async_generator(messages):
    for piece in PIECES:
        yield piece


@pytest.mark.parametrize("model", [generator, async_generator])
async def test_a_piece_with_no_text_does_not_end_the_reply(model):
    assert (await agent(model).kickoff("Count")).raw == "One two"
