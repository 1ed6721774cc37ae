"""Times and counts, as they are shown."""

_SUFFIXES = ("", "k", "M", "G", "T", "P")


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def count_in_words(count: float) -> str:
    """Whole below ten thousand, and otherwise to three figures."""
    power = min((len(f"{float(f'{count:.3g}'):.0f}") - 1) // 3, len(_SUFFIXES) - 1) if count >= 1e4 else 0
    return f"{count / 1000**power:.3g}{_SUFFIXES[power]}" if power else f"{count:.0f}"
