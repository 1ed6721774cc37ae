import re
from dataclasses import dataclass, field
from typing import Literal

import pytest

from layoutevo.errors import InputError
from layoutevo.records import decode, encode


@dataclass(frozen=True)
class Part:
    count: int
    weight: float = 1.0

    def __post_init__(self):
        if self.count < 0:
            raise InputError("count is negative")


@dataclass(frozen=True)
class Whole:
    parts: dict[str, tuple[Part, ...]] = field(default_factory=dict)
    either: int | str | tuple[int, ...] | Part | None = None
    kind: Literal["a", "b"] = "a"
    scratch: list = field(default_factory=list, init=False, compare=False)


@pytest.mark.parametrize("either", [3, "three", (1, 2), Part(3), None])
def test_each_member_of_a_union_comes_back(either):
    whole = Whole({"x": (Part(2**70, 0.1),)}, either)
    assert decode(Whole, encode(whole)) == whole and "scratch" not in encode(whole)


def test_a_whole_number_serves_as_a_float():
    assert repr(decode(Part, {"count": 1, "weight": 2}).weight) == "2.0"


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"parts": {"x": [{"count": 1, "wieght": 2}]}}, "$.parts.x[0]` has the unknown key 'wieght'"),
        ({"scratch": []}, "unknown key 'scratch' (known: parts, either, kind)"),
        ({"either": {}}, "missing required field `count` - at `$.either`"),
        ({"either": {"count": True}}, "got `bool` - at `$.either.count`"),
        ({"either": {"count": 1.0}}, "got `float` - at `$.either.count`"),
        ({"either": {"count": 1, "weight": True}}, "$.either.weight"),
        ({"either": {"count": 1, "weight": float("nan")}}, "$.either.weight` must be a number"),
        ({"either": {"count": 1, "weight": -float("inf")}}, "$.either.weight` must be a number"),
        ({"either": [1, 10**400]}, "$.either[1]` must be a number"),
        ({"either": {"count": -1}}, "count is negative"),
        ({"kind": "c"}, "'c' - at `$.kind`"),
        ({"kind": "\ud800"}, "surrogate"),
        ([], "Expected `object`"),
    ],
)
def test_a_wrong_field_is_named(value, message):
    with pytest.raises(InputError, match=re.escape(message)):
        decode(Whole, value)
