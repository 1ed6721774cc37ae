"""Every example in the package's docstrings runs, and prints what it shows."""

import doctest
from importlib import import_module
from pathlib import Path

import pytest

import layoutevo

PACKAGE = Path(layoutevo.__file__).parent


def modules_with_examples():
    for path in sorted(PACKAGE.rglob("*.py")):
        if ">>> " in path.read_text(encoding="utf-8"):
            parts = path.relative_to(PACKAGE).with_suffix("").parts
            traces_a_kernel = parts[0] == "api"
            yield pytest.param(".".join(parts), marks=[pytest.mark.slow] * traces_a_kernel)


@pytest.mark.parametrize("name", [*modules_with_examples()])
def test_docstring_examples(name):
    outcome = doctest.testmod(import_module(f"layoutevo.{name}".removesuffix(".__init__")))
    assert outcome.attempted and not outcome.failed
