"""The counts on each line, against kernels whose answers follow by hand, and the cause that is stated."""

import html
import json
from dataclasses import replace

import numpy as np
import pytest
from numba import njit
from typer.testing import CliRunner

import layoutevo as le
from layoutevo.cli.app import app
from layoutevo.machine import find_machine
from layoutevo.report import causes
from tests.support import import_file

LINE = 64  # bytes
L1_LINES = 512  # of the `zen3` preset


def explain(kernel, *args, **options):
    return le.explain(kernel, args, machine="zen3", **options)


def text_of(profile, line):
    return profile.source[line].strip()


@njit
def rows_then_columns(A, B, out):
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            out[0] += A[i, j]
    for j in range(B.shape[1]):
        for i in range(B.shape[0]):
            out[0] += B[i, j]


@njit
def down_columns(A):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] += 1


@njit
def first_column(A, turns):
    total = 0.0
    for _ in range(turns):
        for i in range(len(A)):
            total += A[i, 0]
    return total


@njit
def every(x, step):
    total = 0.0
    for i in range(0, len(x), step):
        total += x[i]
    return total


@njit
def diagonals(A):
    for d in range(A.shape[0]):
        for i in range(d + 1):
            A[i, d - i] += 1


@njit
def gather(x, where):
    total = 0.0
    for i in where:
        total += x[i]
    return total


@njit
def drift(P):
    for i in range(len(P)):
        P[i].x += P[i].v


@njit
def multiply(A, B, C):
    for i in range(len(A)):
        for j in range(len(A)):
            for k in range(len(A)):
                C[i, j] += A[i, k] * B[k, j]


def test_a_row_walk_and_a_column_walk_by_hand():
    """A column of B has more lines than L1, so each access misses, and uses 8 of the line's 64 bytes."""
    n, m = 3 * L1_LINES, 72
    profile = explain(rows_then_columns, np.ones((n, m)), np.ones((n, m)), np.zeros(1))
    a, b = (next(row for row in profile.lines if row.array == name) for name in "AB")
    assert [text_of(profile, row.line) for row in (a, b)] == ["out[0] += A[i, j]", "out[0] += B[i, j]"]
    assert a.accesses == b.accesses == n * m
    assert a.misses["L1"] == pytest.approx(n * m * 8 / LINE, abs=1) and a.used == pytest.approx(1, abs=1e-3)
    assert b.misses["L1"] == n * m and b.used == 8 / LINE and b.conflicts["L1"] == 0
    assert [(walk.step, walk.stride) for walk in a.walks + b.walks] == [((0, 1), 8), ((1, 0), 8 * m)]


def test_the_counts_are_for_the_layout_that_is_asked_for():
    n, m = 3 * L1_LINES, 72
    (row,) = explain(down_columns, np.ones((n, m)), layout="F").lines
    assert (row.accesses, row.misses["L1"], row.used) == (2 * n * m, n * m * 8 / LINE, 1)
    assert row.walks[0].stride == 8


def test_conflicts_by_hand():
    """Rows 4096 bytes apart all fall in one set of 8 ways, though a column of 100 lines would fit in L1."""
    (row,) = explain(down_columns, np.ones((100, 512))).lines
    assert row.misses["L1"] == 100 * 512
    assert row.conflicts["L1"] == pytest.approx(100 * 512 * 7 / 8, rel=0.005)


@pytest.mark.parametrize("step", [1, 2, 4, 16])
def test_skipped_elements_by_hand(step):
    (row,) = explain(every, np.ones(1 << 17), step).lines
    assert row.accesses == (1 << 17) / step and row.walks[0].stride == 8 * step
    assert row.used == pytest.approx(max(1 / step, 1 / 8), abs=1e-3)
    assert row.misses["L1"] == pytest.approx((1 << 17) / max(step, 8), abs=1)


def test_a_sampled_run_has_the_counts_of_the_whole():
    profile = explain(down_columns, np.ones((3000, 1000)))
    (row,) = profile.lines
    assert row.accesses == 6e6 and row.misses["L1"] == pytest.approx(3e6, rel=0.01)
    assert row.used == pytest.approx(8 / LINE, rel=0.01)
    assert profile.frame()["accesses"].tolist() == [6e6]


WIDE = np.dtype([("x", "f8"), ("v", "f8"), *((f"other{n}", "f8") for n in range(6))])


def test_the_fields_of_a_record_have_rows_of_their_own():
    rows = {row.name: row for row in explain(drift, np.zeros(20_000, WIDE)).lines}
    assert {name: row.accesses for name, row in rows.items()} == {"P.x": 40_000, "P.v": 20_000}
    assert sum(row.misses["L1"] for row in rows.values()) == pytest.approx(20_000, abs=1)
    assert rows["P.x"].walks[0].stride == WIDE.itemsize


