"""Arithmetic that runs no code and never takes long."""

import ast
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from crewrt.agents.tools import tool
from crewrt.tools.errors import ToolError

LONGEST_EXPRESSION = 500
MOST_DIGITS = 1000

_TOO_LARGE = 10**MOST_DIGITS
_PERCENTAGE = re.compile(r"\S%[\s-]|\d%\(|%\s*\+")  # Python reads 15% + 10 as the remainder of 15 / +10
_THOUSANDS = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")  # and max(1,200, 950) as the largest of three numbers


def _power(base: float, exponent: float) -> Any:
    if abs(base) > 1 and exponent * math.log10(abs(base)) > MOST_DIGITS:
        raise OverflowError
    return base**exponent


def _factorial(number: int) -> int:
    if number > MOST_DIGITS:
        raise OverflowError
    return math.factorial(number)


def _round(number: float, digits: int | None = None) -> float:
    if digits and abs(digits) > MOST_DIGITS:  # rounding an integer works out 10 ** -digits
        raise OverflowError
    return round(number, digits)


_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.UAdd: operator.pos,
    ast.USub: operator.neg,
}
_FROM_MATH = ("sqrt", "exp", "log", "log2", "log10", "sin", "cos", "tan", "asin", "acos", "atan", "floor", "ceil")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH},
    "abs": abs,
    "min": min,
    "max": max,
    "pow": _power,
    "round": _round,
    "factorial": _factorial,
}
_CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau}


@tool(idempotent=True)
def calculate(expression: str) -> int | float:
    """Work out arithmetic such as `(25 * 48 + 100) / 2 ** 3`. It knows pi, e, sqrt, log, sin, round and the like."""
    if len(expression) > LONGEST_EXPRESSION:
        raise ToolError(f"The expression is over {LONGEST_EXPRESSION} characters. Work it out in parts.")
    if _PERCENTAGE.search(expression):
        raise ToolError("% gives a remainder, as in 7 % 4 or 7 % -4. Write a percentage such as 15% as (15 / 100).")
    if found := _THOUSANDS.search(expression):
        one, two = found[0].replace(",", ""), found[0].replace(",", ", ")
        raise ToolError(f"{found[0]} is ambiguous. Write one number as {one}, or two with a space: {two}.")
    try:
        return _evaluate(ast.parse(expression.strip().replace("^", "**"), mode="eval").body)
    except SyntaxError, ValueError:
        raise ToolError("That is not an arithmetic expression. Write it like (2 + 3) * sqrt(16).") from None
    except RecursionError, MemoryError:
        raise ToolError("The expression is nested too deeply. Work it out in parts.") from None


def _evaluate(node: ast.expr) -> int | float:
    match node:
        case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
            return _apply(operator.pos, value)
        case ast.Name(id=name) if name in _CONSTANTS:
            return _CONSTANTS[name]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], _evaluate(operand))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _apply(_OPERATORS[type(op)], _evaluate(left), _evaluate(right))
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]) if name in _FUNCTIONS:
            return _apply(_FUNCTIONS[name], *map(_evaluate, args))
    known = ", ".join([*_CONSTANTS, *_FUNCTIONS])
    raise ToolError(f"{ast.unparse(node)!r} is not allowed. Use numbers, + - * / // % **, and {known}.")


def _apply(function: Callable[..., Any], *numbers: float) -> int | float:
    """Each result is bounded, so the next step's cost is too."""
    try:
        result: int | float | complex = function(*numbers)
        if not abs(result) < _TOO_LARGE:
            raise OverflowError
    except ZeroDivisionError:
        raise ToolError("Division by zero has no result.") from None
    except OverflowError:
        raise ToolError(
            f"The result is too large: there is a limit of {MOST_DIGITS:,} digits, or 1e308 for a fraction."
        ) from None
    except (TypeError, ValueError) as error:
        raise ToolError(f"That has no result: {error}.") from None
    if not isinstance(result, int | float):
        raise ToolError("The result is not a real number.")
    return result


@tool(idempotent=True)
def add(a: int | float, b: int | float) -> int | float:
    """Work out a + b."""
    return _apply(operator.add, a, b)


@tool(idempotent=True)
def subtract(a: int | float, b: int | float) -> int | float:
    """Work out a - b."""
    return _apply(operator.sub, a, b)


@tool(idempotent=True)
def multiply(a: int | float, b: int | float) -> int | float:
    """Work out a * b."""
    return _apply(operator.mul, a, b)


@tool(idempotent=True)
def divide(a: int | float, b: int | float) -> int | float:
    """Work out a / b."""
    return _apply(operator.truediv, a, b)
