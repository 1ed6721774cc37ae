"""The counts and causes of a GPU kernel, from traces that are written out by hand."""

import numpy as np
import pytest

from layoutevo import Layout
from layoutevo.machine import find_machine
from layoutevo.program import Buffer
from layoutevo.report import causes
from layoutevo.result.profile import Profile
from layoutevo.simulate.gpu.simulator import GpuSimulator
from layoutevo.trace.gpu_sites import Site
from layoutevo.trace.model import Blocks, GpuTrace
from layoutevo.trace.words import ARRAY_SHIFT, SITE_SHIFT

SIDE, WARPS = 32, 8
BUFFERS = {
    "A": Buffer((SIDE, SIDE), "float32", (0, 1), start=0),
    "tile": Buffer((SIDE, SIDE), "float32", (0, 1), start=0, shared=True),
}


def profile_of(of_a, of_tile, **layouts):
    """One block, whose thread (x, y) touches `A` on line 1 and `tile` on line 2, at the given indices."""
    x, y = np.meshgrid(np.arange(SIDE), np.arange(WARPS))

    def requests(number, index):
        i, j = index(x, y)
        words = number << SITE_SHIFT | number << ARRAY_SHIFT | i * SIDE + j
        return (Blocks(words[None, :, None], 1.0, 1),)

    trace = GpuTrace((*BUFFERS,), requests(0, of_a), requests(1, of_tile), (Site("k.cu:1"), Site("k.cu:2")))
    plan = {name: Layout.parse(text, (SIDE, SIDE)) for name, text in layouts.items()}
    machine = find_machine("h100")
    return Profile("k", machine, BUFFERS, GpuSimulator(trace, BUFFERS, machine).explain(plan), {}, layouts)


def along(x, y):
    return y, x


def down(x, y):
    return x, y


@pytest.mark.slow
@pytest.mark.parametrize(
    ("index", "sectors", "passes", "stride"),
    [
        (along, 4, 1, 4),
        (down, 32, 32, 128),
        (lambda x, y: (x // 16, x % 16 * 2), 8, 2, 8),
        (lambda x, y: (y, 0 * x), 1, 1, 0),
    ],
)
def test_sectors_passes_and_strides_by_hand(index, sectors, passes, stride):
    a, tile = profile_of(index, index).lines
    assert (a.line, a.accesses, a.sectors, a.walks[0].stride) == ("k.cu:1", WARPS, sectors, stride)
    assert (tile.line, tile.accesses, tile.passes, tile.fewest) == ("k.cu:2", WARPS, passes, 1)


@pytest.mark.parametrize(("layout", "sectors", "lines"), [("C", 32, 32), ("1,1,1,0,0/C", 32, 8), ("F", 4, 1)])
def test_cache_lines_of_a_request_by_hand(layout, sectors, lines):
    row = profile_of(down, along, A=layout).lines[0]
    assert (row.sectors, row.cache_lines) == (sectors, lines)


def test_uncoalesced_requests_are_named_and_a_layout_cures_them():
    profile = profile_of(down, along)
    (cause,) = causes.findings(profile)
    assert (cause.kind, cause.line) == (causes.UNCOALESCED, "k.cu:1")
    assert "128 bytes apart in A, so a request takes 32 sectors, where 4 would do" in cause.sentence
    assert "Swapping the roles of x and y" in causes.swap_advice(profile, cause)
    assert causes.findings(profile_of(down, along, A="F"))[0].kind == causes.NOTHING


def test_bank_conflicts_are_named_and_padding_cures_them():
    (cause,) = causes.findings(profile_of(along, down))
    assert (cause.kind, cause.line) == (causes.BANK_CONFLICTS, "k.cu:2") and "32 passes" in cause.sentence
    assert profile_of(along, down, tile="C+1").lines[1].passes == 1