CAUSES = {
    causes.CONFLICTS: (down_columns, lambda: [np.ones((100, 512))], "A[i, j] += 1", "a power of two"),
    causes.COLUMN_WALK: (down_columns, lambda: [np.ones((2000, 72))], "A[i, j] += 1", "down the columns"),
    causes.DIAGONAL_WALK: (diagonals, lambda: [np.ones((1300, 1300))], "A[i, d - i] += 1", "diagonals of A"),
    causes.UNUSED_FIELDS: (drift, lambda: [np.zeros(20_000, WIDE)], "P[i].x += P[i].v", "2 of the 8 fields"),
    causes.SKIPPING: (every, lambda: [np.ones(1 << 17), 4], "total += x[i]", "in every 4"),
    causes.SCATTERED: (
        gather,
        lambda: [np.ones(1 << 16), np.random.default_rng(0).permutation(1 << 16)],
        "total += x[i]",
        "jumps about in x",
    ),
    causes.NOTHING: (every, lambda: [np.ones(1 << 17), 1], "total += x[i]", "already uses 100%"),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CAUSES)
def test_the_cause_and_its_line(kind):
    kernel, arguments, text, words = CAUSES[kind]
    profile = explain(kernel, *arguments())
    cause = profile.causes[0]
    assert (cause.kind, text_of(profile, cause.line)) == (kind, text) and words in cause.sentence
    assert f"Line {cause.line.partition(':')[2]} of test_explain.py" in cause.sentence in repr(profile)


def test_more_pages_than_the_tlb_holds():
    """Without huge pages, each row has a page of its own."""
    machine = replace(find_machine("zen3"), page=4096)
    profile = le.explain(first_column, (np.ones((5000, 520)), 100), machine=machine)
    assert causes.PAGE_MISSES in [cause.kind for cause in profile.causes]
    assert profile.lines[0].page_misses == pytest.approx(5000 * 100, rel=0.02)


def test_swapping_loops_is_advised_only_where_every_stride_would_be_unit():
    profile = explain(down_columns, np.ones((2000, 72)))
    inner = int(profile.lines[0].line.partition(":")[2]) - 1
    assert f"Swapping the loops on lines {inner - 1} and {inner}" in repr(profile)
    assert "check that" in repr(profile)
    assert "Swapping" in repr(explain(multiply, *(np.ones((128, 128)) for _ in "ABC")))
    assert "Swapping" not in repr(le.explain("transpose", shape=600, machine="zen3"))


@njit
def column_sums(A, out):
    for _ in range(2):
        for j in range(A.shape[1]):
            out[j] = A[:, j].sum()


@njit
def whole_rows(A):
    for _ in range(2):
        for i in range(len(A)):
            A[i] += 1


@njit
def one_loop(A):
    for _ in range(2):
        for k in range(A.size):
            A[k % len(A), k // len(A)] += 1


@njit
def comprehended(A):
    for t in range(2):
        for j in range(A.shape[1]):
            A[t, j] = sum([A[i, j] for i in range(len(A))])


@njit
def element(A, i, j):
    return A[i, j]


@njit
def through_a_helper(A, B):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] = element(B, j, i)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        (column_sums, lambda A: (A, np.zeros(72))),
        (whole_rows, lambda A: (A.T,)),
        (one_loop, lambda A: (A,)),
        (comprehended, lambda A: (A,)),
        (through_a_helper, lambda A: (A, A.T.copy())),
    ],
)
def test_loops_are_not_swapped_where_that_would_not_help(kernel, arguments):
    profile = explain(kernel, *arguments(np.ones((2000, 72))))
    assert profile.causes[0].kind == causes.COLUMN_WALK and "Swapping" not in repr(profile)


@njit
def with_a_while(A):
    for _ in range(1):
        for j in range(A.shape[1]):
            i = 0
            while i < len(A):
                A[i, j] += 1
                i += 1


def test_a_while_counts_as_a_loop_and_no_swap_follows_a_clean_bill():
    profile = explain(with_a_while, np.ones((2000, 72)))
    number = int(profile.lines[0].line.partition(":")[2])
    assert f"Swapping the loops on lines {number - 3} and {number - 1}" in repr(profile)
    assert "Swapping" not in repr(explain(down_columns, np.ones((20, 20))))


@njit
def two_passes(P):
    for i in range(len(P)):
        P[i].x += P[i].v
    for i in range(len(P)):
        P[i].other0 += P[i].other1


def test_the_fields_of_another_loop_do_not_count():
    assert "needs 2 of the 8 fields" in explain(two_passes, np.zeros(20_000, WIDE)).causes[0].sentence


@njit
def along_rows(A):
    total = 0.0
    for i in range(A.shape[0]):
        for j in range(A.shape[1]):
            total += A[i, j]
    return total


