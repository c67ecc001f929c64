"""The `math` reward: whether a response's final answer equals the target's.

Words and plain numbers are settled here, exactly. Only `symbolic` imports sympy.
"""

import math
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from numbers import Real
from typing import Any

from forge.rewards.maths.answers import (
    LABEL,
    as_choice,
    as_words,
    bare_formula,
    final_answers,
    number_value,
    stated_answers,
    without_reasoning,
)

MAX_ANSWER_CHARACTERS = 1000

_IN_A_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")
_TIME_OF_DAY = re.compile(r"[012]?\d(?::[0-5]\d)+")
_HALF_OF_DAY = re.compile(r"\d(?: |\\,|\\text\{ ?)*([apAP])\.?[mM]\b")
_PERCENT = re.compile(r" ?(?:\\?%|percent)\Z")
_OPERATION = re.compile(r"[\d)}] ?(?:[-+*^!(]|\\(?:times|cdot|div|left))|\d \d|sqrt|binom|log|sin|cos|tan")
_MISSING = ("", "nan", "n/a", "null")


def is_readable(gold: str) -> bool:
    formula = bare_formula(gold[:MAX_ANSWER_CHARACTERS])
    if len(gold) > MAX_ANSWER_CHARACTERS or formula.lower() in _MISSING:
        return False
    if number_value(_PERCENT.sub("", formula)) is not None or (as_words(gold) and (" " not in formula or "{" in gold)):
        return True
    # The parser would read a sentence as a product of its letters.
    if re.search(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}[,.]? [a-zA-Z]{2}", formula):
        return False
    from forge.rewards.maths import symbolic

    return symbolic.parse(formula) is not None


def same(gold: str, answer: str) -> bool:
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return False
    if len({half.lower() for text in (gold, answer) for half in _HALF_OF_DAY.findall(text)}) > 1 and "," not in gold:
        return False
    if words := as_words(gold):
        if words in (as_words(answer), as_choice(answer)):
            return True
        if len(words) > 3 or as_words(answer):
            return False
    gold, answer = bare_formula(gold), bare_formula(answer)
    if label := LABEL.match(answer):
        answer = answer[label.end() :] if as_choice(answer) else ""
    if in_a_base := _IN_A_BASE.fullmatch(gold):
        return re.sub(r"[{}]", "", answer) in (in_a_base[1], "_".join(in_a_base.groups()))
    if _TIME_OF_DAY.fullmatch(gold) and ":" in answer:  # As ratios, 4:30 and 2:15 would be equal.
        return gold.lstrip("0") == _result(answer).replace(" ", "").lstrip("0")
    (gold, gold_signs), (answer, answer_signs) = _PERCENT.subn("", gold), _PERCENT.subn("", answer)
    # 50% is 50 or 0.5, as questions ask for either.
    scale = Fraction(100) ** (answer_signs - gold_signs)
    return _equal(gold, answer) or (scale != 1 and _equal(gold, answer, scale))


def _equal(gold: str, answer: str, scale: Fraction | int = 1) -> bool:
    """Whether the answer is `scale` times the gold answer."""
    if (value := number_value(gold)) is not None:
        answer, value = _result(answer), value * scale
        if (given := number_value(answer)) is not None:
            return given == value
        # Were a sum done for the model, repeating the question would earn 1.
        if _OPERATION.search(answer) or (value.denominator == 1 and re.search("[/:]", answer)):
            return False
        gold = str(value)
    elif scale != 1:
        gold = rf"{scale} \cdot ({gold})"
    if not answer or _IN_A_BASE.fullmatch(answer):
        return False
    from forge.rewards.maths import symbolic

    return gold == answer or symbolic.equal(gold, answer)


def _result(answer: str) -> str:
    """The end of a calculation such as 9 + 9 = 18, without a unit that could have been a variable."""
    if not re.search(r", |;|\b(?:or|and)\b|[<>!]=|,[a-z]", answer):
        answer = re.split(r"=|\\approx|\A[a-zA-Z ]+(?: is|:)", answer)[-1].strip()
    return re.sub(r"(?<=\d)[mghsL]\Z", "", answer)


def math_reward(
    prompt: Any,
    response: str,
    target: Any,
    *,
    truncated: bool = False,
    prompt_text: str = "",
    answer_text: str | None = None,
) -> float:
    """1 when the response's final answer equals the target. A target that cannot be read is a `ValueError`."""
    gold = gold_answer(target)
    opened = (prompt_text or str(prompt)).rstrip().endswith("<think>")
    if not (answers := final_answers(without_reasoning(response, answer_text, opened), gold, truncated)):
        return 0.0
    # Several answers are one value in several forms, the parts of a list, or else a hedge.
    if all(same(gold, answer) for answer in answers):
        return 1.0
    return float(len(answers) > 1 and "," in gold and same(gold, ", ".join(answers)))


def gold_answer(target: Any) -> str:
    """The answer in a target, which is a number, a bare answer or a worked solution."""
    gold = None
    if isinstance(target, str):
        gold = _read(target)
    elif isinstance(target, Real | Decimal) and not isinstance(target, bool) and math.isfinite(target):
        gold = _read(str(target))
    if gold is None:
        shown = repr(target) if len(repr(target)) < 100 else f"{repr(target)[:50]} ... {repr(target)[-40:]}"
        raise ValueError(f"the target {shown} is not a number, a formula, or a solution that marks its answer")
    return gold


@lru_cache(maxsize=1024)
def _read(target: str) -> str | None:
    answers = stated_answers(target.rpartition("</think>")[2])
    if not answers or not all(map(is_readable, answers)):
        return None
    return answers[0] if all(same(answers[0], other) for other in answers[1:]) else ", ".join(answers)
