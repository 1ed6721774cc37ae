"""Scripts put together from the ways in which people make, hold, pass on, use and save an array.

Each has branches that are taken only if a word is among its arguments, so a run without any never sees them.
"""

import random
import re
from dataclasses import dataclass
from textwrap import indent
from unittest import mock

from layoutevo.handover.edit import NoEdit
from layoutevo.program import known
from layoutevo.script.flow.reach import Reach
from tests.scripted import KERNELS, SHAPE, lines_patched, patched, run

OPENING = f"""\
import collections, copy, dataclasses, functools, hashlib, types
import helpers
{KERNELS}
rng, shape = np.random.default_rng(0), {SHAPE}
kept = []

def on(word):
    return word in sys.argv

def show(a):
    print(np.asarray(a).tolist())

"""
HELPERS = """\
import numpy as np

def noise(shape):
    return np.random.default_rng(1).random(shape) ** 9

def remember(a):
    global last
    last = a

def recall():
    return last
"""
FIELD = "rng.random(shape) ** 9"

# Each assigns `made`.
MAKING = [
    f"made = {FIELD}",
    f"made = {FIELD}",
    f"made = np.zeros(shape)\nmade += {FIELD}",
    f"made = np.full({SHAPE}, 0.1, np.float32)",
    f"made = ({FIELD}).astype('f4')",
    "made = helpers.noise(shape)",
    "made = np.sin(np.arange(99.0)).reshape(shape)",
    "flat = np.sin(np.arange(99.0))\nmade = flat.reshape(shape)\nkept.append(flat)",
    "whole = rng.random((11, 13))\nmade = whole[1:-1, 1:-1]\nkept.append(whole)",
    "grids = np.meshgrid(rng.random(11), rng.random(9))\nmade, other = grids\nkept.extend(grids)",
    "made = np.load('in.npy')",
    "made = np.load('columns.npy' if on('@') else 'in.npy')",
    "made = np.load('in.npy', mmap_mode='r+' if on('@') else None)",
    "made = np.asarray(np.load('in.npy', mmap_mode='r+' if on('@') else None))",
    "with np.load('in.npz') as archive:\n    made = archive['u']",
    "with open('in.pkl', 'rb') as file:\n    made = pickle.load(file)",
    "with open('state.pkl', 'rb') as file:\n    state = pickle.load(file)\n"
    "made = state['u']\nkept.append(state['v'])",
    f"if on('@'):\n    made = np.load('in.npy')\nelse:\n    made = {FIELD}",
    f"made = np.ones(shape, order='F' if on('@') else 'C')\nmade *= {FIELD}",
    f"first = {FIELD}\nmade = first if on('@') else first.copy()\nkept.append(first)",
    f"first = {FIELD}\nmade = first.astype('f8' if on('@') else 'f4', copy=False)\nkept.append(first)",
    "made = rng.random((9, 11, 2) if on('@') else shape)",
    f"def make():\n    a = {FIELD}\n    if on('@'):\n        kept.append(a)\n    return a\nmade = make()",
]
# Each takes `made`, and gives the expression that has it afterwards.
HOLDING = [
    ("u = made", "u"),
    ("u = made", "u"),
    ("", "made"),
    ("fields = {'u': made, 'steps': 3}", "fields['u']"),
    ("fields = [made]", "fields[0]"),
    ("fields = (1, made)", "fields[1]"),
    ("box = types.SimpleNamespace(u=made)", "box.u"),
    ("class Box:\n    def __init__(self, u):\n        self.u = u\nbox = Box(made)", "box.u"),
    ("@dataclasses.dataclass\nclass Box:\n    n: int\n    u: np.ndarray\nbox = Box(3, made)", "box.u"),
    ("Box = collections.namedtuple('Box', 'n u')\nbox = Box(3, u=made)", "box.u"),
    (
        "class Box:\n    @property\n    def u(self):\n        return self._u\nbox = Box()\nbox._u = made",
        "box.u",
    ),
    ("helpers.u = made", "helpers.u"),
]
# Each runs `USE` on an `a` that comes from `U`.
PASSING = [
    "a = U\nUSE",
    "a = U\nUSE",
    "a = U[1:, ::2]\nUSE",
    "a = U.T\nUSE",
    "a = U[2]\nUSE",
    "a = 3 * U + 1\nUSE",
    "a = np.zeros_like(U)\na += U\nUSE",
    "a = np.roll(U, 1, axis=0)\nUSE",
    "a = U.copy()\nUSE",
    "a = np.array(U)\nUSE",
    "a = np.asarray(U)\nUSE",
    "a = np.stack([U, U])\nUSE",
    "a = U[U > 0.001]\nUSE",
    "a = U[[0, 2, 3]]\nUSE",
    "a = copy.copy(U)\nUSE",
    "for a in (U,):\n    USE",
    "for _, a in enumerate([U]):\n    USE",
    "for a in U:\n    USE",
    "for _, a in {'u': U}.items():\n    USE",
    "_, *rest = 0, U\na = rest[-1]\nUSE",
    "queue = []\nqueue += [U]\na = queue.pop()\nUSE",
    "def use(a):\n    USE\nuse(U)",
    "def use(*, a):\n    USE\nuse(**{'a': U})",
    "def use(*arrays):\n    a = arrays[0]\n    USE\nuse(*[U])",
    "def use(a=U):\n    USE\nuse()",
    "def use():\n    a = U\n    USE\nuse()",
    "def use(a):\n    USE\nlist(map(use, [U]))",
    "def use(a):\n    USE\nfunctools.partial(use, U)()",
    "def each():\n    yield U\nfor a in each():\n    USE",
    "a = (lambda: U)()\nUSE",
    "helpers.remember(U)\na = helpers.recall()\nUSE",
    "class Base:\n    def use(self, a):\n        USE\nclass Part(Base):\n"
    "    def use(self, a):\n        super().use(a)\nPart().use(U)",
    "class Sink:\n    def __lshift__(self, a):\n        USE\nSink() << U",
    "try:\n    raise ValueError(U)\nexcept ValueError as error:\n    a = error.args[0]\n    USE",
    "match [U]:\n    case [a]:\n        USE",
    "a = getattr(types.SimpleNamespace(x=U), 'xy'[0])\nUSE",
    "a = eval('made')\nUSE",
    "a = locals()['made']\nUSE",
    "kept.append(U[1:])\na = kept[-1]\nUSE",
    "for a in kept:\n    USE",
]
BLIND = [
    "show(a)",
    "print(a.max(), a.min(axis=0).tolist(), a.argmax())",
    "a[0] = 2",
    "a *= 1.5",
    "a[a > 0.5] = 0.25",
    "a.flat[::4] = 6",
    "np.sqrt(abs(a), out=a)",
    "np.savetxt('out.txt', a)",
    "a.tofile('out.bin')",
    "a[0] = 3; raise KeyError",
]
SEEING = [
    "print(a.sum(axis=0).tolist())",
    "print(f'{np.mean(a)!r} {a.std()!r}')",
    "print(sum(a).tolist(), np.linalg.norm(a))",
    "show(a @ a.T)",
    "a.ravel()[::3] = 5",
    "a.reshape(-1)[1] = 5",
    "np.ascontiguousarray(a)[1] = 4",
    "print(a.strides, a.flags.c_contiguous)",
    "show(a.view('u1'))",
    "show(a.flatten('K'))",
    "print([float(x) for x in np.nditer(a)])",
    "print(hashlib.md5(a).hexdigest())",
    "print(hashlib.md5(a.tobytes('A')).hexdigest())",
    "rng.random(out=a)",
    "np.save('out.npy', a)",
    "np.savez('out.npz', a=a)",
    "with open('out.pkl', 'wb') as out: pickle.dump({'a': a}, out)",
    "with open('out.bin', 'wb') as out: out.write(a)",
]
# Each calls a kernel on `U`, and has `INSIDE` in its loop.
LOOPING = [
    "for step in range(3):\n    trickle(U)\n    INSIDE",
    "for step in range(3):\n    U[0] = step\n    INSIDE\n    trickle(U)",
    "for step in range(0 if on('@') else 2):\n    trickle(U[1:])\n    INSIDE",
    "step = 0\nwhile True:\n    trickle(U)\n    INSIDE\n"
    "    if (step := step + 1) > 2 - on('@'):\n        break",
    "def rain(water):\n    for step in range(3):\n        trickle(water)\n        INSIDE\n"
    "        if on('@'):\n            return\nrain(U)",
    "def advance(water):\n    trickle(water)\nfor step in range(3):\n    advance(U)\n    INSIDE",
    "for step in range(3):\n    trickle(U)\n    INSIDE\n    if on('@'):\n        raise KeyError",
    "for step in range(2):\n    for _ in range(2):\n        trickle(U)\n    INSIDE",
    "old, new = U, U if on('@') else np.zeros_like(U)\nfor step in range(3):\n"
    "    blend(old, new)\n    old, new = new, old\n    INSIDE\nshow(old)",
    "old = U\nfor step in range(3):\n    new = np.zeros_like(old)\n    blend(old, new)\n"
    "    old = new\n    INSIDE\nshow(old)",
]
NUMPY_WORK = """
def trickle(water):
    water[1:] = 0.5 * water[1:] + 0.49 * water[:-1]
    BRANCH

def blend(old, new):
    new[1:] = 0.5 * old[1:] + 0.49 * old[:-1]

"""
LIBRARY = "site-packages/shelf.py"
PASSING_IN_A_LIBRARY = [re.sub(r"\bU\b|\bmade\b", "water", one) for one in PASSING]
DTYPES = ["np.float64", "np.float32", "np.float32", "np.float16", "np.complex128", "np.int32"]
COMPUTING = ["a * 0.3", "a * (0.3 + 1j)", "a / 7", "np.sqrt(a)", "a[1:]", "a[..., ::-1]", "a[:, None]", "a.T"]
COMPUTING += [
    "np.stack([a, a / 3], axis=-1)",
    "a - a.min(axis=1, keepdims=True)",
    "np.float16(0.3) * (a > 1)",
]
COMPUTING += ["np.concatenate([a, a / 3, a / 7], axis=-1)", "a[..., :1] * rng.random(20)", "np.diff(a)"]
ADDING_UP = ["a.sum(-1)", "a.sum(axis=2)", "np.mean(a, axis=-1)", "a.std(axis=-1)", "a.sum(0)", "a.sum()"]
ADDING_UP += ["np.linalg.norm(a, axis=-1)", "a.sum(-1).sum(-1)", "a.sum(-1, dtype='f4')"]
OUTCOMES = AT_BIRTH, AROUND, NO_PATCH = "where it is made", "around a loop or a call", "no patch"
LAYOUTS = ["F", "F", "F", "C+16", "F+16", "1,1,0/C"]
ENDING = "show(U)\nfor one in kept:\n    show(one)"

