"""Reading what LLVM made of a kernel."""

import re

from layoutevo.trace.model import Compiled

_REAL = r"(?:<\d+ x )?(?:float|double)\b"
_EFFORT = {  # in additions
    r"= f(?:add|sub|mul|cmp) ": 1,
    r"= fdiv |call [^@\n]*@(?:llvm\.)?sqrt": 4,
    r"call [^@\n]*@(?:llvm\.)?(?:exp|log|pow|sin|cos|tan|atan2?|tanh)f?[.(]": 20,
}
_ACCESS = rf"(?:= load|store) {_REAL}"
_MOST_ARITHMETIC = 20  # a kernel on integers has few accesses of this kind to divide by


def facts_of(code: str) -> Compiled:
    """From optimised LLVM code. Unrolling repeats arithmetic and accesses alike, so their ratio holds."""
    effort = sum(weight * len(re.findall(pattern, code)) for pattern, weight in _EFFORT.items())
    arithmetic = min(effort / max(len(re.findall(_ACCESS, code)), 1), _MOST_ARITHMETIC)
    return Compiled("vector.body" in code, bool(re.search(r"= fadd [a-z ]*(fast|reassoc)", code)), arithmetic)


def vector_loops_in(code: str) -> int:
    return len(re.findall(r"^vector\.body[\w.]*:", code, re.MULTILINE))
