"""Having LLVM remember the source line of each instruction.

numba's `debug=True` would do that, but it also changes the code and compiles numba's own functions again.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from numba.core import debuginfo
from numba.core.compiler_lock import global_compiler_lock

_PARALLEL_BODY = "__numba_parfor_gufunc"


class _LineTable(debuginfo.DIBuilder):
    """The body of a parallel loop is a function `within` another. The lines that numba adds are not real."""

    def __init__(self, module: Any, code: Any, context: Any, within: "_LineTable | None" = None) -> None:
        self.code = code
        self.line: int = within.line if within else code.co_firstlineno
        self._lines = range(code.co_firstlineno + 1, max(n or 0 for _, _, n in code.co_lines()) + 1)
        self._within = within
        super().__init__(module, code.co_filename, context, directives_only=True)
        super().finalize()  # numba leaves that out in object mode

    def finalize(self) -> None:
        pass

    def mark_variable(self, *args: Any, **kwargs: Any) -> None:
        pass

    def mark_location(self, builder: Any, line: int) -> None:
        self.line = self._within.line if self._within and line not in self._lines else line
        super().mark_location(builder, self.line)

    def _di_file(self) -> Any:
        name = self.code.co_filename.encode(errors="surrogateescape").hex()  # so that nothing needs escaping
        return self.module.add_debug_info("DIFile", {"directory": "", "filename": name})

    def _di_subroutine_type(self, *_: Any) -> Any:
        return self.module.add_debug_info("DISubroutineType", {"types": self.module.add_metadata([])})


@contextmanager
def line_tables(dispatchers: Iterable[Any]) -> Iterator[None]:
    """Within it, these functions and their clones are compiled with their lines."""
    codes = {(one.py_func.__qualname__, one.py_func.__code__.co_filename): one.py_func for one in dispatchers}
    without_lines, tables = debuginfo.DummyDIBuilder, list[_LineTable]()

    def builder(module: Any, filepath: str, cgctx: Any, directives_only: bool) -> Any:
        if function := codes.get((module.name.partition("$")[0], filepath)):
            tables.append(_LineTable(module, function.__code__, cgctx))
            return tables[-1]
        if module.name.startswith(_PARALLEL_BODY) and tables:
            return _LineTable(module, tables[-1].code, cgctx, tables[-1])
        return without_lines(module, filepath, cgctx, directives_only)

    with global_compiler_lock, patch.object(debuginfo, "DummyDIBuilder", builder):
        yield
