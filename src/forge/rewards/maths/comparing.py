"""Whether two answers are equal. Words and plain numbers are settled here, exactly and without sympy."""

import re
from fractions import Fraction

from forge.rewards.maths.notation import LABEL, as_choice, as_words, bare_formula, number_value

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
