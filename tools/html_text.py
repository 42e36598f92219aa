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
        self._unseen: list[str] = []
        self._keeps_spaces = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag in _UNSEEN:
            self._unseen.append(tag)
        elif self._unseen:
            return
        elif tag in ("td", "th") and "".join(self._pieces[-2:]).strip():
            self._pieces.append(" | ")
        elif _BLOCKS.fullmatch(tag):
            self.end_line()
            self._keeps_spaces |= tag == "pre"
            if tag == "li" or tag[1:].isdigit():
                self._marker = "- " if tag == "li" else "#" * int(tag[1]) + " "

    def handle_endtag(self, tag: str) -> None:
        if self._unseen:
            if tag == self._unseen[-1]:
                self._unseen.pop()
        elif _BLOCKS.fullmatch(tag):
            self.end_line()
            self._marker = ""
            self._keeps_spaces &= tag != "pre"

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._pieces.append(data)

    def end_line(self) -> None:
        text, self._pieces = "".join(self._pieces), []
        if text.strip():
            self.lines.append(self._marker + (text.strip("\r\n") if self._keeps_spaces else " ".join(text.split())))
            self._marker = ""