def test_views_are_counted_with_their_gaps():
    gaps = explain(along_rows, np.ones((100, 8000))[:, ::8])
    assert (gaps.lines[0].misses["L1"], gaps.lines[0].used) == (100 * 1000, 8 / LINE)
    assert gaps.causes[0].kind == causes.SKIPPING and "gaps of the view A" in gaps.causes[0].sentence
    window = explain(down_columns, np.ones((100, 512))[:, :300])
    assert window.lines[0].walks[0].stride == 4096 and window.causes[0].kind == causes.CONFLICTS
    (row,) = explain(along_rows, np.broadcast_to(np.ones(800), (100, 800))).lines
    assert row.misses["L1"] == pytest.approx(800 * 8 / LINE, abs=1)


@njit
def assign_transposed(A, B):
    A[:, :] = B.T


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel", [assign_transposed, njit(lambda A, B: B.T.copy()), njit(lambda A, B: B.T.flatten())]
)
def test_copying_a_transpose_is_a_column_walk(kernel):
    profile = explain(kernel, np.ones((72, 2000)), np.ones((2000, 72)))
    (row,) = (row for row in profile.lines if row.array == "B")
    assert (row.misses["L1"], row.walks[0].stride) == (2000 * 72, 8 * 72)


@njit
def down_an_image(A):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            for c in range(3):
                A[i, j, c] += 1


def test_a_short_inner_loop_does_not_hide_a_column_walk():
    cause = explain(down_an_image, np.ones((2000, 70, 3), np.float32)).causes[0]
    assert cause.kind == causes.COLUMN_WALK and f"{70 * 3 * 4} bytes apart" in cause.sentence


@njit
def two_phases(A, B, turns):
    for _ in range(turns):
        along_rows(A)
    down_columns(B)


@pytest.mark.slow
@pytest.mark.parametrize("turns", [250, 500])
def test_a_short_phase_has_its_misses(turns):
    """The longer run is too long to keep whole."""
    profile = explain(two_phases, np.ones((200, 200)), np.ones((2000, 200)), turns)
    (row,) = (row for row in profile.lines if row.array == "B")
    assert row.misses["L1"] == pytest.approx(row.accesses / 2, rel=0.01) and "a sample" in repr(profile)


def test_no_clean_bill_is_given_where_accesses_are_missing():
    hidden = njit(lambda A, B: A.reshape(-1)[::72].sum() + B[0].sum())
    profile = explain(hidden, np.ones((2000, 72)), np.ones((50, 50)))
    assert not profile.causes and "leave out accesses to A" in repr(profile)
    with pytest.raises(le.InputError, match=r"A must stay as it is: .*reshape"):
        explain(hidden, np.ones((2000, 72)), np.ones((50, 50)), layout="A: F")
    A = np.ones((72, 72))
    assert "B shares memory with A" in repr(explain(assign_transposed, A, A))
    with pytest.raises(le.InputError, match="two layouts for A"):
        explain(down_columns, A, layout="A: F; A: C")


def test_an_array_goes_by_the_name_that_each_kernel_has_for_it():
    A = np.ones((50, 50))
    calls = [le.Call(first_column, (A, 1)), le.Call(njit(lambda grid: grid[1, 2]), (A,))]
    assert [(row.array, row.name) for row in le.explain(calls, machine="zen3").lines] == [
        ("A", "A"),
        ("A", "grid"),
    ]


def test_calls_of_blas_are_said_to_be_left_out_and_a_broken_kernel_is_named():
    assert "the kernel calls BLAS" in repr(explain(njit(lambda A: (A @ A)[0, 0]), np.ones((50, 50))))
    with pytest.raises(le.KernelError, match="numba cannot compile"):
        explain(njit(lambda A: A.nothing), np.ones((50, 50)))


def test_explaining_leaves_the_arrays_alone():
    A = np.ones((50, 50))
    explain(down_columns, A)
    assert (A == 1).all()


MARKUP = "</td><script>alert(1)</script> [bold]x[/red] {{ 7 * 7 }}"
SOURCE = f"""
import numpy as np
from numba import njit


@njit
def kernel(A):
    for j in range(A.shape[1]):
        for i in range(A.shape[0]):
            A[i, j] += 1  # {MARKUP}


def inputs():
    return (np.ones((2000, 72)),)
"""


@pytest.mark.slow
def test_source_stays_text_in_a_notebook_a_report_and_a_terminal(tmp_path):
    (path := tmp_path / "marked.py").write_text(SOURCE)
    module = import_file(path)
    result = le.evolve(module.kernel, module.inputs(), machine="zen3", generations=1)
    result.save(tmp_path / "result.json")
    pages = (
        explain(module.kernel, *module.inputs())._repr_html_(),
        le.html_report(le.load(tmp_path / "result.json")),
    )
    assert all(html.escape(MARKUP) in page and "<script>" not in page for page in pages)
    done = CliRunner().invoke(app, ["explain", f"{path}:kernel", "--machine", "zen3"], env={"COLUMNS": "200"})
    assert done.exit_code == 0 and MARKUP in done.stdout


