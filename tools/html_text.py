"""Reduce HTML to the text that a reader would see."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from html.parser import HTMLParser

from crewrt.tools.html_tables import Cell, Grid

Attributes = dict[str, str | None]

_UNSEEN = ("script", "style", "noscript", "template", "svg", "iframe")
_VOID = re.compile("area|base|br|col|embed|hr|img|input|link|meta|param|source|track|wbr")
_BLOCKS = re.compile(
    "address|article|aside|blockquote|br|caption|d[dlt]|details|div|fieldset|figcaption|figure|footer|form|h[1-6r]"
    "|header|li|main|nav|[ou]l|option|p|pre|section|summary|table|t[dhr]|title"
)
_EMPHASIS = ("b", "strong", "i", "em", "u", "mark", "wbr")
"""Tags that may fall inside a number. Any other keeps digits apart."""
_MARKS = {"sup": "sup", "sub": "sub", "del": "del", "s": "del", "strike": "del"}
"""Tags that stay in the text, since it means something else without them."""
_ROW_GROUPS = ("thead", "tbody", "tfoot")
_ENDS = {
    "li": (("li",), ("ol", "ul", "menu")),
    **dict.fromkeys(("dt", "dd"), (("dt", "dd"), ("dl",))),
    **dict.fromkeys(("td", "th"), (("td", "th", "caption"), ())),
    **dict.fromkeys(_ROW_GROUPS, ((*_ROW_GROUPS, "tr", "caption", "colgroup"), ())),
    "tr": (("tr", "td", "th", "caption", "colgroup"), ()),
    "option": (("option",), ()),
    "optgroup": (("optgroup", "option"), ()),
}
"""End tags may be left out. For a start tag: the elements that it ends, and those that it does not look beyond."""
_NO_DISPLAY = re.compile(r"(?i)(?<![\w-])display\s*:\s*none")


def html_to_text(html: str) -> str:
    grid = Grid(room=len(html) + 100_000)
    reader = _Reader(grid)
    # Not close(), which takes quadratic time on broken markup in some versions of Python. The tag flushes the text.
    reader.feed(f"{html}<br>")
    reader.end_from(1)
    reader.end_line()
    grid.end_row(reader.lines)
    return "\n".join(reader.lines)


@dataclass(slots=True)
class _Element:
    tag: str
    is_hidden: bool = False
    marks: tuple[str, ...] = ()
    first_line: int = 0
    number: int | None = None
    """Of a numbered list's next item."""
    step: int = 1


