"""What the Python source of a numba.cuda kernel shows, before anything is compiled."""

import ast
import inspect
import textwrap
from contextlib import suppress
from typing import Any

from layoutevo.backends.gpu.flat import Subscripts, whole_numbers
from layoutevo.cuda.grids import BUILT_INS
from layoutevo.handover.functions import scope_of
from layoutevo.program.fingerprint import Reach, global_names

_OTHER_WAYS = {"cg", "this_grid", "getattr", "intrinsic", "overload", "declare_device"}


def names_in_reach(dispatcher: Any) -> dict[Any, set[str]]:
    """The globals and attributes that each function mentions, with the names of what those hold."""
    found = {}
    for function in Reach(dispatcher).functions:
        names, scope = {*global_names(function.__code__), *function.__code__.co_freevars}, scope_of(function)
        found[function] = names | {str(getattr(scope.get(name), "__name__", "")) for name in names}
    return found


def sees_only_global_indices(dispatcher: Any) -> bool:
    """Whether its threads use only `cuda.grid` and `cuda.gridsize`, and so do the same in any blocks."""
    names = set[str]().union(*names_in_reach(dispatcher).values())
    return "grid" in names and names.isdisjoint({*BUILT_INS, *_OTHER_WAYS})


def read_subscripts(dispatcher: Any, array: str) -> Subscripts:
    """Wherever that name is indexed, in device functions too."""
    expressions, definitions = [], dict[str, ast.expr]()
    for function in Reach(dispatcher).functions:
        with suppress(OSError, SyntaxError):
            definitions |= {name: ast.Constant(n) for name, n in whole_numbers(scope_of(function)).items()}
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                match node:
                    case ast.Assign([ast.Name(id=name)], value):
                        definitions[name] = value
                    case ast.Subscript(ast.Name(id=name), index) if name == array:
                        expressions.append(index)
    return Subscripts(expressions, definitions)
