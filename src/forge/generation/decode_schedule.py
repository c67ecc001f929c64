"""Finds the sequences of a decode step that share a prefix, and divides their keys into parts of about one size.

    table   row 0:  4 5 6 | 1 7       team: rows 0 and 2      parts:  4 5 6  for the queries of rows 0 and 2
            row 1:  8 9                                               1 7    for row 0's
            row 2:  4 5 6 | 2                                         8 9    for row 1's, and 2 for row 2's

All of it runs on the device, in Triton, so that a CUDA graph can hold it. Every layer with that table then uses it.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from forge.moe.kernels import next_power_of_2

PART_FIELDS = tl.constexpr(8)
# A shorter prefix or part costs more to merge than it saves.
_LEAST_TOKENS = tl.constexpr(64)
_MOST_PARTS = tl.constexpr(32)
_SCANNED_PAGES = tl.constexpr(1024)
_LEAST_ROWS = 256  # Each size is compiled apart.


@dataclass(frozen=True)
class Schedule:
    table: Tensor
    parts: Tensor
    """[capacity, PART_FIELDS]: the first row, the number of rows, the row of `table`, the first token, the end, and the
    part's place among those of each of its rows. A part of 0 rows is unused."""
    teams: Tensor
    """[rows, team size]: at the first row of a team, all of its rows."""
    partials: Tensor
    """[rows, 2]: where a row's partial results begin, and their number."""
    most_partials: int


