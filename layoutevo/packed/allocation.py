"""Laying out the arrays that a kernel allocates.

`table = np.zeros(shape, dtype)` becomes `table = laid_out(site, np.zeros(shrunk(site, shape), dtype),
shape)`. The original call still runs, on one element, so that it decides the type and the first value as it
always did.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, ir
from numba.core.ir_utils import find_callname, get_definition, guard
from numba.core.rewrites import Rewrite, register_rewrite
from numba.extending import intrinsic, models, overload, register_model
from numba.np.numpy_support import as_dtype

from layoutevo.layout.expression import EXTENT
from layoutevo.layout.scheme import Scheme
from layoutevo.layout.strides import dense_strides
from layoutevo.packed.argument import addressing_of
from layoutevo.packed.array import Packed
from layoutevo.packed.jit.editing import Replacement, replace_statements
from layoutevo.packed.jit.machine_code import I64, deposit_is_fast, emit
from layoutevo.packed.jit.packed_type import Addressing, PackedType, is_array_type, plain_type
from layoutevo.packed.jit.packed_value import ZERO, PackedValue
from layoutevo.packed.store import Store
from layoutevo.program import Place

SITES_ATTRIBUTE = "allocation_sites"
"""Of a clone's function: its `SiteFinder`."""
SiteFinder = Callable[[str, str], "Site | None"]
"""Gives the site at a place such as `helper:table`, whose source line is the second argument."""

_FILLED = ("zeros", "ones", "full", "zeros_like", "ones_like", "full_like")
_ALLOCATORS = (*_FILLED, "empty", "empty_like", "copy")
_HEADER_BYTES = 64  # holds the extents, and keeps the elements on a cache line
_MARGIN_SHIFT = 4  # a sixteenth is unused on each side, for the reason that `aligned_zeros` gives
_MOST_ELEMENTS = 2.0**56
_PARENTS: list["_Parent"] = []  # compiled code holds their addresses


class Site:
    """The allocations that are assigned to one variable of one function, and their layout."""

    def __init__(self, scheme: Scheme) -> None:
        self.scheme = scheme

    @property
    def _numba_type_(self) -> "_SiteType":
        return _SiteType(self)

    def takes(self, rank: int) -> bool:
        return rank == self.scheme.rank

    def addressing(self, plain: types.Array) -> Addressing:
        return addressing_of(self.scheme)

    def bind(self, array: PackedValue) -> Any:
        """Set the numbers of an array that has its shape, and give the elements of storage that it needs."""
        formula = self.scheme.formula(deposit_is_fast())
        size, *array.numbers = emit(array.builder, [formula.size, *formula.numbers], {EXTENT: array.shape})
        return size

    def adopted(self, memory: Any, plain: types.Array, *view: Any) -> Any:
        """The Python object for a view of an array that the kernel returns."""
        start, *shape = np.frombuffer(memory, np.int64, 1 + plain.ndim).tolist()
        geometry = self.scheme.bind(shape)
        storage, axes = np.frombuffer(memory, as_dtype(plain.dtype), geometry.size, start), range(plain.ndim)
        strides = dense_strides(geometry.shape, storage.itemsize, axes[::-1] if plain.layout == "F" else axes)
        whole: Any = Packed.whole(Store(geometry, storage, storage.dtype, strides))
        whole._kernel_memory = memory.data
        return whole._from_kernel(memory, *view)


class _Parent:
    """Stands where an argument has its Python object."""

    def __init__(self, site: Site, plain: types.Array) -> None:
        self._site, self._plain = site, plain
        _PARENTS.append(self)

    def _from_kernel(self, memory: Any, *view: Any) -> Any:
        return self._site.adopted(memory, self._plain, *view)


class _SiteType(types.Dummy):
    def __init__(self, site: Site) -> None:
        self.site = site
        super().__init__(f"site {id(site)}")


register_model(_SiteType)(models.OpaqueModel)


def _takes(site: _SiteType, model: Any) -> bool:
    """`model` is an allocator's first argument: a shape, or an array to imitate."""
    if is_array_type(model):
        return site.site.takes(model.ndim) and isinstance(model.dtype, types.Number | types.Boolean)
    is_shape = isinstance(model, types.BaseTuple) and all(isinstance(n, types.Integer) for n in model)
    return is_shape and site.site.takes(len(model))


def shrunk(site: Site, model: Any) -> Any:
    raise NotImplementedError("This runs only inside a kernel.")


@overload(shrunk, strict=False)
def _shrunk(site: Any, model: Any) -> Any:
    if not _takes(site, model):
        return lambda site, model: model
    ones = (1,) * (model.ndim if is_array_type(model) else len(model))
    if not is_array_type(model):
        return lambda site, model: ones
    if plain_type(model).layout == "F":
        return lambda site, model: np.empty(ones, model.dtype).T
    return lambda site, model: np.empty(ones, model.dtype)


def laid_out(site: Site, sample: Any, model: Any, allocator: str) -> Any:
    raise NotImplementedError("This runs only inside a kernel.")


