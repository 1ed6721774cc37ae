"""CuPy's three kinds of kernel, as they are made and launched."""

import ast
import re
from dataclasses import replace

from layoutevo.script.flow import indexing
from layoutevo.script.flow.facts import Facts
from layoutevo.script.flow.values import (
    NONE,
    Argument,
    Call,
    Container,
    Elements,
    Kind,
    Library,
    Options,
    Values,
    are_arrays,
    arrays_among,
    constant_of,
    is_scalar,
)

RAW_KERNEL, _MODULE, _ELEMENTWISE = "cupy.<raw kernel>", "cupy.<module>", "cupy.<elementwise kernel>"
JIT = "cupyx.jit.rawkernel"
_LIKE_NUMBAS = {"range": "builtins.range"}
_SEES_MEMORY = re.compile(
    r"(^|[^\w\]&\s])\s*&(?!&)|&\s*[)>]|addressof|\breturn\s*&|_ind\b(?!\.size\b)|_raw_|#\s*(include|define)"
)
"""An address, a cast to a reference, the shape of the loop, or code that could hide either."""


def as_numba_would_say(name: str) -> str:
    """`cupyx.jit` has much of what `numba.cuda` has, and its kernels too see arrays only by their indices."""
    if not name.startswith("cupyx.jit.") or name == JIT:
        return name
    short = name.removeprefix("cupyx.jit.")
    return _LIKE_NUMBAS.get(short, f"numba.cuda.{short.replace('atomic_', 'atomic.')}")


def call_of(facts: Facts, call: Call, function: Library) -> Values | None:
    """None for a call that neither makes nor launches such a kernel, or that is not followed."""
    if call.spreads:
        return None
    if function.name == RAW_KERNEL:
        return _launched(facts, call, function)
    if function.name == _ELEMENTWISE:
        return _applied(facts, call, len(function.options.cores.split(",")))
    if arrays_among(facts.within(call.values)):
        return None
    if function.name in ("cupy.RawKernel", f"{_MODULE}.get_function"):
        return {Library(RAW_KERNEL, site=call.node)}
    if function.name == "cupy.ElementwiseKernel":
        return _elementwise_kernel(call)
    return {Library(_MODULE)} if function.name == "cupy.RawModule" else None


def launch_arguments(facts: Facts, call: Call) -> Call | None:
    """Those in the tuple of `kernel(grid, block, args)`."""
    given = [*call.positional[2:3], *filter(None, [call.keywords.get("args")])]
    if call.spreads or len(given) != 1 or len(given[0].values) != 1:
        return None
    (node, (holder,)), items = given[0], getattr(given[0].node, "elts", None)
    if items is not None and not any(isinstance(one, ast.Starred) for one in items):
        return Call(call.node, [Argument(one, facts.values[one]) for one in items], {})
    if isinstance(holder, Container) and holder.kind is Kind.TUPLE and holder.length:
        return Call(
            call.node, [Argument(None, facts.load(node, holder, n)) for n in range(holder.length)], {}
        )
    return None


def _launched(facts: Facts, call: Call, kernel: Library) -> Values | None:
    """Its arguments are bound by their positions."""
    if not (passed := launch_arguments(facts, call)) or not indexing.holds_only_numbers(facts, passed.values):
        return None
    facts.bindings[call.node, kernel] = {str(n): one for n, one in enumerate(passed.positional)}
    facts.depends_on_order(call.node, passed.values, "a RawKernel works out the offsets itself")
    facts.write(call.node, passed.values)
    return {NONE}


def _elementwise_kernel(call: Call) -> Values | None:
    """A `raw` argument is blind to its order too, as long as it is only indexed."""
    words = ("in_params", "out_params", "operation")
    texts = [constant_of(call.given(n, word)) for n, word in enumerate(words)]
    others = [constant_of(one.values) for word, one in call.keywords.items() if word not in (*words, "name")]
    if len(call.positional) > len(words) + 1 or not all(isinstance(one, str) for one in (*texts, *others)):
        return None
    inputs, outputs, code = texts[0], texts[1], "\n".join([texts[2], *others])
    raw = re.findall(r"\braw\s+\w+\s+(\w+)", f"{inputs},{outputs}")
    if _SEES_MEMORY.search(code) or any(
        re.search(rf"\b{one}\b(?!\s*\[|\.(size|shape)\()", code) for one in raw
    ):
        return None
    return {Library(_ELEMENTWISE, Options(cores=inputs))} if "," not in outputs else None


def _applied(facts: Facts, call: Call, inputs: int) -> Values | None:
    if call.keywords.keys() - {"size"} or not all(is_scalar(one) or are_arrays({one}) for one in call.values):
        return None
    facts.write(call.node, call.values)  # its code may assign to any of them
    if outputs := call.positional[inputs:]:
        return outputs[0].values
    made = indexing.new_array(call.node, None, library="cupy", elements=Elements.NUMBERS)
    return {replace(one, is_reordered=facts.is_reordered(call.values)) for one in made}
