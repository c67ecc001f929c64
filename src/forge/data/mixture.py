"""The order in which the sources of a mixture take turns."""

import math
from collections.abc import Sequence
from fractions import Fraction


def turn_at(position: int, weights: Sequence[float]) -> tuple[int, int]:
    """The source whose turn is at a position of the run, and how many turns it has had before.

    The heaviest source takes its share of the positions, evenly spaced. The next does the same with the rest,
    and so on. So no stretch of the run is more than a few turns from the weights, and there is no cursor to save.
    """
    rest = sum(map(Fraction, weights))
    *heavier, lightest = sorted(range(len(weights)), key=lambda index: -weights[index])
    for index in heavier:
        share = Fraction(weights[index]) / rest
        before, after = (math.floor(count * share + Fraction(1, 2)) for count in (position, position + 1))
        if after > before:
            return index, before
        position, rest = position - before, rest - Fraction(weights[index])
    return lightest, position
