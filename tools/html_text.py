"""Reduce HTML to the text that a reader would see."""

import re
from html.parser import HTMLParser

_UNSEEN = frozenset({"script", "style", "noscript", "template", "svg", "iframe", "nav"})
_BLOCKS = re.compile(
    "address|article|aside|blockquote|br|caption|d[dlt]|details|div|figcaption|footer|form|h[1-6r]|header|li|main"
    "|[ou]l|option|p|pre|section|summary|table|title|tr"
)


def html_to_text(html: str) -> str:
    reader = _Reader()
    # Not close(), which takes quadratic time on broken markup in some versions of Python. The tag flushes the text.
    reader.feed(f"{html}<br>")
    reader.end_line()
    return "\n".join(reader.lines)


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._pieces: list[str] = []
        self._marker = ""
        self._unseen, self._depth = "", 0
        """The outermost tag that hides its content, and how many of its kind are open."""
        self._keeps_spaces = False
        self._line_has_text = self._line_has_cell = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._unseen:
            self._depth += tag == self._unseen
        elif tag in _UNSEEN:
            self._unseen, self._depth = tag, 1
        elif tag in ("td", "th"):
            if self._line_has_text or self._line_has_cell:  # an empty cell holds its column too
                self._pieces.append(" | ")
            self._line_has_cell = True
        elif _BLOCKS.fullmatch(tag):
            self.end_line()
            self._keeps_spaces |= tag == "pre"
            if tag == "li" or tag[1:].isdigit():
                self._marker = "- " if tag == "li" else "#" * int(tag[1]) + " "

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            if tag == self._unseen:
                self._depth -= 1
                self._unseen = tag if self._depth else ""
        elif _BLOCKS.fullmatch(tag):
            self.end_line()
            self._marker = ""
            self._keeps_spaces &= tag != "pre"

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._pieces.append(data)
            self._line_has_text |= bool(data.strip())

    def end_line(self) -> None:
        text, self._pieces = "".join(self._pieces), []
        if self._line_has_text:
            self.lines.append(self._marker + (text.strip("\r\n") if self._keeps_spaces else " ".join(text.split())))
            self._marker = ""
        self._line_has_text = self._line_has_cell = False
