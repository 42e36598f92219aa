import json
from contextlib import suppress

from hypothesis import strategies as st

from crewrt.errors import LLMConnectionError
from crewrt.providers.sse import EventReader
from tests.properties.examples import cut, cuts, holds_for, json_objects

PREAMBLES = ["", ": ping\n", ": ping\n\n", "event: message\n", "id: 7\nretry: 10\n", "data:\n\n"]
FRAGMENTS = [b"data:", b"data: {}", b"event: error", b"event: x", b"\n", b"\n\n", b"\r", b"[DONE]", b"[", b"]", b"1"]
noise = st.lists(st.sampled_from([*FRAGMENTS, b",", b'"', b"\\ud83d", b"\xff", b"\xef\xbb\xbf"])).map(b"".join)


def read(pieces):
    reader = EventReader()
    return [event for piece in pieces for event in reader.feed(piece)] + reader.close(), reader.done


@holds_for(
    st.lists(st.tuples(st.sampled_from(PREAMBLES), json_objects, st.sampled_from([None, 1])), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["", "data: [DONE]", "data:[DONE]\n\n"]),
    cuts,
)
def test_any_split_of_the_bytes_gives_the_events_that_were_sent(events, newline, bom, end, places):
    text = bom
    for preamble, event, indent in events:
        lines = json.dumps(event, indent=indent, ensure_ascii=False).split("\n")
        text += preamble + "".join(f"data: {line}\n" for line in lines) + "\n"
    data = (text + end).replace("\n", newline).encode()

    for pieces in ([data], cut(data, places), cut(data, range(len(data)))):
        assert read(pieces) == ([event for _, event, _ in events], bool(end))


@holds_for(noise | st.binary(), cuts)
def test_noise_gives_events_or_a_typed_error(data, places):
    with suppress(LLMConnectionError):
        read(cut(data, places))


@holds_for(st.lists(st.tuples(json_objects, st.sampled_from(["\n", "\n\n", "\n\ndata:\n\n"])), max_size=4), cuts)
def test_a_missing_blank_line_is_forgiven_in_any_split(events, places):
    data = "".join(f"data: {json.dumps(event)}{end}" for event, end in events).encode()

    assert read([data]) == read(cut(data, places)) == ([event for event, _ in events], False)
