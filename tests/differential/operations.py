"""What numba and NumPy users write, as text with blanks in braces. `blanks.py` says what each blank means.

A, B and C have one shape and type. M is a mask of that shape, I holds indices for the first axis, and V is a
vector as long as the last axis. The extents are n0, n1 and so on. Whatever is assigned to {r} is returned and
compared.
"""

from dataclasses import dataclass
from typing import Any

SERIAL, PARALLEL, NUMPY = "serial", "parallel", "numpy"
# Only statements whose iterations are independent go into parallel kernels. Others race on plain arrays too.
EVERYWHERE, IN_ORDER = (SERIAL, PARALLEL, NUMPY), (SERIAL, NUMPY)
GRIDS, MATRICES = (2, 3, 4), (2,)
REAL, INEXACT, WHOLE = "fiu", "fc", "iu"
# numba will not update an unsigned array in place with a signed constant.
SIGNED = "fic"


@dataclass(frozen=True)
class Operation:
    """`kinds` holds NumPy's letters for the types that it suits.

    `alike` means that numba takes it only if the plain arrays have one order. `reduces` means that in a
    parallel kernel its result depends on how threads share the work. `one_layout` means that it picks
    among arrays at run time, from a tuple or a typed list, so tuning gives them one layout.
    """

    text: str
    forms: tuple[str, ...] = IN_ORDER
    ranks: tuple[int, ...] = (1, 2, 3, 4)
    kinds: str = "fiuc"
    alike: bool = False
    reduces: bool = False
    one_layout: bool = False


def each(*texts: str, **limits: Any) -> list[Operation]:
    return [Operation(text, **limits) for text in texts]


PRELUDE = "import copy\nimport pickle\n\nimport numpy as np\nfrom numba import njit, prange, typed\n"
PRELUDE += "from numpy.lib.stride_tricks import as_strided\n"
HELPERS = {
    "bump": "def bump(view, amount):\n    for at in np.ndindex(view.shape):\n        view[at] += amount",
    "inner": "def inner(array):\n    return array[1:]",
    "either": "def either(first, second, flag):\n    return first if flag else second",
    "total": "def total(view):\n    s = 0\n    for value in view.flat:\n        s += value\n    return s",
    "walk": "def walk(array):\n    for at in np.ndindex(array.shape):\n        yield array[at]",
    "rows": "def rows(array):\n    for i in range(len(array)):\n        yield array[i]",
    "doubled": "def doubled(a):\n    out = np.empty_like(a)\n    out[...] = a + a\n    return out",
    "nudge": "def nudge(record, amount):\n    record['x'] += amount\n    return record",
    "apart": "def apart(p, q):\n    return p['y'] - q['pos'][1]",
    "record_at": "def record_at(array, index):\n    return array[index]",
}

ELEMENTS = [
    *each(
        "{r} = {X}[{at}]",
        "{X}[{at}] = {Y}[{at2}] {op} {c}",
        "{X}[{at}] {op}= {Y}[{at2}]",
        "{r} = {X}{chain}",
        "{X}{chain} = {c}",
        "{r} = ({X}.shape, {X}.ndim, {X}.size, len({X}), {X}.itemsize, {X}[{S}].shape, {X}.dtype.type({c}))",
        "{nest} {X}[{ijk}] = {Y}[{mirror}] {op} {X}[{ijk}]",
        forms=EVERYWHERE,
    ),
    *each(
        "{nest} {X}[{ijk}] += {X}[{mirror}]",
        "for {t} in np.ndindex({X}.shape): {X}[{t}] = {Y}[{t}] {op} {c}",
        "{X}[{at}], {Y}[{at2}] = {Y}[{at2}], {X}[{at}]",
        "{r} = {X}[np.uint8(0)]",
    ),
    *each("for i in range(1, len({X})): {X}[i] = {X}[i - 1] {op} {Y}[i]", "{X}[0] = {Y}[-1]"),
    *each("{X}[0], {X}[-1] = {X}[-1], {X}[0]", "{t} = {X}[-1]\n{t}[0] = {c}\n{r} = {t}", ranks=GRIDS),
]

