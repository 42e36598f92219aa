"""Read CSV as records, finding its delimiter and its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, dropwhile, islice, takewhile, zip_longest
from pathlib import Path
from typing import TextIO

from crewrt.knowledge.reading import DocumentError, open_text
from crewrt.knowledge.records import Record
from crewrt.logs import standard_logger

SAMPLE_LINES = 200
LONGEST_LINE = 2_000_000
_NUMBER = re.compile(r"\W{0,2}\d[\d\W]*")
_LONE_NUMBER = re.compile(r"\b\d+\b")
_STAMP = re.compile(r"\b(?:export|generat|creat|print|updat|download|report|as of\b)|^date$", re.IGNORECASE)
_NO_NUMBER = re.compile(
    r"#?n[/.]?a\.?|nan|none|null|nil|unknown|missing|pending|tb[acd]|[-\u2013\u2014?.]+", re.IGNORECASE
)


def csv_records(path: Path, delimiter: str | None = None, header_row: int | None = None) -> Iterator[Record]:
    """Rows are numbered as a spreadsheet shows them. Those above the header are kept, without names."""
    with open_text(path) as file:
        lines = _bounded_lines(file, path)
        sample = _first_lines(lines)
        if sample and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t ]*\n?', sample[0], re.IGNORECASE)):
            delimiter, sample = delimiter or declared[1], sample[1:]
        delimiter = delimiter or _find_delimiter(sample)
        if header_row is None:
            header_row = _find_header(path, sample, _sampled(sample, delimiter)[:SAMPLE_LINES])
        names: list[str] = []
        number, has_data = 0, False
        try:
            for number, cells in enumerate(_rows(chain(sample, lines), delimiter), 1):
                if number == header_row:
                    names = [" ".join(cell.split()) for cell in cells]
                elif names and any(cells[len(names) :]):
                    raise DocumentError(
                        f"Row {number} of {path} has {_extent(cells)} cells, but the header in row {header_row} has "
                        f"{len(names)}. Quote cells that hold {delimiter!r}, or set delimiter= or header_row=."
                    )
                elif number < header_row and any(cells):
                    yield Record(number, [("", cell) for cell in cells if cell])
                elif any(cells):
                    has_data = True
                    yield Record(number, [(_name(names, index), cell) for index, cell in enumerate(cells) if cell])
        except csv.Error as error:
            raise DocumentError(f"Row {number + 1} of {path} is not valid CSV: {error}. Check its quotes.") from None
        if any(names) and not has_data:  # a lone row may be data
            yield Record(header_row, [("", name) for name in names if name])


def _bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    while line := file.readline(LONGEST_LINE + 1):
        if len(line) > LONGEST_LINE:
            raise DocumentError(f"A line of {path} is over the limit of {LONGEST_LINE:,} characters. Load it as text.")
        yield line


def _first_lines(lines: Iterator[str]) -> list[str]:
    """They go on to the end of a quoted cell, which may have more lines than the rest of the sample."""
    sample = list(islice(lines, SAMPLE_LINES))
    quotes, room = sum(line.count('"') for line in sample), min(csv.field_size_limit(), LONGEST_LINE)
    while quotes % 2 and room > 0 and (line := next(lines, "")):
        sample.append(line)
        quotes, room = quotes + line.count('"'), room - len(line)
    return sample


def _rows(lines: Iterable[str], delimiter: str, *, strip: bool = True) -> Iterator[list[str]]:
    for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ", strict=True):
        yield [cell.strip() for cell in row] if strip else row


def _sampled(lines: list[str], delimiter: str, *, strip: bool = True) -> list[list[str]]:
    rows: list[list[str]] = []
    with suppress(csv.Error):  # the sample may end inside quotes, or the delimiter be the wrong one
        rows.extend(_rows(lines, delimiter, strip=strip))
    return rows


def _find_delimiter(sample: list[str]) -> str:
    """The one that gives most lines the same width. Commas lose a tie, since they also occur in numbers and prose."""

    def regularity(delimiter: str) -> int:
        lines: Counter[int] = Counter()
        for row in _sampled(sample, delimiter, strip=False):
            if len(row) > 1:  # counting rows would favour a wrong delimiter, which makes one of each line of a cell
                lines[len(row)] += 1 + "".join(row).count("\n")
        return max(lines.values(), default=0)

    best = max("\t;,|", key=regularity)
    divided = [len(row) > 1 for row in _sampled(sample, best) if any(row)]
    below_titles = list(dropwhile(lambda is_divided: not is_divided, divided))
    # One column, in which a few cells happen to hold the character. No cell holds a unit separator.
    return "\x1f" if below_titles != divided and regularity(best) < max(2, below_titles.count(False)) else best


def _find_header(path: Path, lines: list[str], rows: list[list[str]]) -> int:
    """The first row that spans the table, unless it is laid out as a note and a later one names a column of numbers.

    "plan,price 2025" above "Basic,free" reads like a title above a header, so that is refused.
    """
    if len(wide := _spanning(rows)) < 3:
        return wide[0] if wide else 0
    first, second = wide[:2]
    notes = list(takewhile(lambda number: _is_laid_out_as_a_note(rows[number - 1 :], lines), wide))
    header = next((number for number in wide[1 : len(notes) + 1] if _names_numbers(rows[number - 1 :])), first)
    cells = [cell for cell in rows[first - 1] if cell]
    is_figure = len(cells) == 2 and _NUMBER.fullmatch(cells[1])  # "Exported,2030-01-02", but also "plan,2030"
    has_rival = _names_numbers(rows[second - 1 :])
    if header == first and is_figure and has_rival and _STAMP.search(cells[0]):
        header = second
    if header != first or has_rival or ((notes or is_figure) and _are_names(rows[second - 1])):
        doubt = f"Row {first} of {path} may be its header, or a note above the header in row {max(header, second)}."
        if header == first and has_rival and not notes and any(map(_LONE_NUMBER.search, cells)):
            raise DocumentError(f"{doubt} Say which with header_row=.")
        standard_logger.warning("%s Row %d is taken for the header. Set header_row= to be sure.", doubt, header)
    return header


def _spanning(rows: list[list[str]]) -> list[int]:
    """The numbers of the rows from the first that is as wide as the table, without the empty ones."""
    filled = {number: row for number, row in enumerate(rows, 1) if any(row)}
    extents = Counter(map(_extent, filled.values()))
    width = max(extents, key=lambda extent: (extent > 1 and extents[extent] > 1, extents[extent], extent), default=0)

    def is_narrow(number: int) -> bool:
        cells = sum(map(bool, filled[number]))
        return cells < width * 0.75 and (cells < min(2, width - 1) or _extent(filled[number]) < width)

    return list(dropwhile(is_narrow, filled)) or list(filled)[:1]


def _is_laid_out_as_a_note(rows: list[list[str]], lines: list[str]) -> bool:
    """Whether the first is a label with its value, a phrase with a comma, or set apart, unlike the rows below it."""
    row, *below = ([cell for cell in cells if cell] for cells in rows[:5])
    is_label = row[0].endswith(":") and not row[-1].endswith(":")
    is_phrase = ", ".join(row) + "\n" in lines and not any(", ".join(cells) + "\n" in lines for cells in below if cells)
    # On Windows, a careless csv.writer leaves an empty row after each.
    is_set_apart = below[:1] == [[]] and list(map(bool, below)) != [False, True, False, True]
    return is_label or is_phrase or is_set_apart


def _are_names(row: list[str]) -> bool:
    cells = list(dropwhile(lambda cell: not cell, row[: _extent(row)]))
    return len(cells) > 1 and all(
        cell and not (_NUMBER.fullmatch(cell) or _NO_NUMBER.fullmatch(cell)) for cell in cells
    )


def _names_numbers(rows: list[list[str]]) -> bool:
    """Whether the first is all words, and one of them has only numbers below it."""
    columns = (
        [cell for cell in column if cell and not _NO_NUMBER.fullmatch(cell)]
        for name, *column in zip_longest(*rows, fillvalue="")
        if name
    )
    return _are_names(rows[0]) and any(column and all(map(_NUMBER.fullmatch, column)) for column in columns)


def _extent(row: list[str]) -> int:
    return max((index for index, cell in enumerate(row, 1) if cell), default=0)


def _name(names: list[str], index: int) -> str:
    return (index < len(names) and names[index]) or f"column {index + 1}"
