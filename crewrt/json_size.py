"""Measure JSON before it is parsed, since a value takes up to a hundred times its bytes in memory."""

MOST_VALUES = 2_000_000
_SLICE = 2**20


class JsonSize:
    """Add the text in pieces of any size. Values are counted by the commas and brackets outside of strings."""

    def __init__(self) -> None:
        self.bytes = self.values = 0
        self._quotes, self._escape = 0, b""

    def add(self, data: bytes) -> JsonSize:
        self.bytes += len(data)
        for start in range(0, len(data), _SLICE):
            plain = (self._escape + data[start : start + _SLICE]).replace(b"\\\\", b"").replace(b'\\"', b"")
            parts = plain.split(b'"')
            self.values += sum(map(b"".join(parts[self._quotes % 2 :: 2]).count, b",[{"))
            self._quotes += len(parts) - 1
            self._escape = b"\\" if plain.endswith(b"\\") else b""
        return self


def has_too_many_values(data: bytes) -> bool:
    return len(data) > MOST_VALUES and JsonSize().add(data).values > MOST_VALUES