SLICES = [
    *each(
        "{r} = {X}[{S}]", "{X}[{S}] = {c}", "{X}[{P}] = {Y}[{Q}]", "{X}[{P}] {op}= {Y}[{Q}]", forms=EVERYWHERE
    ),
    *each(
        "{X}[{P}] = {X}[{Q}]",
        "{X}[{P}] {op}= {X}[{Q}]",
        "{X}[{P}] = {X}[{Q}] {op} {Y}[{P}]",
        "{t} = {X}[{P}]\n{u} = {X}[{Q}]\n{t}[...] = {u}",
        "{t} = {X}[{P}]\n{t} {op}= {X}[{Q}]",
        "{r} = {X}[{K}][{K2}]",
        "{X}[{K}][{K2}] = {c}",
        "{t} = {X}[{S}]\n{X}[...] = {Y}\n{r} = {t}.copy()",
        "{r} = {X}[{S}]\n{r}[:] = {c}",
        "bump({X}[{S}], {c})",
        "inner({X})[:] = {c}",
        "{r} = inner({X}[{K}])",
        "{r} = total({X}[{S}])",
        "{r} = {X}[None, ...]",
        "{r} = {X}[..., None][{K}]",
        "{X}[...] = V",
        "{X}[:] = {Y}[0]",
        "{X}[:] = {X}[-1]",
        "{X}[:] = {Y}[:1]",
        "V[:] = {X}[{line}]",
        "for i in range(len({X})): {X}[i:, ...] += {Y}[: len({X}) - i]",
    ),
]

TRANSPOSES_AND_FLAT = [
    *each(
        "{r} = {X}.T",
        "{r} = {X}[{S}].T.copy()",
        "{X}.T[{reversed_at}] = {c}",
        "{X}.T[...] = {Y}.T {op} {X}.T",
        "{r} = {X}.transpose({axes})",
        "{r} = np.transpose({X})[::-1]",
        "{r} = {X}.flat[{flat}]",
        "{X}.flat[{flat}] = {c}",
        "for i in range({X}.size): {X}.flat[i] += {Y}.flat[{X}.size - 1 - i]",
        "{r} = {X}.T.flat[{flat}]",
        "{r} = [value for value in {X}[{S}].flat]",
        "{r} = {X}.flatten()",
    ),
    *each(
        "{t} = {X}[:{side}, :{side}]\n{t}[:] = {t}.T",
        "{t} = {X}[:{side}, :{side}]\n{t} += {t}.T",
        ranks=MATRICES,
    ),
    *each("{X}.flat[1::2] = {c}", "{r} = {X}.flat[::-3]", "{r} = {X}.swapaxes(0, -1)", forms=(NUMPY,)),
]

ITERATION = [
    *each(
        "for i, {t} in enumerate({X}): {Y}[i] = {t}",
        "for {t}, {u} in np.ndenumerate({X}): {Y}[{t}] += {u}",
        "{r} = [a {op} b for a, b in zip({X}.flat, {Y}.flat)]",
        "{r} = [i * value for i, value in enumerate({X}.flat)]",
        "{r} = [value for _, value in np.ndenumerate({X}[{S}])]",
        "{r} = [value for value in {X}[{line}]]",
        "{r} = [value for value in walk({X}[{K}])]",
        "{t} = walk({X})\n{X}[{at}] = {c}\n{r} = [value for value in {t}]",
    ),
    *each(
        "for {t} in {X}: {t}[0] = {c}",
        "for {t}, {u} in zip({X}, {Y}[::-1]): {t} += {u}",
        "{r} = [row.sum() for row in {X}]",
        "for {t} in rows({X}): {t}[-1] = {c}",
        ranks=GRIDS,
    ),
]

