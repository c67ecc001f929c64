"""The reward `reasoning_gym`: the grader of the generator that made the row."""

import json
from functools import cache
from typing import Any

from forge.rewards.maths.answers import without_reasoning


def reasoning_gym_reward(response: str, reasoning_gym: dict[str, Any], *, answer_text: str | None = None) -> float:
    """The grade of the last `<answer>` block after the reasoning. A reply with none counts only if it is all right.

    Graders give credit for text that merely contains the answer, which would pay for a guess on the way.
    """
    from reasoning_gym.utils import extract_answer

    reply = without_reasoning(response, answer_text).strip()
    tagged = extract_answer(reply)
    if not (answer := reply if tagged is None else tagged):
        return 0.0
    generator = _generator(reasoning_gym["name"], json.dumps(reasoning_gym["options"]))
    try:
        score = float(generator.score_answer(answer, reasoning_gym["entry"]))
    except Exception:  # Some raise for text that they cannot parse, which is a wrong answer.
        return 0.0
    return score if tagged or score == 1 else 0.0


@cache
def _generator(name: str, options: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(name, size=1, seed=0, **json.loads(options))
