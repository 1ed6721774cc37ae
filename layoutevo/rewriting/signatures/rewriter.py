"""Which signatures a kernel and its helpers gain."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from numba import types
from numba.core.errors import NumbaError

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources
from layoutevo.packed.clones import Clones, full_arguments
from layoutevo.program.fingerprint import Reach, declared_signatures
from layoutevo.program.obstacle import Obstacle
from layoutevo.program.rewrite import Rewrite, RewriteKind, Rewrites
from layoutevo.rewriting.interface import Allele, Rewriter, Survey
from layoutevo.rewriting.signatures.safety import line_of, refuse_visible_orders
from layoutevo.rewriting.signatures.text import AS_DECLARED, add_signatures, with_orders

_HOPE = 2.0  # a loop that gets vectors gains up to 6 times, and any other next to nothing


class SignatureRewriter(Rewriter):
    """A helper may see contiguous arrays only once its caller does, so one rewrite serves all of a call.

    Each fact has a function's name and its *orders*: a letter for each parameter, as in `blend CC-`.
    """

    def survey(self, kernel: Any, values: Mapping[str, Any], typed: Any) -> Survey:
        found, obstacles = {}, []
        for dispatcher, orders in _hidden_orders(kernel, values):
            try:
                _added(dispatcher, orders, Sources())
                found[dispatcher] = orders
            except NoEdit as error:
                obstacles.append(Obstacle(error.reason, error.line))
        if not found:
            return Survey(obstacles=tuple(obstacles))
        names = " and ".join(one.__name__ for one in found)
        rewrite = Rewrite(
            RewriteKind.SIGNATURE,
            _name(kernel),
            "contiguous",
            tuple(f"{_name(one)} {orders}" for one, orders in found.items()),
            f"{names} {'get' if len(found) > 1 else 'gets'} a signature for contiguous arrays as well",
            line_of(next(iter(found))),
        )
        return Survey((Allele(rewrite, _HOPE),), tuple(obstacles))

    def edit(self, kernels: Sequence[Any], rewrites: Rewrites, sources: Sources) -> None:
        for dispatcher, orders in _wanted(kernels, rewrites):
            added = _added(dispatcher, orders, sources)
            add_signatures(Function(dispatcher, sources), added)
            sources.signatures[dispatcher] = [*declared_signatures(dispatcher), *added]

    def build(self, kernel: Any, rewrites: Rewrites) -> Any:
        clones = Clones(kernel)
        for clone, orders in [*_wanted([clones.root], rewrites)]:
            clone.declared = [*clone.declared, *_added(clone, orders, Sources())]
        return clones.root


def _name(dispatcher: Any) -> str:
    return dispatcher.py_func.__qualname__


def _hiding(kernel: Any) -> list[Any]:
    """The functions in its reach that declare an array of any strides."""
    return [
        one
        for one in Reach(kernel).dispatchers
        if hasattr(one, "get_function_type")  # a ufunc's loops are chosen by their elements alone
        if any(_takes_any_strides(kind) for signature in declared_signatures(one) for kind in signature.args)
    ]


def _takes_any_strides(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.layout == "A"


def _hidden_orders(kernel: Any, values: Mapping[str, Any]) -> Iterator[tuple[Any, str]]:
    """Helpers' arguments are found by compiling with no signatures. The most contiguous call counts."""
    hiding, clones = _hiding(kernel), Clones(kernel)
    arguments = full_arguments(kernel, values)
    calls = {kernel: [tuple(map(clones.root.typeof_argument, arguments))]} if hiding else {}
    if {*hiding} - {kernel}:
        reached = [one for one in Reach(clones.root).dispatchers if hasattr(one, "original")]
        for clone in reached:
            clone.declared = ()
        with suppress(NumbaError):  # it needs the casts that its signatures make
            clones.compile(arguments)
        calls = {clone.original: [*clone.overloads] for clone in reached} | calls
    for dispatcher in hiding:
        every = [_orders(dispatcher, kinds) for kinds in calls.get(dispatcher, ())]
        if (best := min(every, key=lambda one: one.count(AS_DECLARED), default="")).strip(AS_DECLARED):
            yield dispatcher, best


def _orders(dispatcher: Any, kinds: Sequence[Any]) -> str:
    chosen = dispatcher.typingctx.resolve_overload(dispatcher, declared_signatures(dispatcher), kinds, {})
    return "".join(
        kind.layout if _takes_any_strides(declared) and kind.layout != "A" else AS_DECLARED
        for kind, declared in zip(kinds, chosen.args if chosen else ())
    )


def _wanted(kernels: Sequence[Any], rewrites: Rewrites) -> Iterator[tuple[Any, str]]:
    """Two sets of orders for one function could fit a call equally well, so the more contiguous counts."""
    facts = [fact.split() for rewrite in rewrites for fact in rewrite.facts]
    by_name = dict(sorted(facts, key=lambda fact: -fact[1].count(AS_DECLARED)))
    for dispatcher in dict.fromkeys(one for kernel in kernels for one in _hiding(kernel)):
        if orders := by_name.get(_name(dispatcher)):
            yield dispatcher, orders


def _added(dispatcher: Any, orders: str, sources: Sources) -> dict[Any, Any]:
    """Each new signature, with the declared one that it is made of. Raises `NoEdit`.

    numba takes the signature that needs the fewest conversions. All that could take such arrays get a
    contiguous form, which saves each the same number. So any call keeps its types, and no new tie arises.
    """
    changed = {n: order for n, order in enumerate(orders) if order != AS_DECLARED}
    declared = [one for one in declared_signatures(dispatcher) if len(one.args) == len(orders)]
    added = {}
    for old in declared:
        arrays = {n: old.args[n] for n in changed}
        if not all(map(_takes_any_strides, arrays.values())):
            continue
        exact = {n: kind.copy(layout=changed[n], readonly=False) for n, kind in arrays.items()}
        for other in declared:
            is_rival = all(dispatcher.typingctx.can_convert(exact[n], other.args[n]) for n in changed)
            if is_rival and any(other.args[n] != arrays[n] for n in changed):
                reason = f"another signature of {dispatcher.__name__} would tie with a contiguous one"
                raise NoEdit(reason, line_of(dispatcher))
        added[with_orders(old, orders)] = old
        if not any(kind.mutable for kind in arrays.values()):  # a writable array converts to both alike
            added[old.replace(args=tuple(exact.get(n, kind) for n, kind in enumerate(old.args)))] = old
    if not added:
        raise NoEdit(f"the signatures of {dispatcher.__name__} have changed", line_of(dispatcher))
    refuse_visible_orders(dispatcher, orders, sources)
    return added