MASKS_AND_INDEX_ARRAYS = [
    *each("{X}[I] += {c}", kinds=SIGNED),
    # numba takes masks of one axis only.
    *each("{r} = {X}[M]", "{X}[M] = {c}", forms=(SERIAL,), ranks=(1,)),
    *each("{r} = {X}[M]", "{X}[M] = {c}", "{r} = {X}[{X} > {Y}]", forms=(NUMPY,), kinds=REAL),
    *each(
        "{r} = {X}[I]",
        "{X}[I] = {c}",
        "{X}[I] = {Y}[I[::-1]]",
        "{r} = {X}[M[{column}]]",
        "{X}[M[{column}]] = {c}",
        "{r} = np.where(M, {X}, {Y})",
        "{nest} {X}[{ijk}] = {Y}[{ijk}] if M[{ijk}] else {X}[{ijk}]",
    ),
    *each("{r} = {X}[I, 1:]", "{r} = {X}.T[..., I]", "{X}[I, -1] = {c}", ranks=GRIDS),
    *each(
        "{t} = {X}[{line}]\n{t}[{t} > 4] = {c}",
        "{r} = np.nonzero({X} > 4)",
        kinds=REAL,
    ),
    *each(
        "{X}[M] = {Y}[M]",
        "{X}[~M] {op}= {c}",
        "{r} = {X}[[0, -1]]",
        "{r} = {X}[np.nonzero(M)]",
        forms=(NUMPY,),
    ),
]

EXPRESSIONS = [
    *each("{X} {op}= {c}", forms=EVERYWHERE, kinds=SIGNED),
    *each("{X}[{S}] {op}= {c}", "{r} = np.{binary}({X}, {c}, {X})", kinds=SIGNED),
    *each(
        "{r} = {X} {op} {Y}",
        "{r} = {c} {op} {X} * {Y} - {Z}",
        "{r} = {X}[{P}] {op} {Y}[{Q}]",
        "{X} {op}= {Y}",
        "{X}[:] = {Y} {op} {Z}",
        "{r} = {X} {op} V",
        "{r} = np.{unary}({X}[{S}])",
        "{r} = {X} == {Y}",
        "np.{binary}({X}, {Y}, {Z})",
        forms=EVERYWHERE,
    ),
    *each(
        "{X} {op}= V",
        "{X} {op}= {X}",
        "{X} {op}= {X}[0]",
        "{r} = {X}[:1] {op} {Y}[..., -1:]",
        "np.{binary}({X}[{P}], {Y}[{Q}], {X}[{Q}])",
        "np.negative({X}[{P}], {Y}[{Q}])",
        "V {op}= {X}[{line}]",
        "{t} = {X}\n{t} += {Y}\n{r} = {t} is {X}",
        "{r} = -{X} != {Y}",
        "{r} = {X} ** 2",
        "{r} = {X} * 0.5 + np.float32(2) * {Y}",
    ),
    *each(
        "{r} = ({X} > {Y}) & M", "{r} = np.maximum({X}, {Y}[::-1])", "{r} = {X} // 2 + {Y} % 3", kinds=REAL
    ),
    *each("{X} /= {c}", "{r} = np.sqrt(np.abs({X})) / {c}", "{r} = np.sin({X})", kinds=INEXACT),
    *each("{X} ^= {Y}", "{r} = ({X} << 1) | ~{Y}", kinds=WHOLE),
    *each("{r} = np.conj({X})", kinds="c"),
    *each("{r} = {X}.real + {Y}.imag", forms=(NUMPY,), kinds="c"),
    *each(
        "{r} = np.{binary}({X}, {Y}, out={Z})",
        "np.{binary}({X}[{P}], {Y}[{Q}], out={X}[{Q}])",
        "np.{binary}({X}, {Y}, out={Z}, where=M)",
        "{r} = np.{binary}({X}, {Y}, out={Z}) is {Z}",
        "np.add.at({X}, I, {c})",
        "{r} = np.{binary}.reduce({X}, axis={axis})",
        "np.add.accumulate({X}, axis={axis}, out={Y})",
        forms=(NUMPY,),
    ),
]

