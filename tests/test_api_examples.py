"""The examples in the docstrings of the public functions run."""

import doctest
from importlib import import_module

import pytest


@pytest.mark.parametrize("name", ["evolve", "score", "result"])
def test_docstring_examples(name):
    outcome = doctest.testmod(import_module(f"layoutevo.api.{name}"))
    assert outcome.attempted and not outcome.failed