# Faults to plant in the analysis, each with a seed whose script shows it.
FAULTS = {
    "sums are blind": (
        mock.patch.multiple(known, SELECTING=known.SELECTING | known.ADDING, ADDING=set()),
        39,
    ),
    "nothing is caught": (mock.patch.object(Reach, "may_be_caught", lambda *_: False), 244),
    "other statements only read": (mock.patch.object(Reach, "may_write", lambda *_: False), 4),
}


@dataclass(frozen=True)
class Generated:
    files: dict[str, str]
    words: list[str]
    layout: str


def _filled(template: str, word: str, text: str) -> str:
    return re.sub(rf"^( *){word}$", lambda found: indent(text, found[1]), template, flags=re.MULTILINE)


def generated(seed: int) -> Generated:
    pick = random.Random(seed)
    stages = {"before": "pass", "inside": "pass", "after": "pass"}
    for _ in range(pick.randint(1, 3)):
        branch = _filled(pick.choice(PASSING), "USE", pick.choice(pick.choice([BLIND, SEEING])))
        stages[pick.choice([*stages])] += f"\nif on('@'):\n{indent(branch, '    ')}"
    holding, name = pick.choice(HOLDING)
    loop = _filled(pick.choice(LOOPING), "INSIDE", stages["inside"])
    if pick.random() < 0.5:
        loop = f"try:\n{indent(loop, '    ')}\nexcept KeyError:\n    print('stopped')"
    body = "\n".join([pick.choice(MAKING), holding, stages["before"], loop, stages["after"], ENDING])
    if pick.random() < 0.5:
        body = f"def main():\n{indent(body, '    ')}\n\nmain()"
    words = [f"w{n}" for n in range(body.count("on('@')"))]
    body = re.sub(r"\bU\b", name, body).replace("{", "{{").replace("}", "}}").replace("on('@')", "on('{}')")
    return Generated(
        {"main.py": f"{OPENING}{body.format(*words)}\n", "helpers.py": HELPERS}, words, pick.choice(LAYOUTS)
    )


