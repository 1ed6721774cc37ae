"""Arrays inside tuples, lists, typed containers and jitclasses, by places such as `bodies.position`."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import njit, typed, typeof, types
from numba.core import cgutils
from numba.experimental import jitclass
from numba.experimental.jitclass import _box
from numba.experimental.jitclass.base import imp_dtor
from numba.extending import intrinsic

from layoutevo.packed.array import Packed
from layoutevo.packed.clones import as_declared
from layoutevo.packed.jit.packed_type import plain_type
from layoutevo.packed.objects import is_opaque
from layoutevo.program.places import EACH

_DECLARED_CLASSES: dict[Any, Any] = {}  # by the instance types that we made of them


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Packed)


def is_instance(value: Any) -> bool:
    return isinstance(value, _box.Box)


def is_container(value: Any) -> bool:
    return _is_container_class(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)  # numba's containers are abstract classes, which are slow to ask
def _is_container_class(kind: type) -> bool:
    return issubclass(kind, tuple | list | typed.List | typed.Dict | _box.Box)


def contents(container: Any) -> list[Any]:
    if is_instance(container):
        return [getattr(container, field) for field in container._numba_type_.struct]
    return [*(container.values() if isinstance(container, typed.Dict) else container)]


def parts(value: Any) -> list[tuple[str, Any]]:
    """What a container holds, each after the end of its place, such as `.position` or `[3]`.

    The items of a list or a dict have one place between them, and none if they can hold no array.
    """
    if isinstance(value, tuple) or is_instance(value):
        fields = value._numba_type_.struct if is_instance(value) else getattr(value, "_fields", ())
        endings = [f".{field}" for field in fields] or [f"[{n}]" for n in range(len(contents(value)))]
        return [*zip(endings, contents(value))]
    if not is_container(value) or not len(value) or is_opaque(value):
        return []
    first = next(iter(value.values() if isinstance(value, typed.Dict) else value))
    has_memory = is_array(first) or is_container(first) or isinstance(first, np.void)
    return [(EACH, item) for item in contents(value)] if has_memory else []


def identity(container: Any) -> Hashable:
    """numba makes a new Python object each time that it hands out a typed container."""
    if is_instance(container):
        return _box.box_get_dataptr(container)
    return container._opaque.data if getattr(container, "_typed", False) else id(container)


def leaves_in(value: Any, place: str, within: tuple[Hashable, ...] = ()) -> Iterator[tuple[str, Any]]:
    """All in a value that is no container, with its place."""
    if not is_container(value) or is_opaque(value):
        yield place, value
    elif identity(value) not in within:
        for ending, part in parts(value):
            yield from leaves_in(part, place + ending, (*within, identity(value)))


def leaves_of(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """`leaves_in` the arguments of a call, which are given by parameter."""
    return (pair for name, value in values.items() for pair in leaves_in(value, name))


def arrays_in(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Every array in a value, with its place."""
    return ((at, leaf) for at, leaf in leaves_in(value, place) if is_array(leaf))


def holds_packed(value: Any) -> bool:
    return any(isinstance(leaf, Packed) for _, leaf in leaves_in(value, ""))


def memory_in(value: Any, place: str = "") -> Iterator[tuple[str, Any]]:
    """Also each single record, as an array of no axes. `P[3]` refers to the memory of `P`, as a view does."""
    for at, leaf in leaves_in(value, place):
        if isinstance(leaf, np.void):
            yield at, np.asarray(leaf)
        elif is_array(leaf):
            yield at, leaf


def with_leaves(
    values: Mapping[str, Any], change: Callable[[str, Any], Any], rebuilt: list[Any] | None = None
) -> dict[str, Any]:
    """The arguments with `change(place, leaf)` for each leaf. Only containers whose contents change are new.

    `rebuilt` gains each of those, as a pair of the old and the new.
    """
    rebuilt = [] if rebuilt is None else rebuilt
    return {name: _changed(value, name, change, rebuilt) for name, value in values.items()}


def _changed(value: Any, place: str, change: Callable[[str, Any], Any], rebuilt: list[Any]) -> Any:
    if not is_container(value):
        return change(place, value)
    inside = parts(value) if not _is_linked(value) and not _is_uneven(value) else []
    items = [_changed(part, place + ending, change, rebuilt) for ending, part in inside]
    if all(new is old for new, (_, old) in zip(items, inside)):
        return value
    rebuilt.append((value, container_like(value, items)))
    return rebuilt[-1][1]


