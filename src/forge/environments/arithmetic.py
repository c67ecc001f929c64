"""The built-in tool. It reads arithmetic as a tree and does the sums itself, so it runs none of the model's code."""

import ast
import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_MAX_EXPRESSION_CHARACTERS = 500
_MAX_BITS = 4096
_UNARY: dict[type, Callable[..., Any]] = {ast.UAdd: operator.pos, ast.USub: operator.neg}
_BINARY: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}


def calculator(expression: str) -> str:
    """Work out an arithmetic expression.

    Args:
        expression: Numbers with + - * / // % ** and parentheses, such as (2 + 3) * 4.5
    """
    if len(expression := str(expression).strip()) > _MAX_EXPRESSION_CHARACTERS:
        raise ValueError(f"the expression is longer than {_MAX_EXPRESSION_CHARACTERS} characters")
    try:
        value = _value(ast.parse(expression, mode="eval").body)
        return str(value.numerator) if value.denominator == 1 else f"{float(value):.12g}"
    except SyntaxError:
        raise ValueError("that is not an arithmetic expression") from None
    except ZeroDivisionError:
        raise ValueError("it divides by zero") from None
    except (OverflowError, RecursionError):
        raise ValueError("it is too large") from None


def _value(node: ast.expr) -> Fraction:
    """Exact, so that 0.1 + 0.2 is 0.3."""
    match node:
        case ast.Constant(int() | float() as number) if not isinstance(number, bool):
            return _bounded(number)
        case ast.UnaryOp(sign, operand) if type(sign) in _UNARY:
            return _UNARY[type(sign)](_value(operand))
        case ast.BinOp(left, sign, right) if type(sign) in _BINARY:
            first, second = _value(left), _value(right)
            if isinstance(sign, ast.Pow) and (_bits(first) - 1) * abs(second) > _MAX_BITS:
                raise OverflowError
            return _bounded(_BINARY[type(sign)](first, second))
    raise ValueError("only numbers, + - * / // % ** and parentheses are allowed")


def _bounded(number: Any) -> Fraction:
    if isinstance(number, complex):
        raise ValueError("the result is not a real number")
    exact = Fraction(str(number)) if isinstance(number, float) and abs(number) < float("inf") else Fraction(number)
    if _bits(exact) > _MAX_BITS:
        raise OverflowError
    return exact


def _bits(number: Fraction) -> int:
    return max(number.numerator.bit_length(), number.denominator.bit_length())
