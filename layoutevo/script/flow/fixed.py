"""Whether an expression that makes a CuPy kernel, or its source, has the same value in every run."""

import ast

from layoutevo.script.flow.files import names_bound_by

_STEADY = {"cupy.RawKernel", "cupy.RawModule", "pathlib.Path", "textwrap.dedent"}
_STEADY_BUILT_INS = {"open", "str", "int", "len", "min", "max", "__file__"}
_CHANGEABLE = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp


def is_fixed(node: ast.AST, module: ast.Module, followed: frozenset[str] = frozenset()) -> bool:
    """It is if it is made of constants, of files that it reads, and of globals that are set once to such."""
    match node:
        case ast.Attribute(ast.Name(id=name), member) if f"{_imported(name, module)}.{member}" in _STEADY:
            return True
        case ast.Name(id=name):
            return name not in followed and _is_fixed_name(name, module, followed | {name})
    return all(is_fixed(one, module, followed) for one in ast.iter_child_nodes(node))


def _is_fixed_name(name: str, module: ast.Module, followed: frozenset[str]) -> bool:
    bindings = _bindings(name, module)
    if not bindings:
        return name in _STEADY_BUILT_INS
    for one in module.body if len(bindings) == 1 else ():
        if isinstance(one, ast.Assign | ast.AnnAssign) and one.value and bindings[0] in ast.walk(one):
            values = one.value.elts if isinstance(one.value, ast.Tuple) else [one.value]
            return all(not isinstance(v, _CHANGEABLE) and is_fixed(v, module, followed) for v in values)
    return _imported(name, module) in _STEADY


def _bindings(name: str, module: ast.Module) -> list[ast.AST]:
    """In any scope, so a parameter of the same name counts too."""
    return [
        one
        for one in ast.walk(module)
        if name in names_bound_by(one) or (isinstance(one, ast.arg) and one.arg == name)
    ]


def _imported(name: str, module: ast.Module) -> str:
    """The full name of what a global was imported as, or nothing."""
    bindings = _bindings(name, module)
    for one in module.body if len(bindings) == 1 else ():
        if isinstance(one, ast.Import | ast.ImportFrom) and (alias := bindings[0]) in one.names:
            return ".".join(filter(None, [getattr(one, "module", ""), alias.name]))
    return ""
