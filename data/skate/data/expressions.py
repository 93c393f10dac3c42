"""Expressions over columns, which Arrow evaluates without calling Python for each row."""

from __future__ import annotations

import ast
import contextlib
import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from skate.data._checks import check_columns
from skate.data._columns import decoded, is_text

__all__ = ["Expr", "col", "lit"]


def _add(left: Any, right: Any) -> Any:
    if is_text(left.type):
        return pc.binary_join_element_wise(left, right.cast(left.type), pa.scalar("", left.type))
    return pc.add_checked(left, right)


def _divide(left: Any, right: Any) -> Any:
    return pc.divide(
        *(one.cast(pa.float64(), safe=False) if pa.types.is_integer(one.type) else one for one in (left, right))
    )


def _floor_divide(left: Any, right: Any) -> Any:
    are_whole = pa.types.is_integer(left.type) and pa.types.is_integer(right.type)
    quotient = pc.divide_checked(left, right) if are_whole else pc.divide(left, right)
    if not pa.types.is_integer(quotient.type):
        return pc.floor(quotient)
    rest = pc.subtract(left, pc.multiply(quotient, right))  # Arrow rounds towards zero, and Python down
    is_above = pc.and_(pc.not_equal(rest, 0), pc.not_equal(pc.less(rest, 0), pc.less(right, 0)))
    return pc.subtract(quotient, is_above.cast(quotient.type))


def _modulo(left: Any, right: Any) -> Any:
    return pc.subtract(left, pc.multiply(_floor_divide(left, right), right))


def _call(function: str, *operands: Any) -> Any:
    kind = next((one.type for one in operands if pa.types.is_temporal(one.type)), None)
    return pc.call_function(function, [_as_time(one, kind) if isinstance(one, pa.Scalar) else one for one in operands])


def _as_time(constant: Any, kind: pa.DataType | None) -> Any:
    """Text beside dates or times is read as one, since a condition in text has no other way to write them."""
    is_zoned = bool(getattr(kind, "tz", None))
    if kind is None or not is_text(constant.type) or not (pa.types.is_date(kind) or pa.types.is_timestamp(kind)):
        return constant
    for fitting in (kind, pa.timestamp("us", kind.tz if is_zoned else None)):
        with contextlib.suppress(pa.ArrowInvalid):
            return constant.cast(fitting)
    example = "2024-01-31T12:00:00Z, with an offset" if is_zoned else "2024-01-31"
    raise ValueError(f"Cannot compare {kind} with {' '.join(str(constant).split())!r:.60}. Write it as in {example}.")


def _binary(symbol: str, function: Any, *, flipped: bool = False) -> Callable[[Expr, Any], Expr]:
    apply = functools.partial(_call, function) if isinstance(function, str) else function

    def method(self: Expr, other: Any) -> Expr:
        left, right = (lit(other), self) if flipped else (self, lit(other))
        return Expr(f"({left} {symbol} {right})", apply, (left, right))

    return method


class Expr:
    """Made by `col` and `lit`, and combined with Python's operators. Use `&`, `|` and `~` for logic."""

    def __init__(self, text: str, apply: Callable[..., Any], operands: tuple[Expr, ...] = (), column: str = "") -> None:
        self._text, self._apply, self._operands = text, apply, operands
        self._columns: frozenset[str] = frozenset([column] if column else []).union(*(e._columns for e in operands))

    def _evaluate(self, table: pa.Table) -> Any:
        """A column, or a scalar."""
        if not self._operands:
            return self._apply(table)
        return self._apply(*(operand._evaluate(table) for operand in self._operands))

    def __repr__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value. Combine conditions with &, | and ~, each in brackets.")

    __add__, __radd__ = _binary("+", _add), _binary("+", _add, flipped=True)
    __sub__, __rsub__ = _binary("-", "subtract_checked"), _binary("-", "subtract_checked", flipped=True)
    __mul__, __rmul__ = _binary("*", "multiply_checked"), _binary("*", "multiply_checked", flipped=True)
    __truediv__, __rtruediv__ = _binary("/", _divide), _binary("/", _divide, flipped=True)
    __floordiv__, __rfloordiv__ = _binary("//", _floor_divide), _binary("//", _floor_divide, flipped=True)
    __mod__, __rmod__ = _binary("%", _modulo), _binary("%", _modulo, flipped=True)
    __pow__, __rpow__ = _binary("**", "power_checked"), _binary("**", "power_checked", flipped=True)
    __and__, __rand__ = _binary("&", "and_kleene"), _binary("&", "and_kleene", flipped=True)
    __or__, __ror__ = _binary("|", "or_kleene"), _binary("|", "or_kleene", flipped=True)
    __lt__, __le__ = _binary("<", "less"), _binary("<=", "less_equal")
    __gt__, __ge__ = _binary(">", "greater"), _binary(">=", "greater_equal")
    __eq__ = _binary("==", "equal")  # type: ignore[assignment]
    __ne__ = _binary("!=", "not_equal")  # type: ignore[assignment]

    def __invert__(self) -> Expr:
        return Expr(f"~{self}", functools.partial(_call, "invert"), (self,))

    def __neg__(self) -> Expr:
        return Expr(f"-{self}", functools.partial(_call, "negate_checked"), (self,))

    def is_null(self) -> Expr:
        """NaN counts as null."""
        return Expr(f"{self}.is_null()", lambda column: pc.is_null(column, nan_is_null=True), (self,))

    def is_not_null(self) -> Expr:
        return ~self.is_null()

    def is_in(self, values: Iterable[Any]) -> Expr:
        choices = pa.array(listed := list(values))
        return Expr(f"{self}.is_in({listed!r:.60})", lambda one: pc.is_in(one, _as_time(choices, one.type)), (self,))

    def not_in(self, values: Iterable[Any]) -> Expr:
        return ~self.is_in(values)


def col(name: str) -> Expr:
    def pick(table: pa.Table) -> Any:
        check_columns([name], table.column_names)
        return decoded(table[name])

    return Expr(f"col({name!r})", pick, column=name)


def lit(value: Any) -> Expr:
    if isinstance(value, Expr):
        return value
    scalar = pa.scalar(value.item() if isinstance(value, np.number) else value)
    return Expr(repr(value), lambda table: scalar)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: operator.invert,
}


def _parse(text: str) -> Expr:
    """Read a condition in Python's syntax, where names are columns. None of it is run as code."""
    try:
        return cast(Expr, _from_syntax(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, KeyError, ValueError):
        raise ValueError(
            f"Cannot read the expression {text!r}. It may have columns' names, constants, arithmetic, comparisons, "
            "`in`, `and`, `or` and `not`. For anything else, use expressions.col() or a function."
        ) from None


def _from_syntax(node: ast.expr) -> Any:
    match node:
        case ast.Name(name):
            return col(name)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](_from_syntax(left), _from_syntax(right))
        case ast.UnaryOp(unary, operand):
            return _OPERATORS[type(unary)](_from_syntax(operand))
        case ast.BoolOp(logic, values):
            return functools.reduce(_OPERATORS[type(logic)], map(_from_syntax, values))
        case ast.Compare(left, [ast.In() | ast.NotIn() as test], [ast.List() | ast.Tuple() | ast.Set() as choices]):
            found = _from_syntax(left).is_in(ast.literal_eval(choices))
            return found if isinstance(test, ast.In) else ~found
        case ast.Compare(left, tests, rest):
            sides = list(map(_from_syntax, [left, *rest]))
            each = (_OPERATORS[type(test)](*sides[at : at + 2]) for at, test in enumerate(tests))
            return functools.reduce(operator.and_, each)
    return lit(ast.literal_eval(node))
