"""Join the lines of a table's cells into rows that keep their columns."""

import math
import re
from dataclasses import dataclass, field
from itertools import pairwise

MOST_LINES_IN_A_CELL = 30
"""A table with more in a cell, or with a table in one, lays out a page. Its lines are left as they are."""
LONGEST_REPEAT = 80
_FIGURE = re.compile(r"(?!(19|20)\d\d$)\W{0,2}\d[\d\W]*")
"""One that spans columns is a total, and not the value of each. A year is likelier a heading."""


@dataclass(slots=True)
class Cell:
    first_line: int
    columns: int
    rows: int


@dataclass(slots=True)
class _Table:
    cells: list[Cell] = field(default_factory=list)
    """Of the row that is being read."""
    row: int = 0
    holds_table: bool = False
    spans: dict[int, tuple[str, float]] = field(default_factory=dict)
    """By column: a text that reaches down, and the first row that is free of it."""


class Grid:
    """A cell is repeated in each row and column that it spans, until that has added `room` characters to the page."""

    def __init__(self, room: int) -> None:
        self._room = room
        self._tables = [_Table()]  # the first is for rows outside any table

    def start_table(self) -> None:
        self._tables[-1].holds_table = True
        self._tables.append(_Table())

    def add(self, cell: Cell) -> None:
        self._tables[-1].cells.append(cell)

    def end(self, tag: str, lines: list[str]) -> None:
        if tag not in ("tr", "thead", "tbody", "tfoot", "table"):
            return
        self.end_row(lines)
        table = self._tables[-1]
        if tag == "tr":
            table.row += 1
        else:
            table.spans.clear()
        if tag == "table":
            self._tables.pop()

    def end_row(self, lines: list[str]) -> None:
        table = self._tables[-1]
        if table.cells:
            self._join_row(table, lines)
        table.cells, table.holds_table = [], False

    def _join_row(self, table: _Table, lines: list[str]) -> None:
        bounds = list(pairwise([*(cell.first_line for cell in table.cells), len(lines)]))
        if table.holds_table or any(end - start > MOST_LINES_IN_A_CELL for start, end in bounds):
            return
        above = {column: span for column, span in table.spans.items() if span[1] > table.row and self._fits(span[0])}
        row = {column: text for column, (text, _) in above.items()}
        table.spans, column = above, 0
        is_alone = len(table.cells) == 1 and not row
        for cell, (start, end) in zip(table.cells, bounds, strict=True):
            while column in row:
                column += 1
            text = "; ".join(lines[start:end])
            repeat = text if len(text) <= LONGEST_REPEAT else f"{text[:LONGEST_REPEAT]}..."
            for offset in range(max(cell.columns, 1)):
                if offset and (offset == 1000 or not self._fits(repeat)):  # browsers stop at 1,000 too
                    break
                row[column] = text if not offset else "" if _FIGURE.fullmatch(text) else repeat
                table.spans[column] = repeat, table.row + (cell.rows or math.inf)  # 0 means all the rows left
                column += 1
        if not is_alone and len(lines) > bounds[0][0]:
            self._room -= 2 * (max(row) + 1 - len(row))  # for the gaps left of a cell from above
            texts = (row.get(column, "") for column in range(max(row) + 1))
            lines[bounds[0][0] :] = ["|".join(f" {text} " if text else " " for text in texts).strip()]

    def _fits(self, text: str) -> bool:
        self._room -= len(text) + 3
        return self._room > 0
