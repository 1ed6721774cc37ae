import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import layoutevo as le
from layoutevo.layout import parse_shape
from layoutevo.layout.sharing import shared_plan
from layoutevo.runtime.expression import EXTENT, INDEX, NUMBER, evaluate
from tests.support import all_offsets, layouts


def test_the_papers_example():
    assert le.Layout.parse("1,1,2,0,0,1,2,0,2").offset(3, 5, 4) == 313


@pytest.mark.parametrize("order", ["C", "F"])
def test_canonical_orders_are_numpys(order):
    layout = le.Layout.parse(order, (3, 5, 7))
    assert all(
        layout.offset(*i) == np.ravel_multi_index(i, (3, 5, 7), order=order) for i in np.ndindex(3, 5, 7)
    )


@settings(max_examples=200)
@given(layouts())
def test_offsets_follow_the_definition_and_are_one_to_one(layout):
    offsets = all_offsets(layout)
    assert len(np.unique(offsets)) == offsets.size and offsets.max() < layout.size
    assert layout.offset(*[-1] * offsets.ndim) == offsets.flat[-1]
    for flat in np.random.default_rng(0).integers(offsets.size, size=20):
        assert layout.offset(*np.unravel_index(flat, layout.shape)) == offsets.flat[flat]


@settings(max_examples=200)
@given(layouts())
def test_text_round_trips_and_simplifying_keeps_offsets(layout):
    assert le.Layout.parse(str(layout), layout.shape) == layout == pickle.loads(pickle.dumps(layout))
    np.testing.assert_array_equal(all_offsets(layout.simplified()), all_offsets(layout))
    assert layout.capped(1.25).overhead <= 1.25 and layout.describe().endswith("× memory")


@settings(max_examples=150)
@given(layouts())
def test_pack_puts_each_element_at_its_offset_and_round_trips(layout):
    values = np.arange(1, np.prod(layout.shape) + 1, dtype=np.int32).reshape(layout.shape)
    for source in (values, np.asfortranarray(values), np.flip(np.flip(values).copy())):
        packed = layout.pack(source)
        np.testing.assert_array_equal(np.asarray(packed), values)
        if layout.strides is None:
            np.testing.assert_array_equal(packed.storage[all_offsets(layout)], values)
            assert np.count_nonzero(packed.storage) == values.size
        else:
            assert isinstance(packed, np.ndarray) and not np.shares_memory(packed, source)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "float64", "complex64", "complex128"])
@pytest.mark.parametrize("text", ["morton", "F+5", "1,1,1,1,0,0/C+16"])
def test_pack_keeps_every_element_type(dtype, text):
    values = (np.random.default_rng(0).random((150, 260)) * 3).astype(dtype)
    back = np.asarray(le.Layout.parse(text, values.shape).pack(values))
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
    "text", ["0,0,0", "1,0,1,0,1,0,1", "2/C", "axes=0,0", "1,1,1,1/C", "C+1,2,3", "Z", ""]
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


@given(layouts())
def test_a_scheme_gives_its_layouts_offsets_at_the_tuned_shape(layout):
    geometry = layout.scheme.bind(layout.shape)
    np.testing.assert_array_equal(geometry.offset(np.indices(layout.shape)), all_offsets(layout))
    assert all_offsets(layout).max() < geometry.size <= layout.size
    assert bool(layout.scheme.tile) == (layout.strides is None) or layout.cell or 1 in layout.shape


@given(layouts(), st.data())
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
