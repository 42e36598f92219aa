"""Read a response's body without letting the server decide how much memory that takes."""

from aiohttp import StreamReader

from crewrt.errors import LLMError

LARGEST_BODY = 64 * 2**20
LARGEST_STREAM = 256 * 2**20
"""A stream wraps each token in some 300 bytes."""
LARGEST_ERROR = 2**20


async def read_body(content: StreamReader, status: int, who: str) -> bytes:
    """The start of an error says enough, so the rest is left unread. A reply must be whole."""
    pieces: list[bytes] = []
    size = 0
    while not content.at_eof():
        pieces.append(piece := await content.readany())
        size += len(piece)
        if size > LARGEST_ERROR and status >= 300:
            break
        if size > LARGEST_BODY:
            raise too_large(who, LARGEST_BODY)
    return b"".join(pieces)


def too_large(who: str, limit: int) -> LLMError:
    return LLMError(f"{who} sent a reply over the limit of {limit >> 20} MB. Ask for less, and check base_url.")