def schedule(
    table: Tensor, rows: Tensor | None, lengths: Tensor, page: int, window: int | None, team_size: int, parts: int
) -> Schedule:
    """Sequence i has `lengths[i]` tokens, `page` in each page of `table[rows[i]]`. It aims at so many `parts`."""
    count, lengths = len(lengths), lengths.int()
    rows = torch.arange(count, dtype=torch.int32, device=table.device) if rows is None else rows.int()
    leaders, depths, sizes, shared = (lengths.new_empty(count) for _ in range(4))
    # A row has one range of its own, and two rows at most one more. Each adds at most one part to the aim.
    found = Schedule(
        table,
        lengths.new_zeros(parts + count + count // 2, PART_FIELDS.value),
        lengths.new_empty(count, team_size),
        lengths.new_empty(count, 2),
        team_size * parts + 2 * count,
    )
    block, window = max(_LEAST_ROWS, next_power_of_2(count)), window or 1 << 30
    searches = table.shape[1].bit_length()
    _find_prefixes[count,](table, rows, lengths, leaders, depths, table.stride(0), searches, count, window, page, block)
    _form_teams[count,](leaders, depths, found.teams, sizes, shared, count, page, team_size, block)
    _divide[count,](rows, lengths, sizes, shared, found.parts, found.partials, count, window, parts, block)
    return found


@triton.jit(do_not_specialize=["width", "searches", "count"], do_not_specialize_on_alignment=["rows", "lengths"])
def _find_prefixes(
    table: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    leaders: tl.tensor,
    depths: tl.tensor,
    width: tl.tensor,
    searches: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The most pages that a row has in common with any other, and the first row that has them."""
    row, others = tl.program_id(0), tl.arange(0, ROWS)
    tables = tl.load(rows + others, others < count, 0).to(tl.int64) * width
    own = table + tl.load(rows + row).to(tl.int64) * width
    # The last token is a row's own. Once a window slides, vLLM frees the pages behind it, so that row shares none.
    tokens = tl.load(lengths + others, others < count, 0)
    pages = tl.where(tokens <= window, tl.maximum(tokens - 1, 0) // PAGE, 0)
    high = tl.where(others == row, 0, tl.minimum(pages, tl.sum(tl.where(others == row, pages, 0))))
    low = high * 0
    for _ in range(searches):
        middle, is_open = (low + high) // 2, low < high
        same = tl.load(table + tables + middle, is_open, 0) == tl.load(own + middle, is_open, 1)
        low, high = tl.where(same, middle + 1, low), tl.where(same, high, middle)
    depth = tl.max(low)
    leader = tl.minimum(tl.min(tl.where(low == depth, others, row)), row)

    # Bisection takes it that equal pages follow only equal ones, which no engine promises.
    leading, differing = table + tl.load(rows + leader).to(tl.int64) * width, 0
    for first in range(0, depth, _SCANNED_PAGES):
        places = first + tl.arange(0, _SCANNED_PAGES)
        differs = tl.load(own + places, places < depth, 0) != tl.load(leading + places, places < depth, 0)
        differing += tl.sum(differs.to(tl.int32))
    tl.store(leaders + row, leader)
    tl.store(depths + row, tl.where((differing == 0) & (depth * PAGE >= _LEAST_TOKENS), depth, 0))


@triton.jit(do_not_specialize=["count"])
def _form_teams(
    leaders: tl.tensor,
    depths: tl.tensor,
    teams: tl.tensor,
    sizes: tl.tensor,
    shared: tl.tensor,
    count: tl.tensor,
    PAGE: tl.constexpr,
    TEAM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Rows with one prefix make teams of up to `TEAM`. Only the first row of a team gets its size."""
    row, others = tl.program_id(0), tl.arange(0, ROWS)
    depth = tl.load(depths + row)
    alike = tl.load(leaders + others, others < count, -1) == tl.load(leaders + row)
    alike &= tl.load(depths + others, others < count, -1) == depth
    ranks = tl.cumsum(alike.to(tl.int32), 0) - 1
    rank = tl.sum(tl.where(others == row, ranks, 0))
    mates = alike & (ranks // TEAM == rank // TEAM)
    size = tl.sum(mates.to(tl.int32))
    shares = (size > 1) & (depth > 0)
    tl.store(teams + tl.min(tl.where(mates, others, row)) * TEAM + rank % TEAM, row)
    tl.store(sizes + row, tl.where(shares & (rank % TEAM == 0), size, 0))
    tl.store(shared + row, tl.where(shares, depth * PAGE, 0))


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["rows", "lengths"])
def _divide(
    rows: tl.tensor,
    lengths: tl.tensor,
    sizes: tl.tensor,
    shared: tl.tensor,
    parts: tl.tensor,
    partials: tl.tensor,
    count: tl.tensor,
    window: tl.tensor,
    aim: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """Write a row's own parts, and its team's if it is the first. All teams' parts come before any row's own."""
    row, others = tl.program_id(0), tl.arange(0, ROWS)
    is_row, before, this = others < count, others < row, others == row
    ends, prefixes = tl.load(lengths + others, is_row, 0), tl.load(shared + others, is_row, 0)
    starts, is_first = tl.maximum(prefixes, ends - window), tl.load(sizes + others, is_row, 0) > 0
    size = tl.maximum(tl.cdiv(tl.sum(ends - starts + tl.where(is_first, prefixes, 0)), aim), _LEAST_TOKENS)
    of_prefix = tl.minimum(tl.cdiv(prefixes, size), _MOST_PARTS)
    of_rest = tl.where(is_row, tl.maximum(tl.minimum(tl.cdiv(ends - starts, size), _MOST_PARTS), 1), 0)
    of_team = tl.where(is_first, of_prefix, 0)

    tl.store(partials + 2 * row, _sum(of_prefix + of_rest, before))
    tl.store(partials + 2 * row + 1, _sum(of_prefix + of_rest, this))
    in_table, team = tl.load(rows + row), tl.load(sizes + row)
    _write(parts, _sum(of_team, before), _sum(of_team, this), row, team, in_table, 0, _sum(prefixes, this), 0)
    first, start, end = tl.sum(of_team) + _sum(of_rest, before), _sum(starts, this), _sum(ends, this)
    _write(parts, first, _sum(of_rest, this), row, 1, in_table, start, end, _sum(of_prefix, this))


@triton.jit
def _sum(values: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(mask, values, 0))


@triton.jit
def _write(
    parts: tl.tensor,
    first: tl.tensor,
    number: tl.tensor,
    row: tl.tensor,
    team: tl.tensor,
    in_table: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    place: tl.tensor,
) -> None:
    """Cut the tokens from `start` to `end` into `number` parts, in whole tiles as far as they go."""
    each = tl.arange(0, _MOST_PARTS)
    tiles, fields, is_part = tl.cdiv(end - start, _LEAST_TOKENS), parts + (first + each) * PART_FIELDS, each < number
    tl.store(fields, row, is_part)
    tl.store(fields + 1, team, is_part)
    tl.store(fields + 2, in_table, is_part)
    tl.store(fields + 3, start + each * tiles // tl.maximum(number, 1) * _LEAST_TOKENS, is_part)
    tl.store(fields + 4, tl.minimum(start + (each + 1) * tiles // tl.maximum(number, 1) * _LEAST_TOKENS, end), is_part)
    tl.store(fields + 5, place + each, is_part)
