"""An expression as LLVM instructions, by the cheapest means that the target CPU has."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

from llvmlite import ir as llvm
from numba.core import cgutils
from numba.core.registry import cpu_target

from layoutevo.layout.expression import DEPOSIT, Expression, deposit_by_shifts, evaluate

I64 = llvm.IntType(64)
_SLOW_DEPOSIT = ("bdver4", "znver1", "znver2")  # they have the instruction, as microcode
_MOST_RUNS_BY_SHIFTS = 3  # past that, a table look-up for each byte is cheaper


@cache
def deposit_is_fast() -> bool:
    """Whether numba's target can deposit bits. Without BMI2, the instruction would abort the process."""
    _, cpu, features = cpu_target.target_context.codegen().magic_tuple()
    return "+bmi2" in features.split(",") and cpu not in _SLOW_DEPOSIT


def emit(builder: Any, expressions: Sequence[Any], given: Mapping[str, Sequence[Any]]) -> list[Any]:
    """The LLVM value of each expression, `given` those of its leaves."""

    def on_words(instruction: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        return lambda left, right: instruction(_word(left), _word(right))

    # An offset never overflows. Saying so lets the compiler turn a loop's offsets into a pointer that steps.
    operations = {
        "+": on_words(lambda left, right: builder.add(left, right, flags=["nsw"])),
        "*": on_words(lambda left, right: builder.mul(left, right, flags=["nsw"])),
        "-": on_words(builder.sub),
        "<<": on_words(builder.shl),
        ">>": on_words(builder.lshr),
        "&": on_words(builder.and_),
        "^": on_words(builder.xor),
        "%": on_words(lambda left, right: divide(builder, left, right)[1]),
        "<": on_words(lambda left, right: builder.zext(builder.icmp_signed("<", left, right), I64)),
        DEPOSIT: lambda value, mask: _emit_deposit(builder, _word(value), mask),
    }
    return [_word(value) for value in evaluate(expressions, given, operations)]


def divide(builder: Any, dividend: Any, divisor: Any) -> tuple[Any, Any]:
    """The quotient and the remainder of numbers from 0 to 2⁵⁰.

    The reciprocal of an extent leaves the loop, where a division would stay in it. Half a step keeps the
    product clear of whole numbers, so it is exact.
    """
    double = llvm.DoubleType()
    reciprocal = builder.fdiv(double(1), builder.sitofp(divisor, double))
    middle = builder.fadd(builder.sitofp(dividend, double), double(0.5))
    quotient = builder.fptosi(builder.fmul(middle, reciprocal), I64)
    return quotient, builder.sub(dividend, builder.mul(quotient, divisor))


def _word(value: Any) -> Any:
    return I64(value) if isinstance(value, int) else value


def _emit_deposit(builder: Any, value: Any, mask: Any) -> Any:
    if deposit_is_fast():
        kind = llvm.FunctionType(I64, [I64, I64])
        instruction = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.bmi.pdep.64")
        return builder.call(instruction, [value, _word(mask)])
    if (mask & ~(mask << 1)).bit_count() <= _MOST_RUNS_BY_SHIFTS:
        return emit(builder, [deposit_by_shifts(Expression("index", 0), mask)], {"index": [value]})[0]
    total = I64(0)
    for shift in range(0, mask.bit_count(), 8):
        entries = llvm.ArrayType(I64, 256)([deposit_by_shifts(byte << shift, mask) for byte in range(256)])
        table = cgutils.global_constant(builder, builder.module.get_unique_name("deposits"), entries)
        byte = builder.and_(builder.lshr(value, I64(shift)), I64(255))
        total = builder.add(total, builder.load(builder.gep(table, [I64(0), byte], inbounds=True)))
    return total
