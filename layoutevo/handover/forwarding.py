"""Making a kernel over flat buffers call its shaped copy, wherever the axes hold."""

import ast
import copy

from layoutevo.handover.functions import Function
from layoutevo.handover.kernels import Entry, KernelCall, KernelEditor, Rewrite
from layoutevo.handover.storage import grouped
from layoutevo.handover.support import LINE_WIDTH


def flat_function(entry: Entry, call: KernelCall) -> Function:
    """The user's own kernel, which lies beside its copy."""
    if not call.flat_kernel:
        return entry.function
    function, name = copy.copy(entry.function), call.flat_kernel.py_func.__code__.co_name
    vars(function).pop("public_name", None)
    siblings = [*ast.iter_child_nodes(function.source.parents[function.node])]
    namesakes = [one for one in siblings if isinstance(one, ast.FunctionDef) and one.name == name]
    function.node = min(namesakes, key=lambda one: abs(siblings.index(one) - siblings.index(function.node)))
    function.dispatcher, function.name = call.flat_kernel, name
    return function


def forward(editor: KernelEditor, entry: Entry, call: KernelCall) -> None:
    """Views overlap as the buffers do, so the copy gives the same answer. Raises `NoEdit`."""
    function, axes = flat_function(entry, call), call.axes
    source, body, arguments = function.source, function.node.body, function.node.args
    if arguments.defaults or arguments.kwonlyargs:
        raise function.obstacle(function.node, f"{function.name} cannot pass these arguments on")
    np, ranks, tests, passed = editor.support(source).np, [], [], {name: name for name in function.parameters}
    for name, extents in axes.extents.items():
        ranks.append(f"{name}.ndim == {1 + len(extents) * (name in axes.raveled)}")
        tests += [f"{name}.flags.c_contiguous", *(f"{one} > 0" for one in extents if not one.isdecimal())]
        if name in axes.raveled:
            tests += [
                f"{name}.shape[{n}] == {one}"
                for n, one in enumerate(extents, 1)
                if not one.startswith(f"{name}.shape[{n}]")
            ]
        else:
            tests += [f"{name}.size > 0", f"{name}.size % {grouped(' * '.join(map(grouped, extents)))} == 0"]
            passed[name] = f"{np}.ascontiguousarray({name})" + axes.view(name).removeprefix(name)
    tests = [*dict.fromkeys([*ranks, *tests, *axes.conditions])]
    lines = [f"if {' and '.join(tests)}:"]
    if len(lines[0]) > LINE_WIDTH:
        lines = ["if (", f"\t{tests[0]}", *(f"\tand {one}" for one in tests[1:]), "):"]
    called = f"{entry.function.name}({', '.join(passed.values())})"
    returned = axes.returns + ".ravel()" * (axes.returns in axes.raveled)
    lines += [f"\t{called}", f"\treturn {returned}"] if returned else [f"\treturn {called}"]
    first = body[bool(ast.get_docstring(function.node)) and len(body) > 1]
    margin = source.indentation_of(first)
    unit = margin.removeprefix(source.indentation_of(function.node))
    head = source.text[source.lines_of(function.node)[0] : source.start_with_comments(first)]
    block = "".join(margin + line.replace("\t", unit) + "\n" for line in lines)
    editor.rewrites[function.dispatcher] = Rewrite(function, head + block + function.text.removeprefix(head))
