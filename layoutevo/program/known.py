"""The lists of what is known about libraries. A name that is on none of them may do anything."""

from typing import Any

import numpy as np


def _names(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + name for name in text.split())


# NumPy's and CuPy's functions, and the methods of the same names. A count is that of the positional
# arguments, the array included, that come before `out` or `order`.

ALLOCATING = {"empty": 2, "zeros": 2, "ones": 2, "full": 3}
"""These take a shape."""
ALLOCATING_ALIKE = {f"{name}_like": count for name, count in ALLOCATING.items()}
COPYING = {"array": 2, "copy": 1, "astype": 2, "roll": 3, "asnumpy": 1, "get": 1, "copy_to_host": 1}
"""A copy takes the order of its model, unless it is told another."""
OF_FIXED_RANK = {"arange": 1, "linspace": 1, "logspace": 1, "geomspace": 1, "eye": 2, "identity": 2}
_UFUNCS = {
    name: one.nin
    for name, one in vars(np).items()
    if isinstance(one, np.ufunc)
    and one.nout == 1
    and not one.signature
    and one not in (np.fmax, np.fmin)  # which of two zeros these give goes by the place in memory
}
ELEMENTWISE = {"where": 3, "clip": 3, "round": 2, "around": 2, "nan_to_num": 1, "isclose": 4, "diff": 3}
ELEMENTWISE |= _UFUNCS
"""These are blind to order, but their results inherit it."""
SELECTING = _names("min max amin amax nanmin nanmax ptp any all argmin argmax count_nonzero")
"""Reductions that do not round."""
ADDING = _names("sum mean std var prod nansum nanmean nanstd average median")
"""Reductions that round by the order of memory."""
JOINING = {"stack": 2, "concatenate": 2, "hstack": 1, "vstack": 1, "dstack": 1, "column_stack": 1}
JOINING |= {"cross": 2, "choose": 2, "select": 3, "take": 3, "take_along_axis": 3}
JOINING |= {"tile": 2, "repeat": 3, "sort": 2, "cumsum": 2, "flatten": 1, "outer": 2, "argwhere": 1}
"""These give a new array with values that do not depend on order."""
READING = {"dot": 2, "matmul": 2, "vdot": 2, "trace": 2, "percentile": 3, "quantile": 3, "pad": 3}
READING |= {"interp": 3}  # CuPy's takes only C order
READING |= {"linalg.norm": 3, "linalg.solve": 2, "linalg.inv": 1, "linalg.det": 1, "linalg.eigvalsh": 1}
READING |= dict.fromkeys(_names("fft ifft fft2 ifft2 fftn ifftn rfft irfft rfft2 irfft2 fftshift", "fft."), 2)
"""These only read their arguments, perhaps in the order of memory, and give a new array."""
READING |= {"einsum": 9, "tensordot": 3, "inner": 2}
READING_TO_SEVERAL = _names("meshgrid gradient histogram nonzero")
PERMUTING = _names("transpose swapaxes moveaxis flip flipud fliplr real imag")
"""Views that have as many axes as their array."""
VIEWING = PERMUTING | _names("asarray asanyarray squeeze expand_dims broadcast_to rollaxis rot90")
VIEWING |= _names("atleast_1d atleast_2d atleast_3d broadcast_arrays")
"""These give a view of any array, whatever its order."""
GIVING_ITSELF = _names("round around conj conjugate diff")
"""These make no copy of integers, of real numbers, or for no differences."""
RESHAPING = _names("reshape ravel view ascontiguousarray asfortranarray")
"""Whether these give a view, a copy or an error depends on the order."""
DESCRIBING = {"array_equal": 2, "allclose": 4, "ndim": 1, "size": 2, "item": 9, "isscalar": 1}
DESCRIBING |= {"savetxt": 4, "tofile": 4, "tobytes": 1, "array2string": 1, "unravel_index": 2}
"""These go by an array's indices, and give no array."""
POSITIONAL = ALLOCATING | ALLOCATING_ALIKE | COPYING | ELEMENTWISE | JOINING | READING | DESCRIBING
POSITIONAL |= dict.fromkeys(SELECTING | ADDING, 2) | {"asarray": 2, "asanyarray": 2}
"""All those counts."""
ADDING_IN_TURN, PAIRWISE_FROM = _names("sum mean std var linalg.norm"), 8
"""Along one axis, these add fewer floats than that one after the other, however the axis lies in memory."""
BLIND_IN_KERNELS = _names("where clip copy astype fill shape") | SELECTING | PERMUTING
BLIND_IN_KERNELS |= {*_UFUNCS, *ALLOCATING, *ALLOCATING_ALIKE}
"""numba has its own code for NumPy's functions. Some of the others reshape their array, and so may fail."""
NUMBER_ATTRIBUTES = _names("size ndim itemsize nbytes")
SCALAR_TYPES = _names("bool bool_ int8 int16 int32 int64 intp uint8 uint16 uint32 uint64 uintp")
SCALAR_TYPES |= _names("float16 float32 float64 double complex64 complex128")
CONSTANTS = _names("pi e inf nan euler_gamma", "numpy.") | _names("pi e inf nan tau", "math.")
FLOAT_TYPES = _names("float float32 float64 double f4 f8")
HARMLESS_KEYWORDS = _names("axis axes dtype keepdims shift decimals shape fill_value min max a_min a_max")
HARMLESS_KEYWORDS |= _names("rtol atol equal_nan ddof nan posinf neginf ord n s q k num endpoint indexing")
HARMLESS_KEYWORDS |= _names("mode pad_width constant_values bins range fmt delimiter header sep order")
RANDOM_SIZES = {"random": 0, "random_sample": 0, "standard_normal": 0, "exponential": 1, "poisson": 1}
RANDOM_SIZES |= {"normal": 2, "uniform": 2, "integers": 2, "randint": 2, "lognormal": 2, "binomial": 2}
"""The position of `size` in each way to draw random numbers."""
RANDOM_GENERATORS = _names("default_rng RandomState", "numpy.random.")
PARSING_ARRAYS = _names("loadtxt genfromtxt fromfile")
SHARING = ("numpy.memmap", "numpy.lib", "numpy.ctypeslib", "numpy.frombuffer", "numpy.ndarray")
"""Names that start so may give memory that other processes use, or whose elements overlap."""