REDUCTIONS = [
    *each(
        "{r} = {X}.sum()", "{r} = np.sum({X}[{S}])", "{r} = np.sum({X} * {Y})", forms=EVERYWHERE, reduces=True
    ),
    *each("{r} = {X}.{reduction}()", "{r} = np.{reduction}({X})", forms=EVERYWHERE, kinds=REAL, reduces=True),
    *each(
        "{r} = {X}.sum(axis={axis})",
        "{r} = np.sum({X}[{K}], axis={axis})",
        "{r} = {X}.T.sum()",
        "{r} = {X}[{line}].prod()",
        "{r} = {X}[{S}].cumsum()",
        "{r} = (M.any(), M.all(), M.sum(), np.any({X} == {Y}))",
    ),
    *each("{r} = {X}[::-1].T.{reduction}()", "{r} = np.argmax({X}, axis={axis})", kinds=REAL),
    *each(
        "{r} = {X}.{reduction}(axis={axis})",
        "{r} = np.{reduction}({X}[::-1], axis={axis}, keepdims=True)",
        forms=(NUMPY,),
        kinds=REAL,
    ),
    *each("np.sum({X}, axis=0, out={Y}[0])", "{r} = {X}.sum(axis=(0, -1))", forms=(NUMPY,), ranks=GRIDS),
]

COPIES_AND_PRODUCTS = [
    *each(
        "{r} = {X}.copy()\n{X}[{at}] = {c}",
        "{X}.fill({c})",
        "{r} = np.zeros_like({X})\n{r}[{at}] = {Y}[{at2}]",
        "{r} = np.ones_like({X}[{S}])",
        forms=EVERYWHERE,
    ),
    *each(
        "{r} = np.copy({X}[{S}])",
        "{X}[{S}].fill({c})",
        "{r} = np.full_like({X}, {c})\n{r} += {Y}",
        "{r} = np.empty_like({X})\n{r}[:] = {Y}",
        "{r} = np.zeros({X}.shape, {X}.dtype)\n{r}[{P}] = {X}[{Q}]",
        "{r} = np.zeros_like({X}, dtype=np.int16)",
        "{r} = {X}.astype(np.complex128)",
        "{r} = doubled({X})",
    ),
    *each(
        "{r} = {X} @ {Y}.T",
        "{r} = np.dot({X}.T, {Y})",
        "{r} = {X} @ V",
        "{r} = np.dot({X}[0], {Y}[-1])",
        "{X}[:, 0] = {Y} @ {Z}[0]",
        ranks=MATRICES,
        kinds=INEXACT,
    ),
    *each("{r} = {X}[{line}] @ V", kinds=INEXACT),
    *each(
        "{r} = copy.copy({X})\n{r}[{at}] = {c}",
        "{r} = copy.deepcopy({X}[{S}])",
        "{r} = pickle.loads(pickle.dumps({X}))",
        "{r} = np.array({X})",
        "{r} = {X}.tolist()",
        "{r} = {c} in {X}",
        forms=(NUMPY,),
    ),
]

NAMES_AND_CONTAINERS = [
    *each(
        "{r} = ({X} is {Y}, {X} is {X}, {X} is not {Z})",
        "{t} = {X}\n{r} = {t} is {X}",
        "{X}, {Y} = {Y}, {X}\n{X}[{at}] = {c}",
        "for _ in range({c}):\n    {X}[{at}] += {Y}[{at2}]\n    {X}, {Y} = {Y}, {X}\n{r} = {X} is {Y}",
        "{t} = {X}\nfor _ in range({c}): {X}, {Y} = {Y}, {X}\n{r} = {t} is {X}",
        "{t} = np.zeros_like({X})\nfor _ in range({c}):\n"
        "    {t}[{P}] = {X}[{Q}]\n    {X}, {t} = {t}, {X}\n{r} = {X}",
        "{t} = np.ones({X}.shape, {X}.dtype)\nfor _ in range({c}):\n"
        "    {t}[{at}] += {X}[{at2}]\n    {X}, {t} = {t}, {X}",
        "{X} = {X} {op} {Y}\n{X}[{at}] = {c}\n{r} = {X}",
        "for _ in range({c}): {X} = {X} + {Y}\n{r} = {X}",
        "if M[{at}]: {X} = {X}.copy()\n{X}[{at2}] = {c}",
        "if M[{at}]: {X} = {X}[::-1]\n{X}[{at2}] = {c}",
        "either({X}, {Y}, M[{at}])[{at2}] = {c}",
        "{t} = ({X}, {Y}[{S}], {c})\n{t}[1][...] = {t}[2]\n{r} = {t}",
    ),
    *each(
        "for {t} in ({X}, {Y}): {t}[{at}] += {c}",
        "{t} = ({X}, {Y}, {Z})\nfor i in range(3): {t}[i][{at}] = i",
        alike=True,
        one_layout=True,
    ),
    *each(
        "{t} = [{X}, {Y}]\n{t}[1][{at}] = {t}[0][{at2}]",
        alike=True,
    ),
    *each(
        "{r} = typed.List()\nfor i in range(2): {r}.append({X}[i:])",
        "{t} = {{1: {X}, 2: {Y}}}\n{t}[2][{at}] = {t}[1][{at2}]",
        forms=(SERIAL,),
        alike=True,
    ),
    *each(
        "{t} = typed.List()\n{t}.append({X})\n{t}.append({Y})\nfor {u} in {t}: {u}[{at}] += {c}",
        forms=(SERIAL,),
        alike=True,
        one_layout=True,
    ),
]

