"""Reading the small files of /proc and /sys, any of which a system may lack or hide."""

from pathlib import Path


def read_fact(path: Path) -> str:
    """The file's text, or nothing."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""


def read_number(path: Path) -> int:
    """The whole number in the file, or 0."""
    text = read_fact(path)
    return int(text) if text.isdigit() else 0
