"""Editing a numba.cuda kernel, which has atomics and shared arrays, and cannot allocate a copy."""

import ast
from typing import Any

from layoutevo.backends.gpu.numba_cuda.shared import SharedArrayEdit, index_parts, is_atomic
from layoutevo.handover.statements import Statements
from layoutevo.handover.values import Plain, Stored, Value


class GpuStatements(Statements):
    def statement(self, node: Any) -> None:
        match node:
            case ast.Assign(
                [ast.Name(id=name)], ast.Call(func=ast.Attribute(value=owner, attr="array")) as call
            ):
                if name in self._sites and self.function.standard_name(owner) == "shared":
                    return self._allocate_shared(name, call)
        return super().statement(node)

    def _allocate_shared(self, name: str, call: ast.Call) -> None:
        array = self._sites[name]
        if self._stores[name] > 1:
            raise self.refusal(call, f"is not all that {name} holds")
        self.allocated.add(array)
        self.arrays.add(name)
        if SharedArrayEdit(self, name, call, array).edit():
            self.variables[name] = Plain(array.storage.rank, frozenset([(array, "")]))

    def _call(self, node: ast.Call) -> Value:
        if not is_atomic(self, node):
            return super()._call(node)
        target, index, *operands = node.args
        for one in (*index_parts(index), *operands):
            self.untracked(one, node)
        if not isinstance(value := self.value(target), Stored):
            if plain := self.as_plain(target, value):
                plain.note_written()
            return None
        element = self._indexed(node, target, value, index_parts(index))
        if not element or element.free_axes or element.is_records or self._subarray_rank(element):
            raise self.refusal(node, "does not name each index of its element")
        element.array.used.add(element.field)
        element.array.written.add(element.field)
        storage, _, subscripts = self.code.element(element).removesuffix("]").partition("[")
        self.draft.replace(target, storage)
        is_tuple = element.array.storage.is_strided and element.array.storage.rank > 1
        self.draft.replace(index, f"({subscripts})" if is_tuple else subscripts)
        return None

    def as_plain(self, node: ast.expr, value: Value) -> Plain | None:
        self._refuse_copy(node, value)
        return super().as_plain(node, value)

    def _store_into_storage(self, target: ast.expr, source: ast.expr, place: Stored, operator: str) -> None:
        self._refuse_copy(target, place)
        super()._store_into_storage(target, source, place, operator)

    def _refuse_copy(self, node: ast.expr, value: Value) -> None:
        if isinstance(value, Stored) and not value.array.storage.is_strided:
            raise self.refusal(node, "has no view in this layout, and a GPU kernel cannot make a copy")