def without_kernels(seed: int) -> Generated:
    """NumPy does the kernels' work, in the script or in a library that has branches of its own."""
    pick = random.Random(-seed)
    if seed % 3 == 2:
        return _with_a_short_axis(pick)
    script, files = generated(seed), {}
    work = NUMPY_WORK.replace("BRANCH", "pass")
    if seed % 3:
        use = _filled(pick.choice(PASSING_IN_A_LIBRARY), "USE", pick.choice(pick.choice([BLIND, SEEING])))
        opening = OPENING.replace(KERNELS, "import pickle, sys\nimport numpy as np\n")
        files[LIBRARY] = opening + _filled(NUMPY_WORK, "BRANCH", f"if on('inside'):\n{indent(use, '    ')}")
        work = "sys.path.insert(0, os.path.abspath('site-packages'))\nfrom shelf import blend, trickle\n"
    main = script.files["main.py"].replace(KERNELS, f"import os, pickle, sys\nimport numpy as np\n{work}")
    layout = script.layout.replace("1,1,0/C", "F")
    return Generated(
        script.files | files | {"main.py": main}, [*script.words, *["inside"] * bool(files)], layout
    )


def _with_a_short_axis(pick: random.Random) -> Generated:
    """Sums along an axis that may be short enough to keep their order, of elements that may allow that."""
    steps = "".join(f"    a = {pick.choice(COMPUTING)}\n" for _ in range(pick.randint(0, 2)))
    length, dtype = pick.choice([2, 3, 3, 4, 7, 8, 20]), pick.choice(DTYPES)
    main = f"""{OPENING.replace(KERNELS, "import sys, numpy as np")}
u = (1000 * rng.random((9, 11, {length})) ** 9).astype({dtype})
show(u.max(axis=2))
if on('w'):
    a = u
{steps}    show({pick.choice(ADDING_UP)})
"""
    return Generated(
        {"main.py": main, "helpers.py": HELPERS}, ["w"], pick.choice(["F", "axes=2,0,1", "axes=0,2,1"])
    )


def outcome(seed: int, has_kernels: bool = True) -> str:
    """What kind of patch a script gets. One that changes anything fails an assertion."""
    script = generated(seed) if has_kernels else without_kernels(seed)
    try:
        edited = (patched if has_kernels else lines_patched)(script.files, script.layout)
    except NoEdit as error:
        assert error.line, f"seed {seed} got no line"
        return NO_PATCH
    assert edited != script.files, f"seed {seed} got an empty patch"
    for words in ([], *([word] for word in script.words), script.words):
        assert run(edited, *words) == run(script.files, *words), f"seed {seed} differs with {words}"
    return AROUND if "_packed" in edited["main.py"] else AT_BIRTH
