"""What the compiled code of a loop, and the counts of its blocks, say about its speed."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from numba.core.controlflow import CFGraph

from layoutevo.backends.numba_cpu.probing.llvm_text import Block, Function, Instruction
from layoutevo.diagnosis import Hindrance, Loop

# In cycles, on a typical core of the last ten years. Other instructions take one.
_LATENCY = {"fadd": 3, "fsub": 3, "fmul": 3.5, "fdiv": 13, "fcmp": 2, "mul": 3, "load": 5, "call": 3}
_LATENCY |= dict.fromkeys(("sdiv", "udiv", "srem", "urem"), 14)
_LATENCY |= dict.fromkeys(("fpext", "fptrunc", "sitofp", "uitofp", "fptosi", "fptoui"), 4)
_FREE = ("phi", "getelementptr", "bitcast", "freeze", "trunc", "zext", "inttoptr", "ptrtoint")
_LATENCY |= dict.fromkeys(_FREE, 0)
_ROOT, _LIBRARY_CALL, _THROUGH_MEMORY = 16, 40, 7
_ISSUING, _DIVIDING, _WRONG_GUESS = 0.25, 5, 30  # among other instructions; and a mispredicted branch
_SHORTEST_CHAIN = 3  # a counter's is shorter
_FEW_TURNS = 12  # vectors do not pay for these, and the core overlaps one start's chain with the next
_USUAL = 0.25  # of a loop's turns; a block that runs less often is left out of its chains
_WORK = ("load", "store", "fadd", "fsub", "fmul", "fdiv")
_DIVISIONS = ("fdiv", "frem", "sdiv", "udiv", "srem", "urem")
_CASTS = ("fpext", "sitofp", "uitofp", "sext", "zext", "freeze")
_LOGIC = ("and", "or", "xor", "select", "freeze")
_VECTOR_LOOP = "vector.body"  # LLVM's name
_VECTOR = re.compile(r"<(vscale x )?\d+ x ")
_IS_ZERO = re.compile(r"cmp [a-z ]*(eq|ne) \w+ \S+, 0(\.0+e\+00)?(,|$)")
_IS_NEGATIVE = re.compile(r"icmp slt [^,]*i64>? \S+, (0|zeroinitializer)(,|$)|ashr i64 \S+, 63(,|$)")
_GATHER = re.compile(r"@llvm\.masked\.(gather|scatter)")
_OF_ADDRESSES = (Hindrance.UNKNOWN_STRIDES, Hindrance.NEGATIVE_INDEX)
_STEP = re.compile(r"= add [a-z ]*i64 \S+, -?(\d+)")
_MAY_REORDER = re.compile(r"\b(fast|reassoc)\b")


@dataclass(eq=False)
class CompiledLoop:
    """`blocks` are those that ran, in the order of a turn, with the header first."""

    blocks: list[Block]
    has_inner_loops: bool

    def facts(self, carried: Collection[tuple[str, str]], has_unknown_strides: bool) -> Loop:
        """`carried` pairs the line of a load with that of a store which it usually waits for."""
        work = [(block.count, one) for block in self.blocks for one in block.instructions]
        wide = [n * (1 if _VECTOR.search(one.text) else -1) for n, one in work if one.opcode in _WORK]
        gathers = self.is_widened and any(map(self._gathers, self._usual))
        is_vector = sum(wide) > 0 and not (gathers or self.has_inner_loops)
        in_registers = [*self._chains_in_registers()]
        chains = [(cycles, self._turns) for cycles, _ in in_registers]
        chains += self._chains_in_memory(carried, {name for _, on in in_registers for name in on})
        chain = max([cycles * turns for cycles, turns in chains], default=0)
        turns = self._unrolling * self._turns / self._starts
        is_short = turns < _FEW_TURNS and not is_vector
        is_sum = any(self._is_ordered_sum(on) for _, on in in_registers)
        has_vector_form = any(
            block.label.startswith(_VECTOR_LOOP) and self._lines_of(block) & self._lines
            for block in self._function.blocks.values()
        )
        calls = [one.callee for one in self._usual if one.callee]
        found = {
            Hindrance.ZERO_DIVISOR: self._tests_a_divisor(),
            Hindrance.CALL: bool(calls),
            Hindrance.FLAT_INDEX: has_unknown_strides and any(one.opcode == "urem" for one in self._usual),
            Hindrance.INNER_LOOP: self.has_inner_loops,
            Hindrance.SHORT: is_short and not self.has_inner_loops,
            Hindrance.OVERLAP: has_vector_form
            and not (is_short or self.has_inner_loops or has_unknown_strides),
            Hindrance.EARLY_EXIT: self._can_end_early() and not self._tests_a_divisor() and not calls,
            Hindrance.SUM_ORDER: is_sum,
            Hindrance.CARRIED: chain > 0 and not is_sum,
            Hindrance.UNKNOWN_STRIDES: has_unknown_strides,
            Hindrance.NEGATIVE_INDEX: any(map(self._wraps_a_counter, self._usual)),
            Hindrance.BRANCHES: any(0.05 < block.count / self._turns < 0.95 for block in self.blocks),
        }
        possible = () if is_vector else _OF_ADDRESSES if gathers else found
        if found[Hindrance.FLAT_INDEX]:
            found[Hindrance.UNKNOWN_STRIDES] = False
        hindrances = tuple(kind for kind in possible if found[kind])
        issuing = sum(
            n * (_DIVIDING if one.opcode in _DIVISIONS else _ISSUING)
            for n, one in work
            if one.opcode not in _FREE
        )
        guessing, is_numbas = _WRONG_GUESS * self._rarer_ways, not any(self._lines)
        return Loop(
            is_vector, gathers, hindrances, turns, chain * (not is_short), guessing, issuing, is_numbas
        )

    @property
    def _rarer_ways(self) -> float:
        """How often a branch within a turn goes its less usual way."""
        forks = [one for one in self.blocks if len(one.successors) == 2]
        least = (
            (fork.count, min(one.count for one in fork.successors))
            for fork in forks
            if {*fork.successors} <= {*self.blocks}
        )
        return sum(max(min(taken, count - taken), 0) for count, taken in least)

    @property
    def is_widened(self) -> bool:
        return self.blocks[0].label.startswith(_VECTOR_LOOP)

    @property
    def _function(self) -> Function:
        return self.blocks[0].function

    @property
    def _turns(self) -> float:
        return self.blocks[0].count

    @cached_property
    def _starts(self) -> float:
        before = [b for b in self._function.blocks.values() if self.blocks[0] in b.successors]
        return min(sum(b.count for b in before if b not in self.blocks), self._turns) or self._turns

    @property
    def _unrolling(self) -> int:
        """The turns of the source in one of the compiled loop: the least step of its counters."""
        phis = [one for one in self.blocks[0].instructions if one.opcode == "phi"]
        nexts = [(phi, self._function.values.get(name)) for phi in phis for name in phi.operands]
        steps = [_STEP.search(one.text) for phi, one in nexts if one and one.operands == [phi.name]]
        return min([int(step[1]) for step in steps if step], default=1)

    @cached_property
    def _usual(self) -> list[Instruction]:
        return [one for b in self.blocks if b.count >= _USUAL * self._turns for one in b.instructions]

    @cached_property
    def _exits(self) -> list[Instruction]:
        """The branches out of it. One to a block that never ran may lead back into the loop."""

        def leaves(block: Block) -> bool:
            seen, waiting = {block}, [block]
            while waiting and seen.isdisjoint(self.blocks):
                after = {one for last in waiting if not last.count for one in last.successors} - seen
                seen, waiting = seen | after, [*after]
            return seen.isdisjoint(self.blocks)

        return [block.instructions[-1] for block in self.blocks if any(map(leaves, block.successors))]

    @cached_property
    def _lines(self) -> set[str]:
        return {line for block in self.blocks for line in self._lines_of(block)}

    @staticmethod
    def _lines_of(block: Block) -> set[str]:
        return {one.line for one in block.instructions if one.opcode in _WORK}

    def _sources(self, names: list[str], through: Collection[str]) -> set[str]:
        """These values, and those that they are made of by such instructions."""
        found, values = set[str](), self._function.values
        while names := [name for name in names if name not in found]:
            found.update(names)
            makers = [values[name] for name in names if name in values]
            names = [name for one in makers if one.opcode in through for name in one.operands]
        return found

    def _tests_a_divisor(self) -> bool:
        """LLVM may have moved the division or the comparison out of the loop, and left the branch."""
        values = self._function.values
        divided = [one.operands[-1] for one in values.values() if one.opcode in _DIVISIONS and one.operands]
        conditions = self._sources([one.operands[0] for one in self._exits if one.operands], _LOGIC)
        tests = [values[name] for name in conditions if name in values and _IS_ZERO.search(values[name].text)]
        tested = self._sources([name for one in tests for name in one.operands], _CASTS)
        return len(self._exits) > 1 and bool(tested & self._sources(divided, _CASTS))

    def _gathers(self, one: Instruction) -> bool:
        """By an instruction for that, or by loading a vector's later elements singly."""
        is_later = one.opcode == "insertelement" and " poison," not in one.text
        makers = [self._function.values.get(name) for name in one.operands] if is_later else []
        return bool(_GATHER.search(one.text)) or any(made and made.opcode == "load" for made in makers)

    def _can_end_early(self) -> bool:
        values = self._function.values
        conditions = self._sources([name for one in self._exits for name in one.operands[:1]], _LOGIC)
        return len(self._exits) > 1 or any(values[one].opcode == "fcmp" for one in conditions & values.keys())

    def _wraps_a_counter(self, one: Instruction) -> bool:
        """An index that was loaded rules out vector loads in any case."""
        sources = self._sources(one.operands, ("add", "sub", "mul", "shl", "or", *_CASTS))
        is_counted = any(phi.name in sources for phi in self.blocks[0].instructions if phi.opcode == "phi")
        return is_counted and bool(_IS_NEGATIVE.search(one.text))

    def _is_ordered_sum(self, chain: set[str]) -> bool:
        steps = [one for one in self._usual if one.name in chain and one.opcode not in (*_FREE, "select")]
        return all(one.opcode in ("fadd", "fsub", "fpext", "fptrunc") for one in steps) and not any(
            _MAY_REORDER.search(one.text) for one in steps
        )

    def _delays(self, start: Instruction) -> dict[str, float]:
        """The cycles from an instruction's value to each that the same turn makes of it."""
        delays, header = {start.name: 0.0}, self.blocks[0].instructions
        for one in self._usual:
            before = [delays[name] for name in one.operands if name in delays]
            if before and one.name and not (one.opcode == "phi" and one in header):
                slow = _LIBRARY_CALL if one.callee else _ROOT if "@llvm.sqrt" in one.text else 0
                delays[one.name] = max(before) + (slow or _LATENCY.get(one.opcode, 1))
        return delays

    def _chains_in_registers(self) -> Iterator[tuple[float, set[str]]]:
        """The cycles of each, and the values on it."""
        for phi in (one for one in self.blocks[0].instructions if one.opcode == "phi"):
            delays = self._delays(phi)
            if (cycles := max([delays.get(name, 0) for name in phi.operands], default=0)) >= _SHORTEST_CHAIN:
                opcodes = {one.opcode for one in self._usual}
                yield cycles, self._sources(phi.operands, opcodes) & delays.keys()

    def _chains_in_memory(
        self, carried: Collection[tuple[str, str]], in_registers: set[str]
    ) -> Iterator[tuple[float, float]]:
        """The cycles of each, and how often it is passed. Which load on a line waits is not known."""
        for loading, storing in carried:
            stores = [
                (block.count, one.operands[0])
                for block in self.blocks
                for one in block.instructions
                if one.opcode == "store" and one.line == storing and len(one.operands) > 1
            ]
            loads = [one for one in self._usual if one.opcode == "load" and one.line == loading]
            paths = [own[value] for own in map(self._delays, loads) for _, value in stores if value in own]
            if paths and not any(value in in_registers for _, value in stores):
                yield min(paths) + _THROUGH_MEMORY, sum(count for count, _ in stores)


def innermost_loops(function: Function) -> dict[Block, CompiledLoop]:
    """For each block that ran in a loop."""
    ran, graph = [block for block in function.blocks.values() if block.count], CFGraph()
    numbers = {block: n for n, block in enumerate(ran)}
    for n in numbers.values():
        graph.add_node(n)
    for block, n in numbers.items():
        for after in (one for one in block.successors if one in numbers):
            graph.add_edge(n, numbers[after])
    graph.set_entry_point(0)
    graph.process()
    found, loops = dict[Block, CompiledLoop](), graph.loops()
    for loop in sorted(loops.values(), key=lambda one: -len(one.body)):
        order = [loop.header, *(n for n in graph.topo_order() if n in loop.body and n != loop.header)]
        compiled = CompiledLoop([ran[n] for n in order], len(loop.body & loops.keys()) > 1)
        found |= dict.fromkeys(compiled.blocks, compiled)
    return found