def names_in(library: Any) -> dict[int, str]:
    """Of the functions of NumPy or CuPy, by their identities. `single` goes by the name `float32`."""
    return {
        id(value): prefix + name
        for prefix, module in (("fft.", library.fft), ("linalg.", library.linalg), ("", library))
        for name, value in sorted(vars(module).items(), key=lambda item: item[0] in SCALAR_TYPES)
        if callable(value) and not name.startswith("_")
    }


_NUMPY_NAMES = names_in(np)


def numpy_name(value: Any) -> str:
    """What these lists call a function of NumPy's. Any other value has an empty name."""
    return _NUMPY_NAMES.get(id(value), "")


def adds_in_turn(dtype: np.dtype, length: int) -> bool:
    """A complex number counts as two floats. Halves are widened only along the innermost axis."""
    return length * (1 + (dtype.kind == "c")) < PAIRWISE_FROM and dtype != np.float16


# Other libraries, by their whole names.

LIKE_NUMPYS = {"skimage.util.dtype._convert": "astype"}
"""These are as blind as the NumPy functions beside them. A `view` in the first keeps the item size."""
NAMING_THE_LIBRARY = (".array_namespace", "._array_api.get_namespace")
"""How the names end of the array API's functions that give the library of some arrays."""
SAVING = _names("save savez savez_compressed", "numpy.") | _names("dump dumps", "pickle.")
SAVING |= _names("md5 sha1 sha256", "hashlib.") | _names("crc32 adler32", "zlib.")
"""These only read, but what they write shows the order."""
UNPICKLING = _names("load loads", "pickle.")
GIVING_NUMBERS = _names("len int float complex bool ord isinstance callable", "builtins.")
GIVING_NUMBERS |= _names("time perf_counter monotonic process_time sleep", "time.")
GIVING_NUMBERS |= _names("random uniform randint randrange gauss seed", "random.") | {"numpy.random.seed"}
GIVING_NUMBERS |= _names("exists isfile isdir getsize", "os.path.") | {"os.getpid"}
GIVING_NUMBERS |= _names("synchronize syncthreads syncwarp", "numba.cuda.")
GIVING_TEXT = _names("print display str repr format chr input open", "builtins.") | {
    "sys.exit",
    "numpy.dtype",
}
GIVING_TEXT |= {"IPython.display.display"}
GIVING_TEXT |= _names("debug info warning error", "logging.") | _names("dump dumps", "json.")
GIVING_TEXT |= _names("getenv environ.get makedirs mkdir remove replace rename", "os.")
GIVING_TEXT |= _names("join basename dirname", "os.path.") | _names("stdout.write stdout.flush", "sys.")
"""Like `GIVING_NUMBERS`, these go by their arguments' values and keep none. An open file counts as text."""
GIVING_DATA = _names("load loads", "json.") | _names("load loads", "tomllib.") | {"yaml.safe_load"}
GIVING_DATA |= {"argparse.ArgumentParser", "pathlib.Path"}
COUNTING = _names("builtins.range numba.prange tqdm.trange itertools.count")
COLLECTING = _names("list tuple set frozenset reversed sorted iter", "builtins.")
COLLECTING |= _names("tqdm.tqdm tqdm.auto.tqdm collections.deque itertools.cycle")
COMPILING = _names("numba.njit numba.jit numba.cuda.jit numba.extending.register_jitable cupyx.jit.rawkernel")
DRAWING = _names("imshow matshow imsave pcolormesh contour contourf plot semilogy set_data set_array")
DRAWING |= _names("set_xdata set_ydata plot_surface scatter")
"""matplotlib draws these by indices. It may keep the array, and hand it out again."""
COLOUR_FUNCTIONS = "matplotlib.colors"
"""The one part of matplotlib that is not taken for a part of a figure."""
HANDING_OUT = ("get", "_", "properties")
"""How the names start by which a part of a figure gives what it holds."""

REFLECTING = _names("eval exec globals locals vars dir breakpoint __import__ get_ipython", "builtins.")
REFLECTING |= _names("sys.modules sys._getframe sys.settrace sys.setprofile")
REFLECTING |= _names("importlib inspect runpy code pdb ipdb IPython dill numexpr doctest pandas.eval")
REFLECTING |= _names("gc.get_objects gc.get_referrers timeit.timeit timeit.repeat timeit.Timer cProfile.run")
FRAME_ATTRIBUTES = _names("f_locals f_globals __globals__ __closure__ __subclasses__")
"""Like `REFLECTING`, these reach variables that nobody gave them."""

SEQUENTIAL_PACKAGES = _names(
    "__future__ abc argparse atexit builtins click cmath collections configparser contextlib copy csv cv2 "
    "dataclasses datetime enum functools gc glob gzip h5py hashlib imageio io itertools json logging math "
    "matplotlib mpl_toolkits numba numpy operator os pandas pathlib pickle PIL pprint random re scipy shutil "
    "skimage sklearn sqlite3 statistics string struct sys tempfile textwrap tifffile time timeit tomllib "
    "tqdm traceback typer types typing warnings yaml zlib IPython pytest _pytest unittest cupy cupyx"
)
"""These use an array, or call a function, only while a call of theirs is under way."""
