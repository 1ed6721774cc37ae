"""The loops of a kernel as genes: which are worth running in lanes, and writing those that were chosen."""

import ast
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from numba import types
from numba.core import ir

from layoutevo.handover.edit import NoEdit
from layoutevo.handover.functions import Function, Sources
from layoutevo.handover.source import PythonSource
from layoutevo.layout import Plan
from layoutevo.program.fingerprint import Reach
from layoutevo.program.guards import is_has_types
from layoutevo.program.obstacle import Obstacle, ObstacleKind
from layoutevo.program.rewrite import Rewrite, RewriteKind, Rewrites
from layoutevo.rewriting.interface import Allele, Outlook, Rewriter, Survey
from layoutevo.rewriting.loops.body import Kinds, kind_from, spelled
from layoutevo.rewriting.loops.forms import Form, forms_of
from layoutevo.rewriting.loops.lanes import Style, Way, lanes_of
from layoutevo.rewriting.loops.nest import Nest, loops_of
from layoutevo.rewriting.loops.sizes import Sizes, Visit
from layoutevo.rewriting.loops.syntax import found
from layoutevo.rewriting.loops.writing import Support, Writer

_LEAST_WORK = 200_000  # operations; a shorter call takes about as long as entering the lanes from Python
_LEAST_SHARE = 0.1  # of a call's work, for a loop to be looked at
_LEAST_HOPE = 1.15  # each form costs a compilation, and the estimate is rough
_MOST_GAIN = 24  # ever larger estimates approach this, since memory mostly allows no more
_FORMS_OF_A_NEST = 4
_MOST_LOOPS = 12


class LoopRewriter(Rewriter):
    def survey(self, kernel: Any, values: Mapping[str, Any], typed: Any) -> Survey:
        sources = Sources()
        sizes = Sizes(kernel, values, sources)
        hot = [
            one for one in sizes.visits.values() if one.work >= max(_LEAST_SHARE * sizes.work, _LEAST_WORK)
        ]
        if not hot or _has_lanes(kernel):
            return Survey()
        offers, refused = list[tuple[float, Visit, Form, dict[str, str]]](), dict[ast.For, NoEdit]()
        for visit in sorted(hot, key=lambda one: -one.work)[:_MOST_LOOPS]:
            try:
                for form, kinds in _forms(kernel, visit, typed, sources):
                    offers.append((_hope(form, visit.work / sizes.work, form.follows), visit, form, kinds))
            except NoEdit as error:
                refused[visit.loop] = error
        nests: dict[ast.For, list[Allele]] = {}
        for hope, visit, form, kinds in sorted(offers, key=lambda offer: -offer[0]):
            if hope >= _LEAST_HOPE:
                best = next((one for one in nests if _overlap(one, visit.loop)), visit.loop)
                site = f"{visit.function.name}:{loops_of(visit.function).index(best)}"
                outlook = Outlook(form.walked, partial(_hope, form, visit.work / sizes.work))
                allele = Allele(_rewrite(site, visit, form, kinds), hope, form.follows, outlook=outlook)
                nests.setdefault(best, []).append(allele)
        obstacles = {
            error.line: Obstacle(error.reason, error.line, kind=ObstacleKind.SOURCE)
            for loop, error in reversed(refused.items())
            if found(loop.body, ast.For | ast.While) and not any(_overlap(loop, one) for one in nests)
        }
        alleles = [one for alleles in nests.values() for one in alleles[:_FORMS_OF_A_NEST]]
        return Survey(tuple(alleles), tuple(reversed(obstacles.values())))

    def edit(self, kernels: Sequence[Any], rewrites: Rewrites, sources: Sources) -> None:
        chosen: dict[ast.For, tuple[Nest, dict[str, str]]] = {}
        for rewrite in rewrites:
            facts = dict(one.split("=", 1) for one in rewrite.facts)
            for kernel, function in _named(kernels, rewrite.site.rpartition(":")[0], sources):
                loops = loops_of(function)[int(facts["loop"]) :]
                if not loops or ast.unparse(loops[0].target) != facts["counter"]:
                    raise function.obstacle(function.node, f"the loops of {function.name} have changed")
                chosen[loops[0]] = _nest(kernel, function, loops[0], sources), facts
        supports: dict[PythonSource, Support] = {}
        for loop, (nest, facts) in sorted(chosen.items(), key=lambda pair: pair[1][0].function.node.lineno):
            if any(loop in found(other.body, ast.For) for other in chosen):
                continue
            if (source := nest.function.source) not in supports:
                supports[source] = Support(source)
                supports[source].write(nest.function)
            style = Style(Way(facts["way"]), tuple(facts["staged"].split()))
            lanes = lanes_of(nest, _recorded(facts), sources, style)
            Writer(lanes, int(facts["width"]), supports[source]).write()
        for support in supports.values():
            support.add_imports()


