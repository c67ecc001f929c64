"""The rewards that a config can name without a path."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from forge.rewards.maths import math_reward
from forge.rewards.maths.answers import without_reasoning
from forge.rewards.reasoning_gym import reasoning_gym_reward

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve"
_NUMBERS = {word: str(number) for number, word in enumerate(_NUMBER_WORDS.split())}


def exact_match_reward(prompt: Any, response: str, target: Any, *, answer_text: str | None = None) -> float:
    """1 when the answer is the target, apart from white space around it."""
    if target is None or not (wanted := str(target).rpartition("</think>")[2].strip()):
        raise ValueError("the row has no target")
    return float(without_reasoning(response, answer_text).strip() == wanted)


def last_word_reward(
    prompt: Any, response: str, target: str, words: list[str], *, answer_text: str | None = None
) -> float:
    """1 when the target is the only one of the row's `words` that the answer names."""
    named = set(re.findall(r"\w+", without_reasoning(response, answer_text).lower())) & set(words)
    return float(named == {target})


def count_reward(prompt: Any, response: str, target: Any, *, answer_text: str | None = None) -> float:
    """1 when the first whole number in the answer is the target. Those up to twelve may be words."""
    for word in re.findall(r"\d+|[a-z]+", without_reasoning(response, answer_text).lower()):
        if word.isdecimal() or word in _NUMBERS:
            return float(_NUMBERS.get(word, word) == str(target).strip())
    return 0.0


def thinking_reward(
    prompt: Any,
    response: str,
    target: Any = None,
    prompt_text: str = "",
    tag: str = "think",
    *,
    reasoning_text: str = "",
) -> float:
    """1 for one `<think>` block that is not empty, and then an answer. The prompt may have opened the block."""
    opening, closing = f"<{tag}>", f"</{tag}>"
    opened = (prompt_text or str(prompt)).rstrip().endswith(opening)
    # A started turn, or another format's marker, opens it too.
    opened |= tag == "think" and bool(reasoning_text) and opening not in response
    text = opening + response if opened else response.lstrip()
    if not text.startswith(opening) or text.count(opening) != 1 or text.count(closing) != 1:
        return 0.0
    thought, _, answer = text.removeprefix(opening).partition(closing)
    return float(bool(thought.strip() and answer.strip()))


def torchforge_math_reward(prompt: Any, response: str, target: Any) -> float:
    """1 when the first `<answer>` block holds the target's number; 0.1 when its digits are outside such blocks."""
    if target is None:
        raise ValueError("the row has no target")
    if not math.isfinite(wanted := _amount(str(target).rpartition("####")[2])):
        return 0.0
    pieces = re.split(r"(?s)<answer>(.*?)</answer>", response)
    outside, answers = "".join(pieces[::2]), pieces[1::2]
    if answers and abs(_amount(answers[0]) - wanted) < 1e-6:
        return 1.0
    return 0.1 * (str(int(wanted) if wanted.is_integer() else wanted) in outside)


def torchforge_thinking_reward(prompt: Any, response: str, target: Any = None) -> float:
    """1 for a `<think>` block anywhere that is not empty; 0.2 for either tag. Case and spaces in a tag are free."""
    text = "".join(response.lower().split())
    *closed, _ = text.split("</think>")
    if any(piece.partition("<think>")[2] for piece in closed):
        return 1.0
    return 0.2 * bool(closed or "<think>" in text)


def _amount(text: str) -> float:
    try:
        return float("".join(text.replace("$", "").replace(",", "").split()))
    except ValueError:
        return math.nan


def length_penalty_reward(token_ids: Sequence[int], max_tokens: int, ramp_tokens: int) -> float:
    """DAPO's soft overlong punishment: 0, and then falling to -1 over the last `ramp_tokens` of `max_tokens`."""
    return max(-1.0, min(0.0, (max_tokens - ramp_tokens - len(token_ids)) / ramp_tokens))


def environment_reward(environment_reward: float | None) -> float | None:
    """What the environment gave over the episode's turns."""
    return environment_reward


BUILT_IN: dict[str, Callable[..., float | None]] = {
    "count": count_reward,
    "environment": environment_reward,
    "exact_match": exact_match_reward,
    "last_word": last_word_reward,
    "length_penalty": length_penalty_reward,
    "math": math_reward,
    "reasoning_gym": reasoning_gym_reward,
    "thinking": thinking_reward,
    "torchforge_math": torchforge_math_reward,
    "torchforge_thinking": torchforge_thinking_reward,
}
