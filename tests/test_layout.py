import pickle
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutevo as le
from layoutevo.layout import parse_shape
from layoutevo.layout.expression import EXTENT, INDEX, NUMBER, evaluate
from layoutevo.layout.groups import Group, fields_of, group_starts, seats_of
from layoutevo.layout.sharing import shared_plan
from tests.support import all_addresses, all_offsets, layouts, random_groups, random_merger, random_record

ANY_LAYOUT = layouts() | layouts(twisted=True)
RANDOMS = st.integers(0, 2**32).map(random.Random)


def test_the_papers_example():
    assert le.Layout.parse("1,1,2,0,0,1,2,0,2").offset(3, 5, 4) == 313


@pytest.mark.parametrize("order", ["C", "F"])
def test_canonical_orders_are_numpys(order):
    layout = le.Layout.parse(order, (3, 5, 7))
    assert all(
        layout.offset(*i) == np.ravel_multi_index(i, (3, 5, 7), order=order) for i in np.ndindex(3, 5, 7)
    )


@pytest.mark.slow
@settings(max_examples=200)
@given(ANY_LAYOUT)
def test_offsets_follow_the_definition_and_are_one_to_one(layout):
    offsets = all_offsets(layout)
    assert len(np.unique(offsets)) == offsets.size and offsets.max() < layout.size
    assert layout.offset(*[-1] * offsets.ndim) == offsets.flat[-1]
    for flat in np.random.default_rng(0).integers(offsets.size, size=20):
        assert layout.offset(*np.unravel_index(flat, layout.shape)) == offsets.flat[flat]


@settings(max_examples=200)
@given(ANY_LAYOUT)
def test_text_round_trips_and_simplifying_keeps_offsets(layout):
    assert le.Layout.parse(str(layout), layout.shape) == layout == pickle.loads(pickle.dumps(layout))
    np.testing.assert_array_equal(all_offsets(layout.simplified()), all_offsets(layout))
    assert layout.capped(1.25).overhead <= 1.25 and layout.describe().endswith("× memory")


@settings(max_examples=150)
@given(ANY_LAYOUT)
def test_pack_puts_each_element_at_its_offset_and_round_trips(layout):
    values = np.arange(1, np.prod(layout.shape) + 1, dtype=np.int32).reshape(layout.shape)
    for source in (values, np.asfortranarray(values), np.flip(np.flip(values).copy())):
        packed = layout.pack(source)
        np.testing.assert_array_equal(np.array(packed), values)
        np.testing.assert_array_equal(packed.storage[all_offsets(layout)], values)
        assert np.count_nonzero(packed.storage) == values.size


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("text", ["morton", "F+5", "1,1,1,1,0,0/C+16"])
def test_pack_keeps_every_element_type(dtype, text):
    values = (np.random.default_rng(0).random((150, 260)) * 3).astype(dtype)
    back = np.array(le.Layout.parse(text, values.shape).pack(values))
    assert back.dtype == dtype and (back == values).all()


def test_packing_another_shape_is_an_error():
    with pytest.raises(le.InputError, match="shape 8×8, not 8×9"):
        le.Layout.parse("morton", (8, 8)).pack(np.zeros((8, 9)))


@pytest.mark.parametrize(
    "text", ["[1, 0, 1, 0]", "(1,0,1,0)", " 1 0 1 0 ", '"1,0,1,0"', "Morton", "1,0,1,0,"]
)
def test_layouts_as_people_type_them(text):
    assert str(le.Layout.parse(text, (4, 4))) == "1,0,1,0"


@pytest.mark.parametrize(
    "text", ["2048x2048", "2048X2048", "2048,2048", "2048×2048", "(2048, 2048)", " 2048 x 2048"]
)
def test_shapes_as_people_type_them(text):
    assert parse_shape(text) == (2048, 2048)


@pytest.mark.parametrize(
    "text",
    [
        *["0,0,0", "1,0,1,0,1,0,1", "2/C", "axes=0,0", "1,1,1,1/C", "C+1,2,3", "Z", ""],
        *["skew=1+1/C", "skew=2+0/C", "cell/skew=1+0/C", "skew=1+0/cell/C", "xor=1,0,2,2/C", "xor=1,0,0,0/C"],
        *["C@", "C@x,,y", "C@x|x", "C@x,y*3", "C@x,y*0", "C@x,y*", "C@x,y*8192", "@x"],
    ],
)
def test_layouts_that_do_not_fit_are_refused(text):
    with pytest.raises(le.InputError):
        le.Layout.parse(text, (8, 8))


