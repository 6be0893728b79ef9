"""Functions of one row, accurate to about 1e-7, and their derivatives."""

import math

from esper.compiled.format import Function
from esper.compiled.kernels.vectors import Row, absolute, inlined, log, low_bits_as_exponent, row_of, sqrt, where

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits
# Each has few enough digits that its multiples are exact.
_LN2_HEAD, _PI_HEAD = 355 / 512, 201 / 64


@inlined
def exp(x: Row) -> Row:
    x = where(x < -87, -87, where(x > 88, 88, x))
    shifted = x * (1 / math.log(2)) + (_ROUNDER + 127)
    halvings = shifted - (_ROUNDER + 127)
    r = x - halvings * _LN2_HEAD - halvings * (math.log(2) - _LN2_HEAD)
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * low_bits_as_exponent(shifted)


@inlined
def unless_negligible(probability: Row) -> Row:
    """A smaller one would only breed denormal numbers, which are slow."""
    return where(probability < 1e-20, 0, probability)


@inlined
def leaky(x: Row, sign: Row, slope: float) -> Row:
    """`x`, times `slope` unless `sign` is positive. As one choice it becomes a masked store, slow on AMD."""
    return where(sign > 0, x, 0) + where(sign > 0, 0, x) * slope


@inlined
def _sin(x: Row, half_turns: float) -> Row:
    """sin(x + half_turns × π)."""
    turns = (x * (1 / math.pi) + half_turns + _ROUNDER) - _ROUNDER
    r = x - (turns - half_turns) * _PI_HEAD - (turns - half_turns) * (math.pi - _PI_HEAD)
    s = r * r
    series = r * (1 - s * (1 / 6 - s * (1 / 120 - s * (1 / 5040 - s * (1 / 362880 - s * (1 / 39916800))))))
    return where((turns * 0.5 + _ROUNDER) - _ROUNDER == turns * 0.5, series, 0 - series)


@inlined
def _normal_cdf(x: Row, bell: Row) -> Row:
    """`bell` is exp(-x² / 2). Abramowitz and Stegun, 7.1.26."""
    t = 1 / (1 + absolute(x) * (0.3275911 / math.sqrt(2)))
    tail = (
        0.5 * bell * t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    )
    return where(x < 0, tail, 1 - tail)


@inlined
def value_of(function: int, x: Row, p: float, q: float) -> Row:
    if function == Function.LINEAR:
        return x * p + q
    if function == Function.SIGMOID:
        return 1 / (1 + exp(0 - x))
    if function == Function.TANH:
        s = x * x
        return where(s < 0.0025, x * (1 - s * (1 / 3 - s * (2 / 15))), 1 - 2 / (1 + exp(x + x)))
    if function == Function.SIN:
        return _sin(x, p)
    if function == Function.GELU:
        return x * _normal_cdf(x, exp(-0.5 * x * x))
    if function == Function.CLAMP:
        return where(x < p, p, where(x > q, q, x))
    if function == Function.ELU:
        return where(x > 0, x, p * (exp(x) - 1))
    if function == Function.SOFTPLUS:
        return where(x > 20, x, log(1 + exp(x)))
    if function == Function.EXP:
        return exp(x)
    return sqrt(x) if function == Function.SQRT else 1 / x


@inlined
def derivative_of(function: int, x: Row, y: Row, p: float, q: float) -> Row:
    if function == Function.LINEAR:
        return row_of(p)
    if function == Function.SIGMOID:
        return y * (1 - y)
    if function == Function.TANH:
        return 1 - y * y
    if function == Function.SIN:
        return _sin(x, p + 0.5)
    if function == Function.GELU:
        bell = exp(-0.5 * x * x)
        return _normal_cdf(x, bell) + x * bell * (1 / math.sqrt(2 * math.pi))
    if function == Function.CLAMP:
        return where(x > p, where(x < q, 1, 0), 0)
    if function == Function.ELU:
        return where(x > 0, 1, y + p)
    if function == Function.SOFTPLUS:
        return 1 / (1 + exp(0 - x))
    if function == Function.EXP:
        return y
    return 0.5 / y if function == Function.SQRT else 0 - y * y
