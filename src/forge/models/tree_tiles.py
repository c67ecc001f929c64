"""The tables that tell the tree attention kernels which tokens attend to which.

A program takes a tile of consecutive queries or keys, and loops over a few ranges of the other kind. Within a tile and
a range, query i sees key j if j <= i and, in a sliding window, i - j - gap < window. The gap is the number of packed
tokens between the two that are not of their sequence.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forge.models.device import to_device
from forge.models.packing import Span

_PROGRAMS = 512  # About four for each multiprocessor of a GPU, so that they all finish together.
_FEWEST_QUERIES = 256


class _Range(NamedTuple):
    start: int
    stop: int
    gap: int


class _Tile(NamedTuple):
    start: int
    stop: int
    ranges: list[_Range]
    part: int = -1
    """Where a tile whose ranges several programs share leaves this one's sum."""

    @property
    def work(self) -> int:
        return sum(stop - start for start, stop, _ in self.ranges)


class Table(NamedTuple):
    tiles: Tensor
    """int32 [tiles, 5]: start, stop, first range, the one after its last, and part. The longest to compute is first."""
    ranges: Tensor
    """int32 [ranges, 3]: start, stop and gap."""


class KeyTable(NamedTuple):
    table: Table
    divided: Tensor
    """int32 [tiles, 4]: start, stop, first part and the one after its last, of each tile that has parts."""
    parts: int


def query_table(spans: Sequence[Span], size: int, window: int | None, device: torch.device) -> Table:
    """Tiles of at most `size` queries of one span, each with the keys that it sees."""
    tiles = []
    for span in spans:
        sequence = _ranges_of(span)
        for start, stop in _cut(span.tokens.start, span.tokens.stop, size):
            seen = (
                _Range(max(first, start - gap - window + 1) if window else first, min(last, stop), gap)
                for first, last, gap in sequence
            )
            tiles.append(_Tile(start, stop, [one for one in seen if one.start < one.stop]))
    return _table(tiles, device)


def key_table(spans: Sequence[Span], size: int, window: int | None, heads: int, device: torch.device) -> KeyTable:
    """Tiles of at most `size` keys, each with the queries that see it. Each of the key `heads` has a program for it.

    A whole group sees its prompt's keys, and the GPU would wait for their few programs. So those tiles are divided.
    """
    whole = list(_key_tiles(spans, size, window))
    total = sum(tile.work for tile in whole)
    share = max(_FEWEST_QUERIES, total / len(whole), total * heads / _PROGRAMS)
    tiles, divided, parts = [], [], 0
    for tile in whole:
        if (count := round(tile.work / share)) < 2:
            tiles.append(tile)
            continue
        shares = _divide(tile.ranges, -(-tile.work // (count * size)) * size)
        tiles += [_Tile(tile.start, tile.stop, ranges, part) for part, ranges in enumerate(shares, parts)]
        divided.append((tile.start, tile.stop, parts, parts := parts + len(shares)))
    return KeyTable(_table(tiles, device), _tensor(divided, 4, device), parts)


def _ranges_of(span: Span) -> list[_Range]:
    """The span's sequence, as ranges of consecutive tokens."""
    places = span.places
    edges = [0, *(np.flatnonzero(np.diff(places) != 1) + 1).tolist(), len(places)]
    skipped = span.tokens.stop - len(places)
    starts = places[edges[:-1]].tolist()
    return [
        _Range(start, start + stop - position, skipped - (start - position))
        for start, (position, stop) in zip(starts, pairwise(edges), strict=True)
    ]


def _key_tiles(spans: Sequence[Span], size: int, window: int | None) -> Iterator[_Tile]:
    """No tile crosses a point at which sequences part, so the same spans see all of its keys."""
    sequences = [_ranges_of(span) for span in spans]
    edges = sorted({edge for sequence in sequences for one in sequence for edge in (one.start, one.stop)})
    viewers: dict[tuple[int, int], list[_Range]] = defaultdict(list)
    for span, sequence in zip(spans, sequences, strict=True):
        for first, last, gap in sequence:
            for keys in pairwise(edges[bisect_left(edges, first) : bisect_left(edges, last) + 1]):
                own = viewers[keys]
                # Only a window needs the gap, so without one neighbouring spans make one range.
                joins = own and not window and own[-1].stop == span.tokens.start
                own.append(_Range(own.pop().start if joins else span.tokens.start, span.tokens.stop, gap))
    for keys, own in viewers.items():
        for start, stop in _cut(*keys, size):
            seeing = (
                _Range(max(first, start), min(last, stop - 1 + gap + window) if window else last, gap)
                for first, last, gap in own
            )
            yield _Tile(start, stop, [one for one in seeing if one.start < one.stop])


def _cut(start: int, stop: int, size: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(start, stop, size), stop])


def _divide(ranges: list[_Range], tokens: int) -> list[list[_Range]]:
    """The ranges in shares of so many `tokens`, and a last one with the rest."""
    shares: list[list[_Range]] = []
    room = 0
    for start, stop, gap in ranges:
        while start < stop:
            if not room:
                shares.append([])
                room = tokens
            taken = min(room, stop - start)
            shares[-1].append(_Range(start, start + taken, gap))
            start, room = start + taken, room - taken
    return shares


def _table(tiles: list[_Tile], device: torch.device) -> Table:
    tiles = sorted(tiles, key=lambda tile: -tile.work)
    bounds = pairwise([0, *accumulate(len(tile.ranges) for tile in tiles)])
    rows = [(tile.start, tile.stop, *own, tile.part) for tile, own in zip(tiles, bounds, strict=True)]
    ranges = [one for tile in tiles for one in tile.ranges]
    return Table(_tensor(rows, 5, device), _tensor(ranges, 3, device))


def _tensor(rows: Sequence[tuple[int, ...]], columns: int, device: torch.device) -> Tensor:
    return to_device(np.fromiter(chain.from_iterable(rows), np.int32).reshape(-1, columns), torch.int32, device)
