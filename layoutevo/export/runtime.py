"""What the files of the Python export import. Users keep those files, so these names must stay."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from layoutevo.backends.registry import backend_named
from layoutevo.errors import InputError, brief
from layoutevo.layout import Layout
from layoutevo.program import Place, Signature
from layoutevo.program.axes import Axes
from layoutevo.program.rewrite import Rewrite

_PREPARED_KERNELS = 256  # a kernel with its grid and block is a new object for each launch


class TunedCall(NamedTuple):
    """`layouts` is by place. None marks an array that was tuned, and is best as it is."""

    name: str
    parameters: tuple[str, ...]
    layouts: Mapping[str, Layout | None]
    axes: Mapping[str, Any] | None = None

    @property
    def signature(self) -> Signature:
        axes = Axes(**self.axes) if self.axes else None
        return Signature(self.name, self.parameters, {place: place for place in self.layouts}, axes=axes)


class TunedCalls:
    """The calls of a result."""

    def __init__(
        self,
        backend: str,
        calls: Sequence[TunedCall],
        rewrites: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        self._backend = backend_named(backend).rewritten(tuple(Rewrite(**one) for one in rewrites))
        self._calls = calls

    def wrap(self, kernel: Any) -> Callable[..., Any]:
        """A function that is called like the kernel. It packs plain arrays, runs, and writes back."""
        call = self._call_of(kernel)
        return self._backend.wrap(kernel, call.signature, call.layouts)

    @lru_cache(maxsize=_PREPARED_KERNELS)  # noqa: B019
    def prepared(self, kernel: Any) -> Callable[..., Any]:
        """The kernel, made to take packed arrays and to lay out what it allocates. It packs no argument."""
        name = self._name_of(kernel)
        layouts = {at: one for call in self._calls if call.name == name for at, one in call.layouts.items()}
        axes = next((call.axes for call in self._calls if call.name == name), None)
        sites = TunedCall(
            name, (), {at: one for at, one in layouts.items() if axes or Place.of(at).is_site}, axes
        )
        return self._backend.wrap(kernel, sites.signature, sites.layouts)

    def pack(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The first kernel's arguments, with a packed copy of each tuned array."""
        return self._backend.pack(None, self._calls[0].signature, self._calls[0].layouts, args, kwargs)

    def pack_for(self, kernel: Any, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`pack` for any of the tuned kernels. It also lets one with explicit signatures take the result."""
        call = self._call_of(kernel)
        return self._backend.pack(kernel, call.signature, call.layouts, args, kwargs)

    def _name_of(self, kernel: Any) -> str:
        if not self._backend.accepts(kernel):
            raise InputError(f"{brief(kernel)} is not a compiled kernel. Pass the kernel itself.")
        return self._backend.name_of(kernel)

    def _call_of(self, kernel: Any) -> TunedCall:
        name = self._name_of(kernel)
        if found := [call for call in self._calls if call.name == name]:
            return found[0]
        raise InputError(
            f"These layouts are for {', '.join(one.name for one in self._calls)}, not for {name}."
        )


def packed_array(layout: Layout, array: Any, on_gpu: bool = False) -> Any:
    """A packed copy of an array of any extents."""
    if on_gpu:
        from layoutevo.packed.gpu.packing import packed_on_device

        return packed_on_device(layout.scheme, array)
    from layoutevo.packed.packing import packed_copy

    return packed_copy(layout.scheme, array)


def unpacked_array(packed: Any, on_gpu: bool = False) -> Any:
    """A plain copy in C order."""
    return packed.unpack() if on_gpu else np.array(packed, order="C")
