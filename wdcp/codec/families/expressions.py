"""Float32 arithmetic on a bundle's members, written with operators and compiled to a formula."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from wdcp.codec.predictors import formula
from wdcp.codec.predictors.base import Floats
from wdcp.codec.predictors.formula import ENCODER_ONLY, Instruction, Op
from wdcp.format.part import Term


@dataclass(eq=False, slots=True)
class Expression:
    op: Op
    inputs: tuple[Expression, ...] = ()
    # The member that it reads or codes or, for a short value, the number of mantissa bits.
    operand: int = 0
    constants: tuple[float, ...] = ()

    def __add__(self, other: Value) -> Expression:
        return apply(Op.ADD, self, other)

    def __sub__(self, other: Value) -> Expression:
        return apply(Op.SUBTRACT, self, other)

    def __mul__(self, other: Value) -> Expression:
        return apply(Op.MULTIPLY, self, other)

    def __truediv__(self, other: Value) -> Expression:
        return apply(Op.DIVIDE, self, other)


Value: TypeAlias = Expression | float


def apply(
    op: Op, *inputs: Value, operand: int = 0, constants: tuple[float, ...] = ()
) -> Expression:
    nodes = (
        x if isinstance(x, Expression) else Expression(Op.CONSTANT, (), 0, (x,)) for x in inputs
    )
    return Expression(op, tuple(nodes), operand, constants)


def fma(a: Value, b: Value, c: Value) -> Expression:
    """Return `a * b + c`, rounded once."""
    return apply(Op.FMA, a, b, c)


def wide(first: float, a: Value, second: float, b: Value, c: Value = 1.0) -> Expression:
    """Return `first * a + second * b * c`, worked out in float64."""
    return apply(Op.WIDE, a, b, c, constants=(first, second))


def root(a: Value) -> Expression:
    return apply(Op.ROOT, a)


def maximum(a: Value, b: Value) -> Expression:
    return apply(Op.MAX, a, b)


def sign(a: Value) -> Expression:
    return apply(Op.SIGN, a)


def to_term(results: Sequence[Expression], members: Sequence[int], sizes: Sequence[int]) -> Term:
    """Compile the expressions that code each member. Streams come in the order of their use."""
    needed_to_decode = _in_order(results, decoding=True)
    # The decoder overwrites each member, so it must read all the old values first.
    nodes = sorted(_in_order(results, decoding=False), key=lambda node: node.op is not Op.OLD)
    registers = {node: at for at, node in enumerate(nodes)}
    code: list[Instruction] = []
    for node in nodes:
        a, b, c, *_ = *(registers[one] for one in node.inputs), 0, 0, 0
        op = node.op if node in needed_to_decode else node.op + ENCODER_ONLY
        code.append((op, a, b, c or node.operand))
    return formula.term(members, sizes, code, [one for node in nodes for one in node.constants])


def _in_order(results: Sequence[Expression], *, decoding: bool) -> dict[Expression, None]:
    """List the nodes that the results depend on, each after its inputs."""
    found: dict[Expression, None] = {}

    def visit(node: Expression) -> None:
        # The decoder reads a short value from its stream, and does not need the estimate.
        for one in node.inputs[1:] if decoding and node.op is Op.SHORT else node.inputs:
            if one not in found:
                visit(one)
        found[node] = None

    for result in results:
        visit(result)
    return found


_IN_NUMPY: dict[Op, Callable[..., Floats]] = {
    Op.ADD: operator.add,
    Op.SUBTRACT: operator.sub,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.truediv,
    Op.FMA: lambda a, b, c: a * b + c,
    Op.ROOT: np.sqrt,
    Op.MAX: np.maximum,
    Op.SIGN: np.sign,
    Op.BFLOAT16: lambda value: value,
    Op.SHORT: lambda estimate, _: estimate,
}


def evaluate(node: Expression, old: Sequence[Floats], new: Sequence[Floats]) -> Floats:
    """Work out an expression in float64, without rounding, so that constants can be fitted."""
    if node.op is Op.OLD:
        return old[node.operand]
    if node.op in (Op.NEW, Op.MOMENT, Op.FIX):
        return new[node.operand]
    if node.op is Op.CONSTANT:
        return np.array(node.constants, np.float32).astype(np.float64)
    inputs = [evaluate(one, old, new) for one in node.inputs]
    if node.op is Op.WIDE:
        return node.constants[0] * inputs[0] + node.constants[1] * inputs[1] * inputs[2]
    return _IN_NUMPY[node.op](*inputs)
