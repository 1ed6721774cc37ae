"""What users write on arrays of records. A, B and C hold records, and V holds floats.

{f} and {g} select float fields, {whole} an integer field and {vector} a subarray of three floats. Each is
written as an attribute or as a subscript. {name} is a float field's name, in quotes.
"""

import numpy as np

from tests.differential.operations import EVERYWHERE, GRIDS, NUMPY, PARALLEL, SERIAL, each

_FIELDS = [("k", "u1"), ("x", "f4"), ("id", "i8"), ("pos", "f4", (3,)), ("y", "f8"), ("n", "i2"), ("z", "f4")]
_COLD = [("unused", "f8", (2, 2))]
RECARRAY = "recarray"
RECORDS = {
    "aligned records": np.dtype(_FIELDS + _COLD, align=True),
    "tight records": np.dtype(_FIELDS + _COLD),
    RECARRAY: np.dtype(_FIELDS + _COLD, align=True),
}
FIELD_NAMES = RECORDS[RECARRAY].names or ()

# These must work on every layout.
RECORD_OPERATIONS = (
    *each(
        "{r} = {X}[{at}]{f}",
        "{X}[{at}]{f} = {Y}[{at2}]{g} {op} {c}",
        "{X}[{at}]{whole} += {Y}[{at2}]{whole}",
        "{X}{f}[{at}] {op}= {Y}[{at2}]{g}",
        "{nest} {X}[{ijk}]{f} = {Y}[{mirror}]{g} {op} {X}[{ijk}]{whole}",
        "{X}[{at}]{vector}[{component}] = {Y}[{at2}]{f}",
        "{r} = {X}[{at}]{vector}[{component}]",
        "{X}[{at}] = {Y}[{at2}]",
        "{r} = {X}{f} {op} {Y}{g}",
        "{X}{f}[:] = {Y}{g} {op} {c}",
        "{r} = ({X}.shape, len({X}), {X}.size, {X}.itemsize, {X}{vector}.shape)",
        forms=EVERYWHERE,
    ),
    *each("{r} = {X}{f}.sum()", forms=EVERYWHERE, reduces=True),
    *each(
        # One record.
        "{r} = {X}[{at}]",
        "{X}{chain}{f} = {c}",
        "{t} = {X}[{at}]\n{X}[{at}]{f} = {c}\n{r} = {t}{f}",
        "{t} = {X}[{at}]\n{t}{f} {op}= {t}{g}\n{t}{whole} = {c}",
        "{X}[{at}], {Y}[{at2}] = {Y}[{at2}], {X}[{at}]",
        "{nest} {X}[{ijk}] = {X}[{mirror}]",
        "{t} = {X}[{at}] if M[{at}] else {X}[{at2}]\n{t}{f} = {c}",
        "nudge({X}[{at}], {c})",
        "nudge({X}[{at}], {Y}[{at2}]{f}){g} = {c}",
        "{r} = apart({X}[{at}], {Y}[{at2}])",
        "record_at({X}, ({at},)){f} = {c}",
        # Subarrays.
        "{X}[{at}]{vector}[:] = {Y}[{at2}]{vector}[::-1]",
        "{X}[{at}]{vector} = {Y}[{at2}]{vector}",
        "{X}[{at}]{vector}[1:] {op}= {X}[{at}]{vector}[:-1]",
        "{r} = {X}[{at}]{vector}",
        "{r} = ({X}[{at}]{vector} {op} {Y}[{at2}]{vector}).sum()",
        "bump({X}[{at}]{vector}, {c})",
        "{X}{vector}[..., {component}] = {Y}{f}",
        "{r} = {X}{vector}[{at}]",
        "{r} = {X}{vector}.sum(axis=0)",
        # Whole fields.
        "{r} = {X}{f}",
        "{r} = {X}[{S}]{whole}",
        "{r} = {X}{f}[{S}].copy()",
        "{X}{f}[{P}] = {X}{g}[{Q}]",
        "{X}[{P}]{f}[...] = {Y}{g}[{Q}]",
        "{t} = {X}{f}\n{t} {op}= {Y}{g}",
        "{X}{f}[...] = V",
        "{X}{whole}.fill({c})",
        "{r} = {X}{f}.{reduction}()",
        "{r} = {X}{f}.T.flat[{flat}]",
        "{r} = np.where(M, {X}{f}, {Y}{g})",
        "{r} = {X}{f}[I]",
        "bump({X}{f}[{S}], {c})",
        # Several records.
        "{r} = {X}[{S}]",
        "{r} = {X}.T",
        "{X}[{P}] = {Y}[{Q}]",
        "{X}[{P}] = {X}[{Q}]",
        "{X}[{S}] = {Y}[{at}]",
        "{r} = {X}[I]",
        "{r} = {X}[M[{column}]]",
        "{X}[I] = {Y}[I[::-1]]",
        "{r} = {X}.copy()\n{r}[{at}]{f} = {c}",
        "{r} = np.empty_like({X})\n{r}[:] = {Y}",
        "{X}, {Y} = {Y}, {X}\n{X}[{at}]{f} = {c}",
        # Iteration.
        "for {t} in {X}[{line}]: {t}{f} += {t}{g} * {t}{whole}",
        "for i, {t} in enumerate({X}[{column}]): {t}{whole} = i",
        "for {t}, {u} in zip({X}[{line}], {Y}[{line}][::-1]): {t}{f} {op}= {u}{g}",
        "for {t} in {X}.flat: nudge({t}, {c})",
        "{r} = [p{f} for p in {X}[{line}]]",
        "{t} = {X}[{at}]\nfor {u} in {X}[{line}]:\n    if {u}{f} > {t}{f}: {t} = {u}\n{t}{whole} = 0",
    ),
    *each("for {t} in {X}: {t}{f} {op}= {t}{vector}[{component}]", "{r} = {X}[{X}{f} > 4]", ranks=(1,)),
    *each("for {t} in {X}: {t}{f}[0] = {c}", ranks=GRIDS),
    *each("{t} = {X}[{at}]\n{r} = {t}[1] + {t}[4]"),
    # In Python, NumPy cannot be taught to store a packed record in a plain array. That raises.
    *each(
        "{r} = np.zeros({X}.shape, {X}.dtype)\n{r}[{at}] = {X}[{at2}]\n{Y}[{at}] = {r}[{at}]",
        forms=(SERIAL,),
    ),
    *each(
        "{pnest} {X}[{ijk}]{f} += {X}[{ijk}]{vector}[{component}] * {Y}[{mirror}]{g}",
        "{pnest} {X}[{ijk}] = {Y}[{mirror}]\n{pnest} {Y}[{ijk}]{f} = {X}[{mirror}]{g}",
        "{pnest} nudge({X}[{ijk}], {Y}[{at}]{f})",
        "{t} = {X}{f}\n{pnest} {X}[{ijk}]{f} += {c}\n{pnest} {Y}[{ijk}]{g} = {t}[{mirror}]",
        forms=(PARALLEL,),
    ),
    *each("{r} = 0.0\n{pnest} {r} += {X}[{ijk}]{f}", forms=(PARALLEL,), reduces=True),
    *each(
        "{X}{f} = {Y}{g}",
        "{X}{f} {op}= {c}",
        "{X}{f}[M] = {c}",
        "{X}[M] = {Y}[M]",
        "{r} = {X}[{X}{f} > {Y}{g}]",
        "{r} = {X} == {Y}",
        "{r} = {X}[['y', 'k']]",
        "{X}[['x', 'z']] = {Y}[['z', 'x']]",
        "{r} = np.sort({X}, order={name})",
        "{r} = np.concatenate(({X}, {Y}))",
        "{r} = {X}[{at}].item()[:3]",
        "{r} = copy.deepcopy({X}[{S}])",
        "{r} = pickle.loads(pickle.dumps({X}))",
        forms=(NUMPY,),
    ),
)