@pytest.mark.parametrize(
    ("text", "shape", "words"),
    [
        ("1,1,0,0,1,1,1,0,0,0/C", (256, 256), "4×4 tiles inside 32×32 tiles, in row order, 1.00× memory"),
        ("F+16", (160, 160), "column order, padded by 16, 1.10× memory"),
        ("morton", (257, 257, 257), "Morton order, 7.91× memory"),
        ("1,1,1,0,0,0", (8, 8), "row order, 1.00× memory"),
        (
            "skew=1+0/F",
            (9, 9),
            "column order, skewed so that each anti-diagonal of axes 0 and 1 has one index on axis 1, "
            "1.00× memory",
        ),
        (
            "xor=1,0,4,2/C",
            (8, 96),
            "row order, runs of 16 along axis 1 swizzled by 2 bits of axis 0, 1.33× memory",
        ),
        (
            "C@x,y*8|vx,vy|mass",
            (9,),
            "x, y in blocks of 8; vx, vy side by side; mass in an array of its own, 1.00× memory",
        ),
        ("F@x|y", (9, 9), "x, y each in an array of its own; column order, 1.00× memory"),
    ],
)
def test_words(text, shape, words):
    assert le.Layout.parse(text, shape).describe() == words


def test_resizing_keeps_the_tile_and_the_storage_cap():
    tiles = le.Layout.parse("1,1,0,0/C+16", (64, 64))
    assert str(tiles.resized((1000, 500))) == "1,1,0,0/C+16"
    carried = le.Layout.parse("morton", (1024, 1024)).resized((1100, 1100))
    assert carried.overhead <= 1.25 and carried.tile[:8] == (1, 0) * 4
    with pytest.raises(le.InputError, match="2 axes"):
        tiles.resized((4, 4, 4))


def test_one_chromosome_serves_arrays_with_components():
    plan = shared_plan("0,1,2,0,1,2,0,1,2", {"A": (8, 8, 8, 3), "P": (8, 8, 8), "list": (100,)})
    assert plan.keys() == {"A", "P"}
    assert plan["A"].offset(3, 5, 6, 2) == 3 * plan["P"].offset(3, 5, 6) + 2


@given(ANY_LAYOUT)
def test_a_scheme_gives_its_layouts_offsets_at_the_tuned_shape(layout):
    geometry = layout.scheme.bind(layout.shape)
    np.testing.assert_array_equal(geometry.offset(np.indices(layout.shape)), all_offsets(layout))
    assert all_offsets(layout).max() < geometry.size <= layout.size
    assert (
        bool(layout.scheme.tile) == (layout.strides is None)
        or layout.cell
        or layout.twist
        or 1 in layout.shape
    )


@given(ANY_LAYOUT, st.data())
def test_formulas_give_the_offsets_of_the_definition_at_any_extents(layout, data):
    rank = len(layout.shape)
    shape = data.draw(st.tuples(*[st.integers(1, round(5000 ** (1 / rank)))] * rank))
    carried = layout.carried(shape)
    for with_deposit in (False, True):
        offset, numbers, size = layout.scheme.formula(with_deposit)
        *values, stored = evaluate([*numbers, size], {EXTENT: shape})
        (offsets,) = evaluate([offset], {INDEX: np.indices(shape), NUMBER: values})
        np.testing.assert_array_equal(offsets, all_offsets(carried))
        assert len(np.unique(offsets)) == offsets.size and offsets.max() < stored <= carried.size


@pytest.mark.parametrize("shape", [(4097, 4097), (3000, 3), (3, 3000), (1, 1), (257, 1100)])
def test_a_carried_tile_wastes_little_at_any_shape(shape):
    assert le.Layout.parse("morton", (4096, 4096)).carried(shape).overhead <= 1.25


@pytest.mark.parametrize("columns", [512, 1000, 1008, 4001, 8192])
def test_padding_stays_an_odd_number_of_cache_lines(columns):
    row = le.Layout.parse("C+16", (4096, 4096)).carried((100, columns)).strides[0]
    assert row % 32 == 16 and columns <= row < columns + 32


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("skew=1+0/F", [[0, 3, 6, 9], [4, 7, 10, 1], [8, 11, 2, 5]]),
        ("skew=1-0/F", [[0, 3, 6, 9], [10, 1, 4, 7], [8, 11, 2, 5]]),
        ("xor=1,0,0,2/C", [[0, 1, 2, 3], [5, 4, 7, 6], [10, 11, 8, 9]]),
        ("xor=1,0,1,1/C", [[0, 1, 2, 3], [6, 7, 4, 5], [8, 9, 10, 11]]),
    ],
)
def test_twists_worked_out_by_hand(text, rows):
    layout = le.Layout.parse(text, (3, 4))
    assert all_offsets(layout).tolist() == rows == [[layout.offset(i, j) for j in range(4)] for i in range(3)]


@given(ANY_LAYOUT, RANDOMS)
def test_only_layouts_with_the_same_offsets_have_the_same_key(layout, rng):
    other = replace(
        layout, twist=rng.choice([None, layout.twist]), order=layout.order[:: rng.choice([1, -1])]
    )
    assert other.key != layout.key or (all_offsets(other) == all_offsets(layout)).all()
    assert layout.simplified().key == layout.key


@settings(max_examples=300)
@given(ANY_LAYOUT, st.data())
def test_a_carried_layout_stays_within_its_bound_on_memory(layout, data):
    """Without padding: 1.25×, or each axis rounded up as far as it was at the tuned shape."""
    layout, rank = replace(layout, pad=(0,) * len(layout.pad)), len(layout.shape)
    shape = data.draw(st.tuples(*[st.integers(1, round(1e8 ** (1 / rank)))] * rank))
    assert layout.carried(shape).overhead <= 1.25 * layout.overhead * 1.03
    assert layout.resized(shape).overhead <= max(1.25, layout.overhead)


