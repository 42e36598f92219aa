"""Print rows as a table."""

from collections.abc import Sequence

from crewrt import console


def print_table(rows: Sequence[Sequence[str | None]]) -> None:
    """Print the rows in columns that line up, each on one line."""
    cells = [[(cell or "").replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in cells)
    console.write("\n".join(lines) + "\n")
