"""Errors whose message is written for the user."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad config or data. A command prints the message alone and exits with status 2."""


class RunError(RuntimeError):
    """A run cannot go on. A command prints the message alone and exits with status 1."""


class BrokenReplica(RunError):
    """An actor raises it when its process lives but can serve no more. Its replica then counts as failed."""


class MicroBatchTooLarge(Exception):
    """A rank ran out of memory where it cannot rejoin its peers. Its role is restarted with a limit of `tokens`."""

    def __init__(self, tokens: int) -> None:
        super().__init__(tokens)
        self.tokens = tokens

    def __str__(self) -> str:
        return f"it ran out of memory, so a micro-batch now has at most {self.tokens} tokens"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, or else all of them."""
    names = sorted(choices)
    if nearest := get_close_matches(word, names, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(names)}" if names else "there are none"
