"""Loop nests drawn from a seed, with and without dependences between the turns of their outer loop.

The outer loop counts `i` and the inner ones `j`. `A`, `B` and `C` have both axes, `v` and `by_i` the outer
one, and `w` and `by_j` the inner one. No index leaves its array.
"""

import random
from dataclasses import dataclass
from textwrap import indent

import numpy as np

HAZARDS = ("neighbours", "index arrays", "carried scalars", "shared rows", "early exits", "exceptions")
HEAD = """\
import math

import numpy as np
from numba import njit, prange


@njit
def clipped(x, limit):
    if x > limit:
        return limit
    return x * 0.5


@njit
def bump(row, at, by):
    row[at] += by


@njit({options})
def kernel(A, B, C, v, w, by_i, by_j, n, c):
    s, k, m = 0.5, 0, len(w)
    row = np.zeros(m)
"""
_STARTS = ("0", "0", "1", "1", "2", "n // 4 + 1")


@dataclass(frozen=True)
class Nest:
    text: str
    hazards: tuple[str, ...]
    is_parallel: bool
    is_transposed: bool


def draw_nest(seed: int) -> Nest:
    return _Drawing(seed).nest()


class _Drawing:
    def __init__(self, seed: int) -> None:
        self.rng = rng = random.Random(seed)
        self.is_parallel, self.is_transposed = rng.random() < 0.1, rng.random() < 0.4
        self.hazards = () if self.is_parallel else tuple(rng.sample(HAZARDS, rng.choice([0, 1, 1, 1, 2, 2])))
        self.written = rng.choice(["A", "A", "AB", "B"])
        self.counter: str | None = None

    def pick(self, *choices):
        """One of them, which is called if it is a function."""
        chosen = self.rng.choice(choices)
        return chosen() if callable(chosen) else chosen

    def risks(self, hazard: str, chance: float = 0.3) -> bool:
        return hazard in self.hazards and self.rng.random() < chance

    def outer_index(self, array: str, is_store: bool) -> str:
        if self.risks("index arrays", 0.2):
            return "by_i[i]"
        if self.risks("neighbours"):
            return self.pick("i - 1", "i + 1", "i - 2", "len(v) - 1 - i", "i // 2", "-i", "0")
        is_free = not is_store and array not in self.written + "v"
        return self.pick("i", "i", "i - 1", "i + 1", "by_i[i]") if is_free and not self.is_parallel else "i"

    def inner_index(self) -> str:
        if not (j := self.counter):
            return self.pick("0", "1", "-1", "m - 2")
        return f"by_j[{j}]" if self.risks("index arrays") else self.pick(j, j, j, j, f"{j} - 1", f"{j} + 1")

    def at(self, array: str, inner: str = "", is_store: bool = False) -> str:
        indices = [self.outer_index(array, is_store), inner or self.inner_index()]
        return f"{array}[{', '.join(indices[:: -1 if self.is_transposed else 1])}]"

    def target(self) -> str:
        if self.risks("shared rows"):
            return f"{self.pick('row', 'row', 'w')}[{self.inner_index()}]"
        if self.risks("carried scalars"):
            return "s"
        element = self.at(self.pick(*self.written), is_store=True)
        return self.pick(element, element, element, "x", "y", f"v[{self.outer_index('v', True)}]")

    def leaf(self) -> str:
        if self.risks("shared rows", 0.2):
            return f"row[{self.inner_index()}]"
        if self.risks("carried scalars", 0.15):
            return self.pick("s", "k")
        return self.pick(
            *[lambda: self.at(self.pick(*"ABC"))] * 5,
            *("x", "x", "y", "c", "0.25", "np.float32(0.3)", "float(i)"),
            lambda: f"w[{self.inner_index()}]",
            lambda: f"v[{self.outer_index('v', False)}]",
        )

    def value(self, depth: int = 2) -> str:
        if not depth or self.rng.random() < 0.15:
            return self.leaf()
        a, b = self.value(depth - 1), self.value(depth - 1)
        if self.risks("exceptions", 0.2):
            return self.pick(f"{a} / {self.at('C')}", f"{a} / (i - n)", f"{a} / c", f"({a} % {self.at('B')})")
        return self.pick(
            *[f"({a} + {b})", f"({a} - {b})", f"{a} * {b}"] * 3,
            *(f"max({a}, {b})", f"min({a}, {b})", f"abs({a})", f"math.sqrt(abs({a}))", f"{a} / 3"),
            *(f"clipped({a}, {b})", lambda: f"({a} if {self.test()} else {b})"),
        )

    def test(self) -> str:
        data = f"{self.leaf()} {self.pick('<', '>', '>=')} {self.pick('0', '0.5', self.leaf)}"
        counted = self.pick("i % 3 == 0", "i < n", "n > 3", f"{self.counter or 'i'} > 2")
        return self.pick(data, data, counted, f"{counted} and {data}", f"{data} or {counted}")

    def statement(self, depth: int) -> str:
        if self.risks("early exits", 0.2):
            return f"if {self.test()}:\n    " + self.pick("continue", "continue", "break", "return s, k")
        if self.risks("exceptions", 0.15):
            test = f"{self.at(self.pick(*'ABC'))} > 2.2"
            return self.pick(f"if {test}:\n    raise ValueError('too large')", f"assert not {test}")
        if self.risks("carried scalars", 0.1):
            return "k += 1"
        kind = self.rng.random() if depth else 0
        if kind < 0.6:
            return f"{self.target()} {self.pick('=', '=', '+=', '-=')} {self.value()}"
        if kind < 0.65:
            return self.pick("x, y = y, x", f"x, y = {self.value(1)}, x")
        if kind < 0.85:
            other = self.pick("", lambda: f"\nelse:\n{self.block(depth - 1, 1)}")
            return f"if {self.test()}:\n{self.block(depth - 1, 2)}{other}"
        if kind < 0.9:
            turn = f"    left -= 1\n    x = x * 0.5 + {self.leaf()}"
            return f"left = 3\nwhile left > 0 and ({self.test()}):\n{turn}"
        return self.window() if self.is_parallel else self.pick(self.window, self.slices, self.slices)

    def block(self, depth: int, most: int) -> str:
        return indent("\n".join(self.statement(depth) for _ in range(self.rng.randint(1, most))), "    ")

    def window(self) -> str:
        array = self.pick("C", "C", "B" if "neighbours" in self.hazards else "C")
        element = f"{array}[{', '.join(['near', self.inner_index()][:: -1 if self.is_transposed else 1])}]"
        return f"for near in range(max(i - 2, 0), min(i + 3, len(v))):\n    y += {element} * 0.5"

    def slices(self) -> str:
        j, ours = self.counter or "1", self.pick(*self.written)
        part = self.pick(":", "1:", ":-1", f"{j} - 1 : {j} + 2", f":{j} + 1")
        reduction = self.pick("sum", "max", "min", "mean", "nansum", "argmax", "argmin")
        return self.pick(
            f"x = np.{reduction}({self.at(self.pick(*'ABC'), part)})",
            f"y += ({self.at('C', part)} * w[{part}]).sum()",
            f"{self.at(ours, part, True)} {self.pick('=', '+=')} {self.at('C', part)} * {self.leaf()}",
            f"bump({self.at(ours, ':', True)}, {j}, {self.leaf()})",
        )

    def inner_loop(self, body=None) -> str:
        turns = self.pick(*["1, m - 1"] * 4, "m - 2, 0, -1", "1, m - 1, 2", "1, min(i, m - 1)", "0, m - 1")
        self.counter = "j"
        text = f"for j in range({turns}):\n{body() if body else self.block(2, 3)}"
        self.counter = None
        return text

    def scratch(self) -> str:
        """A row that each turn fills and reads again: its own, or the one that all turns share."""
        is_shared = "shared rows" in self.hazards
        name = "row" if is_shared else "own"
        made = "" if is_shared else "own = np.zeros(m)\n"
        filled = f"for j in range({self.pick('0', '0', '1')}, m):\n    {name}[j] = {self.at('C', 'j')} + x\n"
        target = self.written[0]
        return (
            made
            + filled
            + self.inner_loop(
                lambda: f"    {self.at(target, 'j', True)} += {name}[{self.inner_index()}] * {self.leaf()}"
            )
        )

    def nest(self) -> Nest:
        parts = [f"x = {self.pick('0.0', 'v[i]', 'c')}", f"y = {self.pick('1.0', 'np.float32(1)', 'x')}"]
        parts += [self.statement(1) for _ in range(self.pick(0, 0, 1))]
        parts += [self.pick(*[self.inner_loop] * 4, self.scratch) for _ in range(self.pick(1, 1, 2))]
        parts += [f"v[{self.outer_index('v', True)}] = x + y"] * self.pick(0, 1)
        loop = "prange" if self.is_parallel else "range"
        turns = f"{self.pick(*_STARTS)}, {self.pick('len(v) - 1', 'len(v) - 1', 'min(n + 5, len(v) - 1)')}"
        text = f"for i in {loop}({turns}):\n" + indent("\n".join(parts), "    ")
        if self.rng.random() < 0.15:
            text = "for sweep in range(2):\n" + indent(text, "    ")
        options = "parallel=True" if self.is_parallel else self.pick("", "", "", 'error_model="numpy"')
        ending = self.pick("return s, k", "return s + row.sum(), k")
        text = HEAD.format(options=options) + indent(f"{text}\n{ending}\n", "    ")
        return Nest(text, self.hazards, self.is_parallel, self.is_transposed)


@dataclass(frozen=True)
class Inputs:
    """With a `shift`, `C` lies that many elements after the start of `A`, in the same memory."""

    outer: int
    inner: int
    seed: int
    has_zeros: bool = False
    shift: int | None = None

    def make(self, is_transposed: bool, order: str) -> tuple:
        rng, size = np.random.default_rng(self.seed), self.outer * self.inner
        shape = (self.outer, self.inner)[:: -1 if is_transposed else 1]
        memory = rng.standard_normal(3 * size)
        memory[rng.random(3 * size) < 0.03 * self.has_zeros] = 0
        starts = (0, size, 2 * size if self.shift is None else self.shift)
        A, B, C = (memory[start : start + size].reshape(shape, order=order) for start in starts)
        v, w = rng.standard_normal(self.outer), rng.standard_normal(self.inner)
        by_i, by_j = (rng.integers(-extent, extent, extent) for extent in (self.outer, self.inner))
        n = int(rng.integers(self.outer)) if self.has_zeros else 0
        return A, B.astype(np.float32), C, v, w, by_i, by_j, n, float(rng.integers(not self.has_zeros, 3))
