"""Short fingerprints that tell whether something has changed."""

import hashlib
from collections.abc import Iterable
from typing import Any


def digest(parts: Iterable[Any]) -> str:
    return hashlib.sha256(repr([*parts]).encode()).hexdigest()[:16]