PARALLEL_LOOPS = [
    *each(
        "{pnest} {X}[{ijk}] = {Y}[{mirror}]\n{pnest} {Y}[{ijk}] = {c}",
        "{pnest} {X}[{ijk}] += {c}\n{pnest} {Y}[{ijk}] = {X}[{mirror}]",
        "{pnest} {X}[{ijk}] = {Y}[{ijk}]\n{pnest_last} {Y}[{ijk}] = {X}[{mirror}] {op} {c}",
        "{t} = {X}[::-1]\n{pnest} {X}[{ijk}] += {c}\n{pnest} {Y}[{ijk}] = {t}[{ijk}]",
        "{pnest} {X}[{ijk}] = {Y}[{at}] {op} {Z}[{ijk}]",
        "for _ in range({c}):\n    {Y}[{at}] += 1\n    for i in prange(n0): {X}[i] += {Y}[{at}]",
        "for i in prange(n0): {X}[i] = {Y}[i] {op} {Z}[len({X}) - 1 - i]",
        "{X}[:] = {Y} {op} {c}\n{Y}[:] = {X}[::-1]",
        "{r} = np.empty_like({X})\n{pnest} {r}[{ijk}] = {X}[{mirror}]\n"
        "{pnest} {X}[{ijk}] = {r}[{mirror}] + 1",
        forms=(PARALLEL,),
    ),
    *each(
        "for i in prange(n0):\n    {t} = {X}[i]\n"
        "    for j in range(1, len({t})): {t}[j] += {t}[j - 1]\n"
        "for j in prange(n1):\n    for i in range(1, len({X})): {X}[i][j] += {X}[i - 1][j]",
        # The read of X looks the same in each round, and must not be hoisted over the write.
        "for i in prange(n0):\n    for _ in range(3): {X}[i, 0] = {X}[i, 0] + {Y}[0, 0]",
        "for i in prange(n0):\n    {t} = {Y}[0].copy()\n    {t} += {Z}[i]\n    {X}[i] = {t}",
        "for i in prange(n0): bump({X}[i], {c})\nfor i in prange(n0): {Y}[i] = {X}[len({X}) - 1 - i]",
        "for i in prange(n0):\n    for j in range(n1): {X}[i][j] += {c}\n"
        "for i in prange(n0):\n    for j in range(n1): {Y}[i][j] = {X}[n0 - 1 - i][j]",
        "for i in prange(n0): {X}[i, 1:] = {Y}[i, :-1]",
        forms=(PARALLEL,),
        ranks=GRIDS,
    ),
    *each(
        "{r} = 0.0\n{pnest} {r} += {X}[{ijk}] * {Y}[{mirror}]",
        "{r} = 0.0\n{pnest} {r} = max({r}, {X}[{ijk}])",
        "{r} = np.zeros({X}.shape, {X}.dtype)\nfor i in prange(5): {r} += {X}",
        forms=(PARALLEL,),
        kinds=REAL,
        reduces=True,
    ),
    *each(
        "{r} = np.zeros({X}.shape[1:], {X}.dtype)\nfor i in prange(n0): {r} += {X}[i]",
        forms=(PARALLEL,),
        ranks=GRIDS,
        reduces=True,
    ),
    *each("for i in prange(5): {X} += {Y}", forms=(PARALLEL,), kinds=WHOLE),
]