def _hope(form: Form, share: float, plan: Plan) -> float:
    """For a call that has this share of its work in the form's loop."""
    left = 1 / _MOST_GAIN + (1 - 1 / _MOST_GAIN) / form.gain_with(plan)
    return 1 / (1 - share + share * left)


def _has_lanes(kernel: Any) -> bool:
    return any(is_has_types(template.key) for template in Reach(kernel).templates)


def _overlap(first: ast.For, second: ast.For) -> bool:
    return first in found(second, ast.For) or second in found(first, ast.For)


def _named(kernels: Sequence[Any], name: str, sources: Sources) -> Iterator[tuple[Any, Function]]:
    for kernel in kernels:
        for dispatcher in Reach(kernel).dispatchers:
            if dispatcher.py_func.__code__.co_name == name:
                yield kernel, Function(dispatcher, sources)


def _nest(kernel: Any, function: Function, loop: ast.For, sources: Sources) -> Nest:
    others = [one for one in Reach(kernel).dispatchers if one is not function.dispatcher]
    return Nest(function, loop, [one for one in others if function.dispatcher in Reach(one).dispatchers])


def _forms(kernel: Any, visit: Visit, typed: Any, sources: Sources) -> Iterator[tuple[Form, dict[str, str]]]:
    """Each with the types that its proof relies on."""
    if visit.loop not in loops_of(visit.function):
        return
    nest, compiled, asked = _nest(kernel, visit.function, visit.loop, sources), _compiled(visit, typed), {}

    def kinds(text: str) -> Any:
        kind = compiled(text)
        asked[text] = spelled(kind) + getattr(kind, "layout", "") if kind else ""
        return kind_from(asked[text])

    for form in forms_of(partial(lanes_of, nest, kinds, sources), visit.values):
        yield form, {text: kind for text, kind in asked.items() if kind_from(kind)}


def _compiled(visit: Visit, typed: Any) -> Kinds:
    """The types that numba found. One that is mistaken costs only the gain, since the edit tests them all."""
    code, loop = visit.function.dispatcher.py_func.__code__, visit.loop
    results = [one for one in typed.compiled() if one.type_annotation.func_id.code is code]
    if not results:
        raise visit.function.obstacle(
            loop, f"{visit.function.name} is compiled only as a part of its callers"
        )
    annotation, versions = results[-1].type_annotation, defaultdict(list)
    lines = {
        one.target.name: one.loc.line
        for block in annotation.blocks.values()
        for one in block.find_insts(ir.Assign)
    }
    for variable in annotation.typemap:
        if (lines.get(variable) or 0) <= (loop.end_lineno or 0):
            versions[variable.removeprefix("arg.").partition(".")[0]].append(variable)

    def lateness(variable: str) -> tuple[bool, int]:
        line = lines.get(variable) or 0
        return line <= loop.lineno, line

    def kinds(text: str) -> Any:
        variable, _, member = text.partition(".")
        kind = annotation.typemap[max(versions[variable], key=lateness)] if versions[variable] else None
        if isinstance(kind, types.Omitted):
            kind = typed.root.typingctx.resolve_value_type(kind.value)
        if member:
            return dict(zip(getattr(kind, "fields", ()), getattr(kind, "types", ()))).get(member)
        return kind and types.unliteral(kind)

    return kinds


def _recorded(facts: Mapping[str, str]) -> Kinds:
    return lambda text: kind_from(facts.get(f"type {text}", ""))


def _rewrite(site: str, visit: Visit, form: Form, kinds: Mapping[str, str]) -> Rewrite:
    counter, number = ast.unparse(visit.loop.target), loops_of(visit.function).index(visit.loop)
    way, staged = form.style
    facts = {"loop": number, "counter": counter, "width": form.width, "way": way, "staged": " ".join(staged)}
    facts |= {f"type {text}": kind for text, kind in sorted(kinds.items())}
    words = f"the loop over {counter} runs innermost" + f", in lanes of {form.width}" * bool(form.width)
    words += f", on copies of {' and '.join(staged)}" * bool(staged)
    words += " that are the arrays' tiles" * (way == Way.IN_TILES)
    words += ", and the threads share out another loop" * (way == Way.SHARED_OUT)
    value = f"{counter} in lanes of {form.width}" if form.width else f"{counter} innermost"
    if way == Way.IN_ORDER:
        value, words = (
            f"{counter} written out",
            f"the slices in the loop over {counter} are written out as loops",
        )
    line = visit.function.line_of(visit.loop)
    return Rewrite(RewriteKind.LOOPS, site, value, tuple(f"{k}={v}" for k, v in facts.items()), words, line)
