"""A drawn nest with one of the changes that its survey offers, beside the unedited kernel."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import numba
import numpy as np

from layoutevo.handover.edit import NoEdit
from layoutevo.packed.clones import Clones
from layoutevo.program.rewrite import Rewrite, RewriteKind
from layoutevo.rewriting import applying
from layoutevo.rewriting.loops import rewriter
from layoutevo.rewriting.loops.lanes import Way
from tests.differential.nests import Inputs, Nest, draw_nest
from tests.support import import_file

EQUAL, REFUSED, WRONG = "equal", "refused", "wrong"
SURVEYED = Inputs(70, 66, seed=0)
ANY_GAIN = {"_LEAST_WORK": 0, "_LEAST_SHARE": 0, "_LEAST_HOPE": 0, "_FORMS_OF_A_NEST": 100}


@dataclass(frozen=True)
class Outcome:
    """`raised` counts the inputs on which the unedited kernel raised."""

    status: str
    way: str = ""
    raised: int = 0
    details: str = ""


def survey(kernel, args):
    (typed := Clones(kernel)).root.specialise(tuple(map(numba.typeof, args)))
    values = dict(zip(kernel.py_func.__code__.co_varnames, args))
    return applying.survey(kernel, values, typed, [RewriteKind.LOOPS])


def offered(kernel, args) -> list[Rewrite]:
    """All changes of the loops, however little they would gain."""
    with mock.patch.multiple(rewriter, **ANY_GAIN):
        return [one.rewrite for one in survey(kernel, args).alleles]


def with_facts(rewrite: Rewrite, **changed) -> Rewrite:
    facts = dict(one.split("=", 1) for one in rewrite.facts) | changed
    return replace(rewrite, facts=tuple(f"{key}={value}" for key, value in facts.items()))


def behaviour(kernel, args) -> list:
    """What a call returns or raises, and the bits that it leaves in its arrays. All NaNs count as one."""
    try:
        ending, values = None, [*np.atleast_1d(() if (value := kernel(*args)) is None else value), *args]
    except (ArithmeticError, AssertionError, ValueError) as error:
        ending, values = repr(error), [*args]
    return [ending, *(np.where(one != one, 0, one).tobytes() + np.isnan(one).tobytes() for one in values)]


def _changed(kernel, nest: Nest, rewrites: list[Rewrite], rng: random.Random):
    """Mostly of the outer loop, with lanes so few that small inputs have several blocks and a rest."""
    outer = [one for one in rewrites if "counter=i" in one.facts]
    rewrite = rng.choice(outer if outer and rng.random() < 0.85 else rewrites)
    if "width=0" not in rewrite.facts or rng.random() < 0.3:
        rewrite = with_facts(rewrite, width=rng.choice([2, 3, 4, 8]))
    way = rng.choice(
        [Way.LANES, Way.SHARED_OUT] if nest.is_parallel else [*[Way.LANES] * 4, Way.IN_TILES, Way.IN_ORDER]
    )
    staged = " ".join(rng.sample("ABC", rng.choice([0, 0, 1, 2])))
    other = with_facts(rewrite, way=way, staged=staged * (way != Way.IN_ORDER))
    for one in (other, rewrite):
        with suppress(NoEdit):
            return one, applying.rewritten([kernel], (one,))
    raise AssertionError(f"an offered change cannot be written: {rewrite}")


def _inputs(nest: Nest, rng: random.Random) -> list[Inputs]:
    def drawn(**features) -> Inputs:
        return Inputs(rng.randint(3, 21), rng.randint(3, 11), rng.randrange(1, 2**30), **features)

    inputs = [drawn(has_zeros=has_zeros) for has_zeros in (False, True) for _ in range(5)]
    return inputs + [drawn(shift=shift) for shift in (0, 1, 3, 7) if not nest.is_parallel]


def check_nest(seed: int, folder: Path) -> Outcome:
    nest, rng, path = draw_nest(seed), random.Random(seed), folder / f"nest_{seed}.py"
    path.write_text(nest.text)
    module, order = import_file(path), rng.choice("CCF")
    if not (rewrites := offered(module.kernel, SURVEYED.make(nest.is_transposed, order))):
        return Outcome(REFUSED)
    rewrite, done = _changed(module.kernel, nest, rewrites, rng)
    way, raised = next(one.removeprefix("way=") for one in rewrite.facts if one.startswith("way=")), 0
    for inputs in _inputs(nest, rng):
        theirs, ours = (
            behaviour(one, inputs.make(nest.is_transposed, order)) for one in (module.kernel, *done.kernels)
        )
        if ours != theirs:
            return Outcome(WRONG, way, details=f"{inputs}, in {order} order:\n{done.files[path].decode()}")
        raised += theirs[0] is not None
    return Outcome(EQUAL, way, raised)