@overload(laid_out, strict=False, prefer_literal=True)
def _laid_out(site: Any, sample: Any, model: Any, allocator: Any) -> Any:
    if not _takes(site, model):
        return lambda site, sample, model, allocator: sample
    fills, copies = allocator.literal_value in _FILLED, allocator.literal_value == "copy"

    def unpackable(site: Site, sample: Any, model: Any, allocator: str) -> Any:
        array = np.empty(_extents(model), sample.dtype)
        array[:] = sample.flat[0]
        return array

    if not isinstance(sample.dtype, types.Number | types.Boolean):
        return unpackable

    def copied(site: Site, sample: Any, model: Any, allocator: str) -> Any:
        array = _allocate(site, sample, model.shape, False)
        array[:] = model
        return array

    return (
        copied
        if copies
        else lambda site, sample, model, allocator: _allocate(site, sample, _extents(model), fills)
    )


@intrinsic
def _extents(typing_context: Any, model: Any) -> Any:
    result = types.UniTuple(types.intp, model.ndim if is_array_type(model) else len(model))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if is_array_type(model):
            return context.get_getattr(model, "shape")(context, builder, model, args[0], "shape")
        return context.cast(builder, args[0], model, result)

    return result(model), generate


@intrinsic
def _allocate(typing_context: Any, site: Any, sample: Any, shape: Any, fills: Any) -> Any:
    """The memory starts with the offset of the first element, and the extents."""
    kind = PackedType.whole(site.site.addressing(sample), sample)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = PackedValue(context, builder, kind)
        array.shape = cgutils.unpack_tuple(builder, args[2])
        _check_extents(context, builder, array.shape)
        size = site.site.bind(array)
        length = builder.mul(size, array.itemsize)
        margin = builder.and_(builder.lshr(length, I64(_MARGIN_SHIFT)), I64(-_HEADER_BYTES))
        start = builder.add(margin, I64(_HEADER_BYTES))
        total = reduce(builder.add, [start, length, margin])
        array.meminfo = context.nrt.meminfo_alloc_aligned(builder, total, _HEADER_BYTES)
        header = builder.bitcast(context.nrt.meminfo_data(builder, array.meminfo), I64.as_pointer())
        for n, word in enumerate([start, *array.shape]):
            builder.store(word, builder.gep(header, [I64(n)]))
        array.data = cgutils.pointer_add(builder, header, start, array.data.type)
        array.parent = builder.inttoptr(I64(id(_Parent(site.site, sample))), array.parent.type)
        with builder.if_then(args[3]):
            first = builder.load(context.make_array(sample)(context, builder, args[1]).data)
            with cgutils.for_range(builder, size) as loop:
                builder.store(first, builder.gep(array.data, [loop.index], inbounds=True))
        return array.value()

    return kind(site, sample, shape, types.boolean), generate


def _check_extents(context: Any, builder: Any, shape: list[Any]) -> None:
    negative = reduce(builder.or_, [builder.icmp_signed("<", extent, ZERO) for extent in shape])
    count = reduce(builder.fmul, [builder.sitofp(extent, llvm.DoubleType()) for extent in shape])
    huge = builder.fcmp_ordered(">", count, llvm.DoubleType()(_MOST_ELEMENTS))
    for wrong, message in ((negative, "negative dimensions not allowed"), (huge, "array is too big")):
        with cgutils.if_unlikely(builder, wrong):
            context.call_conv.return_user_exc(builder, ValueError, (message,))


@register_rewrite("before-inference")
class _LayOutSites(Rewrite):
    """Acts only on a clone that has sites. It does all its work at once, and so never reports a match."""

    def __init__(self, state: Any) -> None:
        self._function, source = state.func_ir, state.func_ir.func_id.func
        self._find: Any = getattr(source, SITES_ATTRIBUTE, None)
        self._name = source.__name__
        if self._find:
            assignments = [
                one for block in self._function.blocks.values() for one in block.find_insts(ir.Assign)
            ]
            self._copies = {a.value.name: a.target for a in assignments if isinstance(a.value, ir.Var)}
            replace_statements(self._function, self._edit)

    def _edit(self, label: int, statement: Any, new: Replacement) -> None:
        call: Any = getattr(statement, "value", None)
        if not isinstance(statement, ir.Assign) or getattr(call, "op", "") != "call" or call.vararg:
            return
        allocator, owner = guard(find_callname, self._function, call) or ("", "")
        callee, keywords = guard(get_definition, self._function, call.func), dict(call.kws)
        is_method = getattr(callee, "op", "") == "getattr" and callee.attr == "copy" and not call.args
        if is_method:
            allocator, model = "copy", callee.value
        elif allocator in _ALLOCATORS and owner == "numpy" and (call.args or "shape" in keywords):
            model = call.args[0] if call.args else keywords["shape"]
        else:
            return
        variable = self._copies.get(statement.target.name) if statement.target.is_temp else statement.target
        name = variable.unversioned_name.partition(".")[0] if variable and not variable.is_temp else allocator
        if site := self._find(
            str(Place(name, function=self._name)), f"{statement.loc.filename}:{statement.loc.line}"
        ):
            site_variable = new.constant(site)
            small = new.call(shrunk, [site_variable, model])
            if is_method:
                sample = new.call(new.method(small, "copy"), [])
            elif call.args:
                sample = new.call(call.func, [small, *call.args[1:]], call.kws)
            else:
                sample = new.call(call.func, [], (keywords | {"shape": small}).items())
            kind = new.assign(ir.Const(allocator, new.location))
            new.call(laid_out, [site_variable, sample, model, kind], target=statement.target)
