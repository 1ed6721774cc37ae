"""The attributes of a packed array in a kernel. None of them tells where elements lie."""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import impl_ret_borrowed, lower_getattr_generic
from numba.core.typing.arraydecl import ArrayAttribute
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr
from numba.extending import register_model

from layoutevo.packed.jit.fields import field_type, field_view, has_field
from layoutevo.packed.jit.machine_code import I64
from layoutevo.packed.jit.packed_type import FLAT, PackedType, WalkType
from layoutevo.packed.jit.packed_value import ONE, ZERO, PackedValue
from layoutevo.packed.jit.walking import start_walk

_AS_FOR_PLAIN = ("shape", "ndim", "size", "dtype", "itemsize", "nbytes")


def method_name(method: types.BoundFunction) -> str:
    key = method.typing_key
    return str(key[1] if isinstance(key, tuple) else key).removeprefix("array.")


class MethodType(types.BoundFunction):
    """A method of a packed array. `operations` decides what a call of it becomes."""

    def __init__(self, name: str, this: PackedType) -> None:
        super().__init__(type("Method", (AbstractTemplate,), {"key": name}), this)

    @property
    def key(self) -> tuple[str, PackedType]:
        return self.typing_key, self.this

    def unify(self, context: Any, other: Any) -> Any:
        """The other may be a plain array's, since a mixed variable is first typed as plain."""
        same = isinstance(other, types.BoundFunction) and method_name(other) == self.typing_key
        this = context.unify_pairs(self.this, other.this) if same else None
        return this and self.copy(this)

    def copy(self, this: PackedType) -> "MethodType":
        return MethodType(self.typing_key, this)


register_model(MethodType)(lambda manager, method: manager[method.this])


def _is_field(kind: PackedType, name: str) -> bool:
    """An array's own attributes come first, as they do in numba."""
    return has_field(kind, name) and not hasattr(ArrayAttribute, f"resolve_{name}")


@infer_getattr
class _Attributes(AttributeTemplate):
    key = PackedType

    def generic_resolve(self, kind: PackedType, name: str) -> Any:
        plain, known = self.context.resolve_getattr(kind.plain, name), kind.known
        if _is_field(kind, name):
            return field_type(kind, name)
        if plain is None or name in _AS_FOR_PLAIN:
            return plain
        if isinstance(plain, types.BoundFunction):
            return MethodType(name, kind)
        if name == "T":
            return kind.changed(plain=plain, along=known.along[::-1], unit=known.unit[::-1])
        if name == "flat":
            return WalkType(kind, FLAT)
        if name == "real" and plain == kind.plain:
            return kind
        raise kind.addressing.refusal(f".{name}")


@lower_getattr_generic(PackedType)
def _attribute(context: Any, builder: Any, kind: PackedType, value: Any, name: str) -> Any:
    array, result = (
        PackedValue(context, builder, kind, value),
        context.typing_context.resolve_getattr(kind, name),
    )
    if _is_field(kind, name):
        return field_view(array, name)
    if name == "flat":
        return start_walk(context, builder, result, value)
    if name == "T":
        axes = [(axis, ONE, array.shape[axis]) for axis in reversed(range(kind.ndim))]
        value = array.viewed(result, [ZERO] * kind.ndim, axes).value()
    if isinstance(result, PackedType):
        return impl_ret_borrowed(context, builder, result, value)
    # An extent is never negative. Knowing that, the compiler drops the wrapping of indices that count up to
    # it.
    for extent in array.shape:
        builder.assume(builder.icmp_signed(">=", extent, ZERO))
    return {
        "shape": cgutils.pack_array(builder, array.shape),
        "ndim": I64(kind.ndim),
        "size": array.size,
        "itemsize": array.itemsize,
        "nbytes": builder.mul(array.size, array.itemsize),
        "dtype": context.get_dummy_value(),
    }[name]
