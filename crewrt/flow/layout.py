"""Lay a directed graph out in rows, top to bottom.

An edge takes a slot in each row that it passes and bends only between rows, so it can't cross a node or a label.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import accumulate, pairwise
from statistics import fmean

MARGIN = 24
_SWEEPS = 12
_LEAD = 6
"""An edge runs straight this far from a row, which leaves room for its head."""


@dataclass(eq=False)
class Slot:
    """Room in a row for a node, a label or a passing edge. `x` and `y` are its middle."""

    row: int
    width: float = 0
    height: float = 0
    beside: float = 0
    """Kept free on its right."""
    x: float = 0
    y: float = 0
    above: list[Slot] = field(default_factory=list, repr=False)
    below: list[Slot] = field(default_factory=list, repr=False)


def levels[N: Hashable](nodes: Sequence[N], edges: Iterable[tuple[N, N]], starts: Sequence[N]) -> dict[N, int]:
    """Give each node a level, such that only the edges that close a cycle point up."""
    after: dict[N, list[N]] = {node: [] for node in nodes}
    for source, target in edges:
        after[source].append(target)
    order = _depth_first_order(after, [*starts, *nodes])
    index = {node: place for place, node in enumerate(order)}
    forward = {node: [target for target in after[node] if index[target] > index[node]] for node in order}
    level, incoming = dict.fromkeys(order, 0), dict.fromkeys(order, 0)
    for node in order:
        for target in forward[node]:
            level[target] = max(level[target], level[node] + 1)
            incoming[target] += 1
    pinned = set(starts)
    for node in reversed(order):  # moving these down shortens more edges than it stretches
        if node not in pinned and len(forward[node]) > incoming[node]:
            level[node] = min(level[target] for target in forward[node]) - 1
    return level


def _depth_first_order[N: Hashable](after: dict[N, list[N]], roots: list[N]) -> list[N]:
    seen: set[N] = set()
    finished = []
    stack: list[tuple[N | None, list[N]]] = [(None, roots[::-1])]
    while stack:
        node, todo = stack[-1]
        if not todo:
            stack.pop()
            finished += [] if node is None else [node]
        elif (target := todo.pop()) not in seen:
            seen.add(target)
            stack.append((target, after[target][::-1]))
    return finished[::-1]


def thread(top: Slot, bottom: Slot) -> list[Slot]:
    """Join two slots, and return them with a new one for each row between."""
    chain = [top, *map(Slot, range(top.row + 1, bottom.row)), bottom]
    for upper, lower in pairwise(chain):
        upper.below.append(lower)
        lower.above.append(upper)
    return chain


class Layout:
    """Sets `x` and `y` of the slots, and of those that are threaded to them."""

    def __init__(self, slots: Sequence[Slot]) -> None:
        rows = _rows_of(slots)
        _untangle(rows)
        _align(rows)
        _straighten(rows)
        left = min((row[0].x - row[0].width / 2 for row in rows), default=0)
        self._bands: dict[int, tuple[float, float]] = {}
        self.width = self.height = y = float(MARGIN)
        for row in rows:
            height = max(slot.height for slot in row)
            self._bands[row[0].row] = y - _LEAD, y + height + _LEAD
            self.height = y + height + MARGIN
            reach = max((abs(slot.x - lower.x) for slot in row for lower in slot.below), default=0)
            for slot in row:
                slot.x, slot.y = slot.x - left + MARGIN, y + height / 2
            self.width = max(self.width, row[-1].x + row[-1].width / 2 + row[-1].beside + MARGIN)
            y += height + 2 * _LEAD + min(8 + reach / 6, 160)
        self._ports = {pair: x for slot in slots for pair, x in _ports(slot)}

    def route(self, chain: Sequence[Slot]) -> list[tuple[float, float]]:
        """Points in pairs, one for each row: where the edge enters the row and where it leaves."""
        first, last = chain[0], chain[-1]
        start, end = self._ports[first, chain[1]], self._ports[last, chain[-2]]
        return [
            (start, first.y + first.height / 2),
            (start, self._bands[first.row][1]),
            *((slot.x, y) for slot in chain[1:-1] for y in self._bands[slot.row]),
            (end, self._bands[last.row][0]),
            (end, last.y - last.height / 2),
        ]


def _rows_of(slots: Sequence[Slot]) -> list[list[Slot]]:
    """In depth-first order, which draws a tree with no crossing."""
    rows: dict[int, list[Slot]] = defaultdict(list)
    seen: set[Slot] = set()
    todo = sorted(slots, key=lambda slot: slot.row)[::-1]
    while todo:
        if (slot := todo.pop()) not in seen:
            seen.add(slot)
            rows[slot.row].append(slot)
            todo += slot.below[::-1]
    return [rows[number] for number in sorted(rows)]


def _untangle(rows: list[list[Slot]]) -> None:
    """Sort each row by where its neighbours are, down and up in turn, and keep the best order seen."""
    place = {slot: index for row in rows for index, slot in enumerate(row)}
    best, fewest = [row[:] for row in rows], _crossings(rows, place)
    for sweep in range(_SWEEPS):
        if not fewest:
            break
        for row in rows[::-1] if sweep % 2 else rows:
            near = {slot: others for slot in row if (others := slot.below if sweep % 2 else slot.above)}
            middle = {slot: sum(place[other] for other in others) / len(others) for slot, others in near.items()}
            tied = list(middle)[:: -1 if sweep % 4 > 1 else 1]  # swapping ties gets out of a local best
            moved = iter(sorted(tied, key=middle.__getitem__))
            row[:] = [next(moved) if slot in middle else slot for slot in row]
            place.update((slot, index) for index, slot in enumerate(row))
        if (count := _crossings(rows, place)) < fewest:
            best, fewest = [row[:] for row in rows], count
    rows[:] = best


def _crossings(rows: list[list[Slot]], place: dict[Slot, int]) -> int:
    count = 0
    for row in rows:
        ends: list[int] = []
        for end in (end for slot in row for end in sorted(place[lower] for lower in slot.below)):
            at = bisect(ends, end)
            count += len(ends) - at
            ends.insert(at, end)
    return count


def _align(rows: list[list[Slot]]) -> None:
    offsets = [list(accumulate((_distance(*pair) for pair in pairwise(row)), initial=0.0)) for row in rows]
    packed = list(zip(rows, offsets, strict=True))
    for row, spread in packed:
        for slot, offset in zip(row, spread, strict=True):
            slot.x = offset - spread[-1] / 2
    for sweep in range(_SWEEPS + 1):
        for row, spread in packed[::-1] if sweep % 2 else packed:
            _settle(row, spread, [_wish(slot, sweep) for slot in row])


def _distance(left: Slot, right: Slot) -> float:
    return (left.width + right.width) / 2 + left.beside + (28 if left.width and right.width else 22)


def _wish(slot: Slot, sweep: int) -> tuple[float, float]:
    """Where it would be, and how much that counts. The first sweeps look one way, so that they carry far."""
    near = (slot.below if sweep % 2 else slot.above) if sweep < 3 else slot.above + slot.below
    return (sum(other.x for other in near) / len(near), len(near)) if near else (slot.x, 0.01)


def _settle(row: list[Slot], offsets: list[float], wishes: list[tuple[float, float]]) -> None:
    """Come as near the wishes as order and spacing allow: slots that would collide move as one block."""
    blocks: list[tuple[float, float, int]] = []
    for offset, (wish, weight) in zip(offsets, wishes, strict=True):
        x, total, size = wish - offset, weight, 1
        while blocks and blocks[-1][0] > x:
            other, its_weight, its_size = blocks.pop()
            x = (x * total + other * its_weight) / (total + its_weight)
            total, size = total + its_weight, size + its_size
        blocks.append((x, total, size))
    shifts = (x for x, _, size in blocks for _ in range(size))
    for slot, offset, shift in zip(row, offsets, shifts, strict=True):
        slot.x = offset + shift


def _straighten(rows: list[list[Slot]]) -> None:
    """Move each column as one, so that a long edge is a line and not a staircase."""
    head = _column_heads(rows)
    columns: dict[Slot, list[Slot]] = defaultdict(list)
    for slot, top in head.items():
        columns[top].append(slot)
    lefts: dict[Slot, dict[Slot, float]] = {top: {} for top in columns}
    rights: dict[Slot, dict[Slot, float]] = {top: {} for top in columns}
    for left, right in (pair for row in rows for pair in pairwise(row)):
        gap = max(_distance(left, right), lefts[head[right]].get(head[left], 0))
        lefts[head[right]][head[left]] = rights[head[left]][head[right]] = gap
    order = list(TopologicalSorter(lefts).static_order())
    high = {top: fmean(slot.x for slot in column) for top, column in columns.items()}
    low = dict(high)
    for top in order:
        high[top] = max([high[top], *(high[other] + gap for other, gap in lefts[top].items())])
    for top in reversed(order):
        low[top] = min([low[top], *(low[other] - gap for other, gap in rights[top].items())])
    x = {top: (low[top] + high[top]) / 2 for top in order}  # both keep the gaps, so their mean does
    for sweep in range(_SWEEPS):
        for top in order[::-1] if sweep % 2 else order:
            near = [x[head[other]] for other in (*top.above, *columns[top][-1].below)]
            wish = max([fmean(near or [x[top]]), *(x[other] + gap for other, gap in lefts[top].items())])
            x[top] = min([wish, *(x[other] - gap for other, gap in rights[top].items())])
    for slot, top in head.items():
        slot.x = x[top]


def _column_heads(rows: list[list[Slot]]) -> dict[Slot, Slot]:
    """A column is a run of slots with no fork in it, which crosses no other column."""
    head: dict[Slot, Slot] = {}
    place = {slot: index for row in rows for index, slot in enumerate(row)}
    for row in rows:
        last = -1
        for slot in row:
            head[slot] = slot
            if len(slot.above) == 1 and len((upper := slot.above[0]).below) == 1 and place[upper] > last:
                head[slot], last = head[upper], place[upper]
    return head


def _ports(slot: Slot) -> Iterable[tuple[tuple[Slot, Slot], float]]:
    """Where a node's edges meet its top and bottom: straight on if there is room, or else evenly spread."""
    reach = max(slot.width / 2 - 18, 0)
    for side in (slot.above, slot.below):
        others = sorted(side, key=lambda other: other.x)
        places = [min(max(other.x, slot.x - reach), slot.x + reach) for other in others]
        if any(right - left < 12 for left, right in pairwise(places)):
            places = [slot.x - reach + 2 * reach * index / (len(side) - 1) for index in range(len(side))]
        yield from (((slot, other), x) for other, x in zip(others, places, strict=True))