# These must work on every layout.
SUPPORTED = (
    *ELEMENTS,
    *SLICES,
    *TRANSPOSES_AND_FLAT,
    *ITERATION,
    *MASKS_AND_INDEX_ARRAYS,
    *EXPRESSIONS,
    *REDUCTIONS,
    *COPIES_AND_PRODUCTS,
    *NAMES_AND_CONTAINERS,
    *PARALLEL_LOOPS,
)

# These depend on where elements lie, or are rare. They may be refused, but must never give another answer.
REFUSABLE = (
    *each(
        "{X}.ravel()[{flat}] = {c}",
        "{r} = np.ravel({X}[{K}])",
        "{r} = {X}.T.ravel()",
        "{X}.reshape(-1)[{flat}] = {c}",
        "{r} = {X}.reshape({X}.shape[::-1])",
        "{r} = {X}.view(np.uint8)",
        "np.ascontiguousarray({X})[{at}] = {c}",
        "np.asfortranarray({X})[{at}] = {c}",
        "np.asarray({X})[{at}] = {c}",
        "{r} = {X}.strides",
        "{r} = {X}[{S}].strides",
        "{r} = ({X}.flags.c_contiguous, {X}.flags.f_contiguous)",
        "{r} = {X}[-1:].ctypes.data - {X}.ctypes.data",
        "{r} = [value.item() for value in np.nditer({X})]",
        "{r} = as_strided({X}, shape=({X}.shape[-1],), strides={X}.strides[-1:]).copy()",
        "{X}.copy().ravel()[0] = {c}\n{r} = ({X} + {Y}).strides",
        "{r} = np.concatenate(({X}, {Y}))",
        "{r} = np.stack(({X}, {Y}))",
        "{r} = np.roll({X}, {c})",
        "{r} = np.flip({X})",
        "{r} = np.expand_dims({X}, 0)",
        "np.atleast_2d({X})[0] = {c}",
        "{r} = np.broadcast_to({X}[:1], {X}.shape)",
        "{r} = np.take({X}, I)",
        "{r} = np.array_equal({X}, {Y})",
        "{r} = np.diff({X})",
        "{r} = {X}.real",
    ),
    *each(
        "{X}[{line}].sort()",
        "{r} = np.sort({X})",
        "{r} = np.argsort({X}[{line}], kind='mergesort')",
        "{r} = np.median({X})",
        "{r} = np.unique({X})",
        "{r} = np.nanmean({X}[::-1])",
        "np.clip({X}, 2, 6, {Y})",
        kinds=REAL,
    ),
    *each(
        "np.fill_diagonal({X}, {c})",
        "{r} = np.diag({X})",
        "{r} = np.triu({X})",
        "{r} = np.trace({X})",
        "np.rot90({X})[0, 0] = {c}",
        "{r} = np.outer({X}[0], {Y}[:, 0])",
        ranks=MATRICES,
    ),
    *each("{r} = np.linalg.norm({X})", ranks=(1, 2), kinds=INEXACT),
    *each(
        "{X}.sort(axis={axis})",
        "np.copyto({X}, {Y}, where=M)",
        "np.put({X}, [{flat}], {c})",
        "np.putmask({X}, M, {Y})",
        "np.moveaxis({X}, 0, -1)[0] = {c}",
        "np.array_split({X}, 2)[0][...] = {c}",
        "np.random.default_rng(0).shuffle({X})",
        "{r} = {X}.ravel(order='K')",
        "{r} = {X}.tobytes()",
        "{r} = {X}.squeeze()",
        "{r} = np.einsum('...i,i', {X}, V)",
        "{r} = np.fft.fft({X})",
        "{r} = np.pad({X}, 1)",
        "{r} = np.shares_memory({X}, {X}[-1:])",
        forms=(NUMPY,),
    ),
)
