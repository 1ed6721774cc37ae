"""The divisions that turn a flat index back into indices, run as the instructions that a GPU gets."""

import re

from hypothesis import given
from hypothesis import strategies as st

from layoutevo.backends.gpu.ptx.arithmetic import Lines, divided, exact_quotient
from layoutevo.layout.expression import INDEX, leaves

(VALUE,) = leaves(INDEX, 1)


def run(expressions, value, bits):
    """An interpreter for the few instructions in use, after the PTX manual."""
    lines, registers, modulus = Lines(), {"%in": value}, 1 << bits
    results = lines.computed(expressions, "%in", bits)
    operations = {
        "add.s": lambda a, b: a + b,
        "sub.s": lambda a, b: a - b,
        "mul.lo.s": lambda a, b: a * b,
        "mul.hi.u": lambda a, b: (a % modulus) * (b % modulus) >> bits,
        "shr.s": lambda a, b: a >> b,
        "shl.b": lambda a, b: a << b,
        "and.b": lambda a, b: a & b,
    }
    for name, target, *operands in re.findall(rf"([a-z.]+){bits}\s+(\S+), (\S+), (\S+);", str(lines)):
        result = operations[name](*(registers[one] if one[0] == "%" else int(one) for one in operands))
        registers[target] = (result + modulus // 2) % modulus - modulus // 2
    return [registers[one] for one in results]


@given(st.sampled_from([32, 64]), st.integers(2, 2**31 - 1), st.data())
def test_a_quotient_and_a_remainder(bits, divisor, data):
    largest = 2 ** (bits - 1) - 1
    for value in (data.draw(st.integers(0, largest)), largest, largest // divisor * divisor - 1):
        quotient, remainder = divided(VALUE, divisor, bits)
        assert run([quotient, remainder + 1], value, bits) == [value // divisor, value % divisor + 1]


@given(st.sampled_from([32, 64]), st.integers(2, 2**15), st.integers(-(2**15), 2**15))
def test_the_quotient_of_a_multiple(bits, divisor, quotient):
    assert run([exact_quotient(VALUE, divisor, bits)], quotient * divisor, bits) == [quotient]
