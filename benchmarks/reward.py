"""Apart from the other benchmarks' code, so that the process that runs it loads no torch."""

import zlib


def checksum(response: str) -> float:
    """A reward that differs within every group, so that every episode has a gradient."""
    return zlib.crc32(response.encode()) / 2**32


def checksum_for_verl(solution_str: str, **_: object) -> float:
    return checksum(solution_str)


def checksums_of_messages(completions: list[list[dict[str, str]]], **_: object) -> list[float]:
    return [checksum(messages[-1]["content"]) for messages in completions]
