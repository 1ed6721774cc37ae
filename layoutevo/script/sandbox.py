"""Keeping this process, which runs the user's code, away from the user's files."""

from pathlib import Path


def write_through(folder: Path) -> None:
    """From now on, what this process writes in the folder reaches the disk."""