@given(st.integers(1, 5000), st.integers(1, 64), st.integers(1, 5000))
def test_carried_padding_takes_a_quarter_at_most_or_its_own_share(tuned, pad, length):
    layout = le.Layout.parse(f"C+{pad}", (9, tuned))
    assert layout.carried((9, length)).overhead <= max(1.25, layout.overhead) + 1 / 256
    assert layout.carried((50, tuned)).pad == layout.pad


def test_a_swizzle_is_dropped_where_it_would_waste_memory_and_a_skew_never_is():
    swizzle, skew = (le.Layout.parse(text, (1024, 1024)) for text in ("xor=1,0,4,3/C", "skew=1+0/F"))
    assert str(swizzle.carried((50, 1000))) == "xor=1,0,4,3/C" and str(swizzle.carried((1000, 130))) == "C"
    assert str(skew.carried((7, 1000))) == "skew=1+0/F" and skew.carried((7, 1000)).overhead == 1


def test_groups_worked_out_by_hand():
    record = np.dtype([("flag", "u1"), ("x", "f4"), ("y", "f4"), ("id", "i8"), ("tag", "i2")])
    addresses, size = all_addresses(le.Layout.parse("C@y,x*2|flag", (3,)), record)
    expected = {"flag": [640, 641, 642], "x": [0, 4, 16], "y": [8, 12, 24], "id": [1280, 1296, 1312]}
    assert {name: [*addresses[name]] for name in expected} == expected
    assert [*addresses["tag"]] == [1288, 1304, 1320] and size == 1328


def assert_members_follow_the_definition_and_share_no_byte(layout, record):
    addresses, size = all_addresses(layout, record)
    seats = seats_of(layout.groups, fields_of(record))
    starts = group_starts([*seats.values()], layout.size)
    assert starts[-1] == size
    owners = np.zeros(size, int)
    for name, (member, group, start, lane) in seats.items():
        shape, scalar = layout.shape + member.shape, member.dtype.itemsize
        geometry = layout.geometry.scheme.in_lane(lane).bind(shape)
        found = starts[group] + start + scalar * geometry.offset(np.indices(shape))
        within = np.arange(0, member.nbytes, scalar).reshape(member.shape)
        np.testing.assert_array_equal(found, np.add.outer(addresses[name], within))
        assert not (found % scalar).any()
        assert found.max() < starts[group] + start + scalar * geometry.size <= starts[group + 1]
        np.add.at(owners, np.add.outer(found, range(scalar)), 1)
    assert owners.max() == 1


@given(ANY_LAYOUT.filter(lambda layout: layout.size < 10_000), RANDOMS)
def test_fields_follow_the_definition_and_share_no_byte(layout, rng):
    record = np.dtype([*random_record(rng).descr, *[("label", "S5")] * rng.randrange(2)])
    grouped = replace(layout, groups=random_groups(rng, [*record.names, "absent"]))
    assert_members_follow_the_definition_and_share_no_byte(grouped, record)


@given(RANDOMS)
def test_merged_arrays_follow_the_definition_and_share_no_byte(rng):
    dtypes = np.dtype([(name, rng.choice(["f4", "f8", "u1", "i2"])) for name in "ABCD"[: rng.randint(2, 4)]])
    shape = tuple(rng.randint(1, 12) for _ in range(rng.randint(1, 3)))
    plan = random_merger(rng, shape, dtypes.names, twisted=rng.random() < 0.5)
    assert_members_follow_the_definition_and_share_no_byte(plan["A"], dtypes)


ODD_NAMES = st.text(min_size=1, max_size=6) | st.sampled_from(
    ["a,b", "x|y", "p*8", "@", " x", "50%", "%41", "'", '"', "a/b", "pair[0]", "k#2.A", "Δt", "C", "a;b:c"]
)


@pytest.mark.slow
@given(ANY_LAYOUT, st.lists(ODD_NAMES, min_size=1, max_size=9, unique=True), RANDOMS)
def test_groups_round_trip_as_text_and_are_carried_whatever_their_names(layout, names, rng):
    grouped = replace(layout, groups=random_groups(rng, names))
    assert le.Layout.parse(str(grouped), layout.shape) == grouped == pickle.loads(pickle.dumps(grouped))
    assert le.Layout.parse(f' "{grouped}" ', layout.shape) == grouped
    larger = tuple(extent + 3 for extent in layout.shape)
    assert grouped.carried(larger).groups == grouped.resized(larger).groups == grouped.groups
    assert grouped.simplified().groups == grouped.capped(1).groups == grouped.groups
    assert (name := grouped.groups[0].names[0]) in grouped.words or not name.isprintable()
    assert grouped.strides is None and grouped.complexity > layout.complexity


def test_names_in_groups_keep_their_case_and_lose_their_spaces():
    assert le.Layout.parse("f @ Ex, ex * 4 | B", (4, 4)).groups == (Group(("Ex", "ex"), 2), Group(("B",)))
