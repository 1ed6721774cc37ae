"""A user's names as text that is safe in generated code."""

import json
import re
import unicodedata
from collections.abc import Iterable


def quoted(text: str) -> str:
    """Text that is safe in a line comment: one line, in ASCII, in quotes, with no comment marker."""
    return json.dumps(text).replace("*", "\\u002a").replace("??", "?\\u003f")


def identifier(name: str) -> str:
    """An ASCII identifier. Templates add a word to it, so keywords do no harm."""
    plain = "_".join(re.findall(r"[A-Za-z0-9]+", unicodedata.normalize("NFKD", name)))
    return plain if plain[:1].isalpha() else f"x{plain}"


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """A distinct identifier for each name."""
    found: dict[str, str] = {}
    for name in names:
        plain = identifier(name)
        found[name] = next(
            i for i in (plain, *(f"{plain}{n}" for n in range(2, len(found) + 3))) if i not in found.values()
        )
    return found