class _Reader(HTMLParser):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._grid = grid
        self._open = [_Element("")]
        self._depths: defaultdict[str, list[int]] = defaultdict(list)
        """Where each tag is in `_open`, so that no search takes longer in a deep page."""
        self._pieces: list[str] = []
        self._marks: tuple[str, ...] = ()
        self._marker = ""
        self._is_apart = False

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._end_implied(tag)
        parent, attributes = self._open[-1], dict(attrs)
        element = _Element(tag, parent.is_hidden or tag in _UNSEEN, parent.marks)
        self._is_apart |= tag not in _EMPHASIS
        if not element.is_hidden:
            self._start(element, attributes)
        if not _VOID.fullmatch(tag):
            self._depths[tag].append(len(self._open))
            self._open.append(element)

    def handle_endtag(self, tag: str) -> None:
        self._is_apart |= tag not in _EMPHASIS
        if depth := self._find(tag, () if tag == "template" else ("table", "template")):
            element = self._open[depth]
            self.end_from(depth)
            if tag == "nav" and not element.is_hidden:  # only now: one that is never closed may hold the whole article
                del self.lines[element.first_line :]
        elif _BLOCKS.fullmatch(tag) and not self._open[-1].is_hidden:
            self.end_line()

    def handle_data(self, data: str) -> None:
        if not data or self._open[-1].is_hidden:
            return
        if not data.isspace():
            self._mark(self._open[-1].marks)
        if self._is_apart and data[0].isdigit() and self._pieces and self._pieces[-1][-1].isdigit():
            self._pieces.append(" ")
        self._pieces.append(data)
        self._is_apart = False

    def end_line(self) -> None:
        self._mark(())
        text, self._pieces = "".join(self._pieces), []
        if text.strip():
            self.lines.append(self._marker + (text.strip("\r\n") if self._depths["pre"] else " ".join(text.split())))
            self._marker = ""

    def end_from(self, depth: int) -> None:
        """End the element at this depth and all inside it."""
        while len(self._open) > depth:
            element = self._open[-1]
            if not element.is_hidden:
                if _BLOCKS.fullmatch(element.tag):
                    self.end_line()
                    self._marker = ""
                self._grid.end(element.tag, self.lines)
            self._depths[self._open.pop().tag].pop()

    def _start(self, element: _Element, attributes: Attributes) -> None:
        tag = element.tag
        if _BLOCKS.fullmatch(tag):
            self.end_line()
        element.first_line = len(self.lines)
        if "hidden" not in element.marks and _hides(tag, attributes):  # a script or a click may yet show it
            element.marks += ("hidden",)
        if tag in _MARKS and _MARKS[tag] not in element.marks:
            element.marks += (_MARKS[tag],)
        elif tag == "table":
            self._grid.start_table()
        elif tag == "tr":
            self._grid.end_row(self.lines)  # of cells that came without a <tr>
        elif tag in _ROW_GROUPS:
            self._grid.end(tag, self.lines)  # the rows before it are a group too, even with no tag
        elif tag in ("td", "th"):
            self._grid.add(Cell(len(self.lines), _number(attributes, "colspan"), _number(attributes, "rowspan")))
        elif tag == "ol" and ("start" in attributes or "reversed" not in attributes):
            element.number, element.step = _number(attributes, "start"), -1 if "reversed" in attributes else 1
        elif tag == "li":
            self._marker = _item_marker(self._open[self._innermost(("ol", "ul", "menu"))], attributes)
        elif tag in ("h1", "h2", "h3", "h4", "h5", "h6"):
            self._marker = "#" * int(tag[1]) + " " + self._marker.lstrip("#- ")

    def _end_implied(self, tag: str) -> None:
        ended, limits = _ENDS.get(tag, ((), ()))
        if tag != "br" and _BLOCKS.fullmatch(tag):
            ended += ("p",)
        for other in ended:
            if self._depths[other] and (depth := self._find(other, (*limits, "table", *_UNSEEN))):
                self.end_from(depth)

    def _find(self, tag: str, limits: Iterable[str]) -> int:
        """The depth of the innermost open `tag`; 0 if there is none, or one of `limits` is open inside it."""
        depths = self._depths.get(tag)
        return depths[-1] if depths and depths[-1] >= self._innermost(limits) else 0

    def _innermost(self, tags: Iterable[str]) -> int:
        return max([depths[-1] for depths in map(self._depths.get, tags) if depths] or [0])

    def _mark(self, marks: tuple[str, ...]) -> None:
        if marks != self._marks:
            self._pieces += [f"</{mark}>" for mark in reversed(self._marks)] + [f"<{mark}>" for mark in marks]
            self._marks = marks


def _hides(tag: str, attributes: Attributes) -> bool:
    if tag in ("html", "body"):  # a page that hides all of itself is waiting for a script to show it
        return False
    is_hidden = attributes.get("hidden", "until-found") != "until-found"  # that value only folds a section away
    return is_hidden or bool(_NO_DISPLAY.search(attributes.get("style") or ""))


def _item_marker(items: _Element, attributes: Attributes) -> str:
    if items.number is None:
        return "- "
    number = _number(attributes, "value", items.number)
    items.number = number + items.step
    return f"{number}. "


def _number(attributes: Attributes, name: str, default: int = 1) -> int:
    found = re.match(r"\s*(-?\d{1,9})", attributes.get(name) or "")
    return int(found[1]) if found else default