def _is_linked(value: Any) -> bool:
    """A jitclass that refers to its own kind cannot change its type alone."""
    fields = value._numba_type_.struct.values() if is_instance(value) else ()
    return any(isinstance(getattr(field, "type", field), types.DeferredType) for field in fields)


def _is_uneven(value: Any) -> bool:
    """Items of a list or a dict would part in type if only some had arrays, as beside an empty list."""
    return len({_array_pattern(part) for ending, part in parts(value) if ending == EACH}) > 1


def _array_pattern(value: Any) -> Hashable:
    if is_array(value) or _is_linked(value):
        return is_array(value)
    return frozenset((ending, _array_pattern(part)) for ending, part in parts(value))


def unpacked_type(kind: Any) -> Any:
    """The type that a value would have had with plain arrays."""
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types([*map(unpacked_type, kind)], getattr(kind, "instance_class", None))
    if isinstance(kind, types.List):
        return kind.copy(unpacked_type(kind.dtype))
    if isinstance(kind, types.ListType):
        return types.ListType(unpacked_type(kind.dtype))
    if isinstance(kind, types.DictType):
        return types.DictType(kind.key_type, unpacked_type(kind.value_type))
    return _DECLARED_CLASSES.get(kind) or plain_type(kind)


def is_empty_of_packed(value: Any) -> bool:
    """Whether it is an empty typed container that would take only packed arrays."""
    is_empty = isinstance(value, typed.List | typed.Dict) and value._typed and not len(value)
    return is_empty and unpacked_type(typeof(value)) != typeof(value)


def _item_type(items: list[Any], declared: Any) -> Any:
    plain = unpacked_type(declared)
    return as_declared(typeof(items[0]), plain) if items else plain


def container_like(model: Any, items: list[Any]) -> Any:
    """A container of the model's kind. Its declared types stay, except where the items are packed."""
    if isinstance(model, tuple):
        return getattr(type(model), "_make", tuple)(items)
    for _, array in () if is_instance(model) else arrays_in(tuple(items)):
        if isinstance(array, Packed):
            array._share_code()
    if isinstance(model, list):
        return items
    if is_instance(model):
        kind = model._numba_type_
        fields = tuple(as_declared(typeof(item), field) for item, field in zip(items, kind.struct.values()))
        container = blank_instance(_class_with_fields(kind, fields))
    elif isinstance(model, typed.List):
        container = typed.List.empty_list(_item_type(items, typeof(model).dtype))
    else:
        kind = typeof(model)
        container = typed.Dict.empty(kind.key_type, _item_type(items, kind.value_type))
    refill(container, model, items)
    return container


def refill(container: Any, model: Any, items: list[Any]) -> None:
    """Put items into a mutable container, under the keys or fields of `model`."""
    if is_instance(container):
        for field, item in zip(container._numba_type_.struct, items):
            setattr(container, field, item)
        return
    keys = [*model] if isinstance(container, typed.Dict) else None
    container.clear()
    for n, item in enumerate(items):
        if keys is None:
            container.append(item)
        else:
            container[keys[n]] = item


@cache
def _class_with_fields(kind: Any, fields: tuple[Any, ...]) -> Any:
    """The instance type of a jitclass with the same methods and other field types."""
    if fields == tuple(kind.struct.values()):
        return kind
    members: dict[str, Any] = {name: method.py_func for name, method in kind.jit_methods.items()}
    members |= {name: staticmethod(method.py_func) for name, method in kind.jit_static_methods.items()}
    for name, accessors in kind.jit_props.items():
        members[name] = property(*(getattr(accessors.get(one), "py_func", None) for one in ("get", "set")))
    made = jitclass([*zip(kind.struct, fields)])(type(kind.classname, (), members)).class_type.instance_type
    _DECLARED_CLASSES[made] = unpacked_type(kind)
    return made


def blank_instance(kind: Any) -> Any:
    """An instance of a jitclass whose `__init__` has not run."""
    return blank_maker(kind)()


@cache
def blank_maker(kind: Any) -> Any:
    @intrinsic
    def allocate(typing_context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            fields, instance = context.get_data_type(kind.get_data_type()), context.make_helper(builder, kind)
            size = context.get_constant(types.uintp, context.get_abi_sizeof(fields))
            instance.meminfo = context.nrt.meminfo_alloc_dtor(
                builder, size, imp_dtor(context, builder.module, kind)
            )
            instance.data = builder.bitcast(
                context.nrt.meminfo_data(builder, instance.meminfo), fields.as_pointer()
            )
            builder.store(cgutils.get_null_value(fields), instance.data)
            return instance._getvalue()

        return kind(), generate

    return njit(lambda: allocate())