@pytest.mark.slow
def test_the_command_gives_json_and_refuses_bad_input():
    done = CliRunner().invoke(app, ["explain", "mm-ijk", "--shape", "100", "--machine", "zen3", "--json"])
    found = json.loads(done.stdout)
    assert {row["array"]: row["accesses"] for row in found["lines"]} == {"A": 1e6, "B": 1e6, "C": 1e4}
    assert found["causes"][0]["line"] in found["source"]
    for words in (["mm-ijk", "--layout", "nonsense"], ["missing.py"], ["mm-ijk", "--stop-after-calls", "2"]):
        assert CliRunner().invoke(app, ["explain", *words]).exit_code == 2


def test_an_unaligned_view_is_named_as_such():
    field = np.ones((80, 80), [("flag", "u1"), ("x", "f8")])["x"]
    assert "2-axis arrays of unaligned float64 cannot be laid out" in repr(explain(down_columns, field))


@njit
def spread_over(neighbours, state, change):
    for cell in range(len(neighbours)):
        for other in neighbours[cell]:
            change[cell] += state[other]


@njit
def along_edges(left, right, state, change):
    for edge in range(len(left)):
        change[edge] = state[left[edge]] - state[right[edge]]


@njit
def by_compressed_rows(starts, columns, state, change):
    for row in range(len(change)):
        for at in range(starts[row], starts[row + 1]):
            change[row] += state[columns[at]]


def grid_neighbours(numbers):
    """Of the cells of a torus that have these numbers."""
    neighbours = np.empty((numbers.size, 4), np.int32)
    for side, (shift, axis) in enumerate([(1, 0), (-1, 0), (1, 1), (-1, 1)]):
        neighbours[numbers.ravel(), side] = np.roll(numbers, shift, axis).ravel()
    return neighbours


FORMS_OF_A_MESH = {
    spread_over: lambda table: (table,),
    along_edges: lambda table: (np.arange(len(table)).repeat(2), table[:, ::2].flatten()),
    by_compressed_rows: lambda table: (np.arange(len(table) + 1) * 4, table.ravel()),
}


@pytest.mark.slow
@pytest.mark.parametrize("kernel", FORMS_OF_A_MESH)
def test_only_a_badly_numbered_mesh_is_to_be_renumbered(kernel):
    """The machine's L2 holds a tenth of the cells."""
    rng, cells, zen = np.random.default_rng(0), 200 * 200, find_machine("zen3")
    small = replace(
        zen, caches=(replace(zen.caches[0], sets=8), replace(zen.caches[1], sets=64), zen.caches[2])
    )

    def profile_for(table):
        indices = FORMS_OF_A_MESH[kernel](table)
        change = np.ones(len(indices[0]) if kernel is along_edges else cells)
        return le.explain(kernel, (*indices, np.ones(cells), change), machine=small)

    shuffled = profile_for(grid_neighbours(rng.permutation(cells).reshape(200, 200)))
    assert shuffled.causes[0].kind == causes.NUMBERING and shuffled.explanation.renumberings[0].saved > 0.8
    random = profile_for(rng.integers(0, cells, (cells, 4), np.int32))
    assert random.causes[0].kind == causes.SCATTERED and "renumber" not in repr(random)
    if kernel is spread_over:
        assert "renumber" not in repr(profile_for(grid_neighbours(np.arange(cells).reshape(200, 200))))


def test_a_regular_walk_does_not_jump_about():
    pairs = (np.arange(1 << 13)[:, None] * 64 + [0, 24]).ravel()
    assert explain(gather, np.ones(1 << 19), pairs).causes[0].kind == causes.UNEVEN


@pytest.mark.slow
def test_a_transposing_copy_is_not_cured_by_transposing():
    assert "only moves that work" in repr(
        explain(assign_transposed, np.ones((72, 2000)), np.ones((2000, 72)))
    )
    assert "only moves that work" not in repr(explain(down_columns, np.ones((2000, 72))))


@pytest.mark.parametrize(("length", "calls"), [(90_000, 400), (90_000, 3), (1_500_000, 50)])
def test_repeated_calls_find_the_last_cache_warm(length, calls):
    """The array is too large for L2, and fits in L3. The longer run is sampled."""
    repeated = le.Call(add_one, (np.ones(length),), weight=calls)
    (row,) = le.explain([repeated], machine="zen3").lines
    assert row.misses["L1"] == pytest.approx(calls * length * 8 / LINE, rel=0.02)
    assert row.misses["L3"] == pytest.approx(length * 8 / LINE, rel=0.02)


@njit
def add_one(x):
    x += 1
