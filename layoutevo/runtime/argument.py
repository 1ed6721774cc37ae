"""What lets a packed array be the argument of a numba kernel."""


class TiledArgument:
    """Needs `storage`, `geometry`, `view`, `plain_order` and `viewed(view)` of its subclass."""


class StridedArgument:
    """For an `ndarray` subclass with `geometry`, `plain_order` and `viewed(view)`."""
