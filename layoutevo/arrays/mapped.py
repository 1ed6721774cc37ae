"""A numba array type whose layout is part of the type, so that `A[i, j]` compiles to its offset.

Python exports contain this file, so it imports only NumPy and numba.
"""

import operator
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils, errors
from numba.core.imputils import lower_builtin, lower_getattr_generic
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, infer_global
from numba.extending import NativeValue, box, models, overload, register_model, unbox

I64 = ir.IntType(64)
Runs = tuple[tuple[int, int, int], ...]  # (shift, width, weight) of each group of index bits


def aligned_zeros(size: int, dtype: Any) -> np.ndarray:
    """Storage that starts on a page, so that tiles start on cache lines, with unused room on both sides.

    A vectorised loop first checks that its arrays do not overlap, by bounds that can reach a few rows past
    their ends. An array right next to another would send it to its scalar form.
    """
    length = size * np.dtype(dtype).itemsize
    margin = length // 16
    raw = np.zeros(length + 2 * margin + 4096, np.uint8)
    start = margin + -(raw.ctypes.data + margin) % 4096
    return raw[start : start + length].view(dtype)


class Spec(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    runs: tuple[Runs, ...]
    writable: bool


class Mapped:
    """Flat `storage` that a jitted function indexes like an array of `shape`."""

    def __init__(self, storage: np.ndarray, shape: tuple[int, ...], runs: tuple[Runs, ...]) -> None:
        self.storage, self.shape, self.dtype = storage, shape, storage.dtype
        self.ndim, self.size = len(shape), int(np.prod(shape))
        self._numba_type_ = MappedType(Spec(from_dtype(self.dtype), shape, runs, storage.flags.writeable))

    @property
    def address(self) -> int:
        return self.storage.ctypes.data

    def __len__(self) -> int:
        return self.shape[0]


class MappedType(types.Type):
    """The type of a `Mapped` array, or of `A[i]`, which has `fixed` leading indices already."""

    def __init__(self, spec: Any, fixed: int = 0) -> None:
        self.spec, self.fixed = spec, fixed
        self.dtype, self.shape, self.ndim = spec.dtype, spec.shape[fixed:], len(spec.shape) - fixed
        super().__init__(f"{type(self).__name__}({tuple(spec)}, {fixed})")

    def load(self, context: Any, builder: Any, array: Any, index: list[Any]) -> Any:
        return context.unpack_value(builder, self.dtype, self.pointer(context, builder, array, index))

    def store(self, context: Any, builder: Any, array: Any, index: list[Any], value: Any) -> None:
        context.pack_value(builder, self.dtype, value, self.pointer(context, builder, array, index))

    def pointer(self, context: Any, builder: Any, array: Any, index: list[Any]) -> Any:
        pointer = array.data
        for axis, (i, runs) in enumerate(zip(index, self.spec.runs)):
            if context.enable_boundscheck:
                cgutils.do_boundscheck(context, builder, i, I64(self.spec.shape[axis]), axis)
            pointer = builder.gep(pointer, [_term(context, builder, i, runs)], inbounds=True)
        return pointer


def depositable(runs: Runs) -> tuple[int, int, int]:
    """How many of an axis's first runs one bit deposit can place, its mask, and the factor that follows."""
    unit = runs[0][2] if runs else 1
    unit //= unit & -unit  # a cell of three values makes every weight a multiple of three
    count, mask = 0, 0
    for _, width, weight in runs:
        place = weight // unit
        if weight % unit or place & (place - 1) or place <= mask:
            break
        count, mask = count + 1, mask | place * ((1 << width) - 1)
    return count, mask, unit


def _term(context: Any, builder: Any, i: Any, runs: Runs) -> Any:
    """One axis's share of the offset, by the cheapest means that the target CPU has."""
    count, mask, unit = depositable(runs)
    total = I64(0)
    if count > 1 and _deposit_is_fast(context):
        kind = ir.FunctionType(I64, [I64, I64])
        deposit = cgutils.get_or_insert_function(builder.module, kind, "llvm.x86.bmi.pdep.64")
        total, runs = builder.mul(builder.call(deposit, [i, I64(mask)]), I64(unit)), runs[count:]
    elif len(runs) > 3:
        weights = [weight << n for _, width, weight in runs for n in range(width)]
        for shift in range(0, len(weights), 8):
            byte = builder.and_(builder.lshr(i, I64(shift)), I64(255))
            total = builder.add(total, _look_up(builder, weights[shift : shift + 8], byte))
        return total
    for n, (shift, width, weight) in enumerate(runs, 1):
        part = builder.lshr(i, I64(shift))
        part = part if n == len(runs) else builder.and_(part, I64((1 << width) - 1))
        total = builder.add(total, builder.mul(part, I64(weight)))
    return total


def _look_up(builder: Any, weights: list[int], byte: Any) -> Any:
    sums = [sum(w for n, w in enumerate(weights) if bits >> n & 1) for bits in range(256)]
    name = builder.module.get_unique_name("offsets")
    table = cgutils.global_constant(builder, name, ir.ArrayType(I64, 256)(sums))
    return builder.load(builder.gep(table, [I64(0), byte], inbounds=True))


def _deposit_is_fast(context: Any) -> bool:
    _, cpu, features = context.codegen().magic_tuple()
    return "+bmi2" in features.split(",") and cpu not in ("bdver4", "znver1", "znver2")


@register_model(MappedType)
class MappedModel(models.StructModel):
    # No reference count: the caller holds the storage for as long as the kernel runs.
    def __init__(self, manager: Any, kind: MappedType) -> None:
        members = [("data", types.CPointer(kind.dtype)), ("owner", types.voidptr)]
        super().__init__(manager, kind, members + [(f"i{n}", types.intp) for n in range(kind.fixed)])


@unbox(MappedType)
def unbox_mapped(kind: MappedType, owner: Any, c: Any) -> Any:
    array = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    address = c.pyapi.object_getattr_string(owner, "address")
    array.data = c.builder.bitcast(c.pyapi.long_as_voidptr(address), array.data.type)
    array.owner = c.builder.bitcast(owner, cgutils.voidptr_t)
    c.pyapi.decref(address)
    return NativeValue(array._getvalue(), is_error=c.pyapi.c_api_error())


@box(MappedType)
def box_mapped(kind: MappedType, value: Any, c: Any) -> Any:
    if kind.fixed:
        raise errors.TypingError("a row of an interleaved array cannot be returned")
    array = cgutils.create_struct_proxy(kind)(c.context, c.builder, value=value)
    owner = c.builder.bitcast(array.owner, c.pyapi.pyobj)
    c.pyapi.incref(owner)
    return owner


def _indexed(kind: Any, index: Any) -> Any:
    """The type of `array[index]`, or None unless the index is made of integers."""
    parts = list(index) if isinstance(index, types.BaseTuple) else [index]
    if not isinstance(kind, MappedType) or not 0 < len(parts) <= kind.ndim:
        return None
    if not all(isinstance(part, types.Integer) for part in parts):
        return None
    return kind.dtype if len(parts) == kind.ndim else type(kind)(kind.spec, kind.fixed + len(parts))


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        result = _indexed(*args)
        return None if result is None else result(*args)


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> Any:
        kind, index, value = args
        fits = isinstance(kind, MappedType) and kind.spec.writable and _indexed(kind, index) == kind.dtype
        if fits and self.context.can_convert(value, kind.dtype):
            return types.none(kind, index, kind.dtype)
        return None


def _operands(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, list[Any]]:
    """The array's fields and every index so far: widened, and wrapped at the logical size."""
    kind, index_kind = signature.args[:2]
    array = cgutils.create_struct_proxy(kind)(context, builder, value=args[0])
    index = [getattr(array, f"i{n}") for n in range(kind.fixed)]
    parts: Any = [(args[1], index_kind)]
    if isinstance(index_kind, types.BaseTuple):
        parts = zip(cgutils.unpack_tuple(builder, args[1]), index_kind)
    for (value, part), extent in zip(parts, kind.shape):
        i = context.cast(builder, value, part, types.intp)
        if part.signed:
            i = builder.select(builder.icmp_signed("<", i, I64(0)), builder.add(i, I64(extent)), i)
        index.append(i)
    return array, index


@lower_builtin(operator.getitem, MappedType, types.Integer)
@lower_builtin(operator.getitem, MappedType, types.BaseTuple)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array, index = _operands(context, builder, signature, args)
    if not isinstance(signature.return_type, MappedType):
        return signature.args[0].load(context, builder, array, index)
    row = cgutils.create_struct_proxy(signature.return_type)(context, builder)
    row.data, row.owner = array.data, array.owner
    for n, i in enumerate(index):
        setattr(row, f"i{n}", i)
    return row._getvalue()


@lower_builtin(operator.setitem, MappedType, types.Integer, types.Any)
@lower_builtin(operator.setitem, MappedType, types.BaseTuple, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array, index = _operands(context, builder, signature, args)
    signature.args[0].store(context, builder, array, index, args[2])
    return context.get_dummy_value()


@infer_getattr
class _Attributes(AttributeTemplate):
    key = MappedType

    def generic_resolve(self, kind: MappedType, name: str) -> Any:
        known = {"shape": types.UniTuple(types.intp, kind.ndim), "dtype": types.DType(kind.dtype)}
        return types.intp if name in ("ndim", "size", "itemsize") else known.get(name)


@lower_getattr_generic(MappedType)
def _attribute(context: Any, builder: Any, kind: MappedType, value: Any, name: str) -> Any:
    if name == "shape":
        return cgutils.pack_array(builder, [I64(extent) for extent in kind.shape])
    itemsize = context.get_abi_sizeof(context.get_data_type(kind.dtype))
    numbers = {"ndim": kind.ndim, "size": int(np.prod(kind.shape)), "itemsize": itemsize}
    return I64(numbers[name]) if name in numbers else context.get_dummy_value()


@overload(len)
def _length(array: Any) -> Any:
    def length(array: Any) -> int:
        return array.shape[0]

    return length if isinstance(array, MappedType) else None
