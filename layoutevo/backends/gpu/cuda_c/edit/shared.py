"""The edits that pad or swizzle a `__shared__` array. They hold for both entries of a kernel."""

import re

import numpy as np
from tree_sitter import Node

from layoutevo.backends.gpu.cuda_c.edit.elements import Elements
from layoutevo.backends.gpu.cuda_c.edit.owner import CudaSource
from layoutevo.backends.gpu.cuda_c.edit.syntax import (
    Syntax,
    ancestors,
    has_no_effects,
    parent,
    part,
    role,
    span,
)
from layoutevo.handover.storage import Storage, grouped
from layoutevo.layout import Layout
from layoutevo.layout.twists import Swizzle


class SharedArrayEdit:
    """An array that is declared with one axis has the rows of its layout one after another."""

    def __init__(self, syntax: Syntax, source: CudaSource, name: str, line: int, layout: Layout) -> None:
        self._syntax, self._source, self._name, self._layout = syntax, source, name, layout
        on_its_line = (at for at in syntax.positions(name) if syntax.code.count("\n", 0, at) + 1 == line)
        declared = (one for one in map(syntax.node_at, on_its_line) if parent(one).type == "array_declarator")
        if not (found := next(declared, None)):
            raise syntax.refusal(f"the declaration of {name} cannot be read", syntax.positions(name)[0])
        self._declared = found
        self._extents = [part(one, "size") for one in ancestors(found) if one.type == "array_declarator"]
        self._is_flat, self._columns = len(self._extents) < len(layout.shape), layout.shape[-1]

    def edit(self) -> None:
        storage, last = Storage.of(self._layout), len(self._layout.shape) - 1
        twist, pad = storage.twist, storage.spare[-1]
        is_swizzled = isinstance(twist, Swizzle) and (twist.axis, twist.by, twist.shift) == (
            last,
            last - 1,
            0,
        )
        if (
            [*storage.order] != [*range(last + 1)]
            or storage.tile
            or any(storage.spare[:-1])
            or not (is_swizzled != bool(pad) and is_swizzled == bool(twist))
        ):
            raise self._syntax.refusal(
                f"{self._name} can only have its rows padded or swizzled", self._declared
            )
        flipped = 1 << twist.width if isinstance(twist, Swizzle) else 0
        for mention in self._syntax.mentions(self._name, self._syntax.scope_of(self._declared)):
            self._edit_use(mention, pad, flipped)
        statement = next(one for one in ancestors(self._declared) if one.type == "declaration")
        if flipped:
            self._check_the_width(statement, flipped)
        else:
            more = (
                _times(f"{self._quoted(self._extents[0])} / {self._columns}", pad) if self._is_flat else pad
            )
            self._add(self._extents[-1], f" + {more}")
        if not self._syntax.program.source[statement.end_byte :].partition("\n")[0].strip():
            how = "swizzled" if flipped else "padded"
            self._source.insert(statement.end_byte, f"  // {how}, so that a column lies in many banks")

    def _edit_use(self, mention: Node, pad: int, flipped: int) -> None:
        syntax, element, indices = self._syntax, mention, []
        for _ in self._extents:
            if role(element) != ("subscript_expression", "argument"):
                raise syntax.refusal(f"{self._name} is also used as a pointer", mention)
            element = parent(element)
            indices.append(part(element, "indices").named_children[0])
        Elements(syntax, self._name, np.dtype(np.uint8)).check(element)
        # Row 0 is how C code reaches a whole array by one index.
        runs_on = (
            len(indices) > 1 and syntax.text(indices[-2]) == "0" and not syntax.text(indices[-1]).isdigit()
        )
        if not (flipped or self._is_flat or runs_on):
            return
        in_a_macro = syntax.function_around(mention.start_byte) != syntax.function_around(
            self._declared.start_byte
        )
        is_nested = any(syntax.positions(self._name, span(index)) for index in indices)
        if in_a_macro or is_nested or not all(map(has_no_effects, indices[-2:])):
            raise syntax.refusal(f"an index of {self._name} cannot be repeated", mention)
        if self._is_flat:
            row = f"{self._quoted(indices[0])} / {self._columns}"
        elif runs_on:
            width = self._quoted(self._extents[-1])
            row = f"{self._quoted(indices[-1])} / {width}"
            self._source.replace_range(*span(indices[-2]), row)
        else:
            row = self._quoted(indices[-2])
        wrapped = f" % {width}" if runs_on else ""
        more = f" ^ ({row} & {flipped - 1})" if flipped else f" + {_times(row, pad)}" * self._is_flat
        self._add(indices[-1], wrapped + more)

    def _check_the_width(self, statement: Node, flipped: int) -> None:
        """Flipped bits stay within a row only at some widths, so it must not vary among compilations."""
        width = self._quoted(self._extents[-1])
        for word in re.findall(r"\b[A-Za-z_]\w*", width):
            settings = re.findall(
                rf"#\s*(define|ifndef)\s+{word}\b|\bconst(?:expr)?\s+\w+\s+{word}\s*=\s*\d+\s*;",
                self._syntax.code,
            )
            if len(settings) != 1:
                raise self._syntax.refusal(
                    f"the width of {self._name} is not fixed in the source", self._declared
                )
        if not width.isdigit():
            self._source.insert(statement.end_byte, f" static_assert({width} % {flipped} == 0);")

    def _quoted(self, node: Node) -> str:
        """A macro may stand for a sum, so a name that is one gets parentheses."""
        text = self._source.quoted(*span(node))
        return f"({text})" if self._needs_parentheses(node) else text

    def _add(self, node: Node, text: str) -> None:
        is_bare = not self._needs_parentheses(node)
        self._source.surround_range(*span(node), "" if is_bare else "(", text if is_bare else f"){text}")

    def _needs_parentheses(self, node: Node) -> bool:
        text = self._syntax.text(node)
        values = [self._syntax.code[slice(*one.body)].strip() for one in self._syntax.named(text)]
        return any(grouped(one) != one for one in (text, *values))


def _times(text: str, factor: int) -> str:
    return text if factor == 1 else f"{text} * {factor}"
