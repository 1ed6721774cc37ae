"""Calling a plain function on copies of its arrays that have other strides."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any

import numpy as np

from layoutevo.backends.numpy.arrays import library_of
from layoutevo.backends.numpy.blindness.summary import Summary, summary_of
from layoutevo.backends.numpy.blindness.values import ARRAY, OTHER, Reordered
from layoutevo.handover.source import Span
from layoutevo.handover.storage import Storage
from layoutevo.layout import Layout
from layoutevo.layout.strides import overlaps_itself
from layoutevo.packed.containers import is_container, leaves_in, leaves_of, with_leaves
from layoutevo.program import known


def laid_out(array: np.ndarray, layout: Layout) -> np.ndarray:
    """A plain copy with the strides that a patch would give it."""
    storage = Storage.of(layout)
    stored = library_of(array).empty(
        [array.shape[axis] + storage.spare[axis] for axis in storage.order], array.dtype
    )
    copy = stored.transpose(np.argsort(storage.order).tolist())[tuple(map(slice, array.shape))]
    copy[...] = array
    if isinstance(array, np.ndarray):
        copy.flags.writeable = array.flags.writeable
    return copy


def as_keywords(function: Any, callee: Any = None) -> Callable[[Mapping[str, Any]], Any]:
    """What calls a function, or one that is called like it, with its arguments by parameter."""
    signature = inspect.signature(function)

    def call(values: Mapping[str, Any]) -> Any:
        bound = inspect.BoundArguments(signature, values)  # type: ignore[arg-type]
        return (callee or function)(*bound.args, **bound.kwargs)

    return call


def summary_for(
    function: Any, values: Mapping[str, Any], places: Collection[str], exact_sums: Collection[Span] = ()
) -> Summary:
    """For other strides at these places. It holds whatever the other arguments are, if the same are given."""

    def kind(name: str, value: Any) -> Any:
        kinds = [
            Reordered() if place in places else ARRAY if type(leaf) is np.ndarray else OTHER
            for place, leaf in leaves_in(value, name)
        ]
        return kinds if is_container(value) else kinds[0]

    kinds = {name: kind(name, value) for name, value in values.items()}
    return as_keywords(function, lambda *args, **kwargs: summary_of(function, args, kwargs, exact_sums))(
        kinds
    )


def packable(values: Mapping[str, Any], layouts: Mapping[str, Layout | None]) -> set[str]:
    """The places of plain arrays that share no memory, and whose short axes are still as short.

    A sum along such an axis is then still added up in turn.
    """
    arrays = [(place, one) for place, one in leaves_of(values) if isinstance(one, np.ndarray)]

    def suits(n: int, array: np.ndarray, layout: Layout) -> bool:
        return (
            type(array) is np.ndarray
            and array.ndim == len(layout.shape)
            and all(
                known.adds_in_turn(array.dtype, new)
                for old, new in zip(layout.shape, array.shape)
                if old < known.PAIRWISE_FROM
            )
            and not overlaps_itself(array.shape, array.strides, array.itemsize)
            and not any(m != n and np.may_share_memory(array, other) for m, (_, other) in enumerate(arrays))
        )

    unfit = {
        place
        for n, (place, one) in enumerate(arrays)
        if not ((layout := layouts.get(place)) and suits(n, one, layout))
    }
    return {place for place, _ in arrays} - unfit


def wrapped(function: Any, layouts: Mapping[str, Any]) -> Callable[..., Any]:
    """It copies arrays in C order that the function only reads, is blind to, and gives no view of.

    Any others are passed on as they are. What it returns is in the order that the caller expects.
    """
    signature, call = inspect.signature(function), as_keywords(function)
    summaries: dict[Any, Summary] = {}

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        values = signature.bind(*args, **kwargs).arguments
        in_c_order = {
            place for place, one in leaves_of(values) if type(one) is np.ndarray and one.flags.c_contiguous
        }
        places = frozenset(packable(values, layouts) & in_c_order)
        if places and (key := (places, *((at, type(one)) for at, one in leaves_of(values)))) not in summaries:
            summaries[key] = summary_for(function, values, places)
        if not places or (summary := summaries[key]).obstacles or summary.writes or summary.is_reordered:
            return function(*args, **kwargs)
        return call(
            with_leaves(values, lambda at, one: laid_out(one, layouts[at]) if at in places else one, [])
        )

    return wrapper
