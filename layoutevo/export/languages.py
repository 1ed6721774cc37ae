"""Rendering a result in one of the export languages."""

import hashlib
import inspect
import json
import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from layoutevo.arrays import mapped
from layoutevo.errors import InputError, brief
from layoutevo.layout import Layout
from layoutevo.layout.expressions import cuda_index_type, index_names, term, terms
from layoutevo.result.model import Result
from layoutevo.version import VERSION

LANGUAGES = ("python", "c", "cpp", "cuda")
_C_TYPES = {
    "bool": "unsigned char",
    "float32": "float",
    "float64": "double",
    "complex64": "float _Complex",
    "complex128": "double _Complex",
}


@dataclass(frozen=True)
class _Array:
    """What the templates need to know of an array. `id` is its name as an identifier."""

    id: str
    name: str
    layout: Layout
    dtype: str
    changed: bool

    @property
    def indices(self) -> list[str]:
        return [*index_names(len(self.layout.shape))]

    @property
    def summary(self) -> str:
        shape = "x".join(map(str, self.layout.shape))
        words = self.layout.describe().replace("×", "x")
        return f"{quoted(self.name)}, {shape} {self.dtype}, layout {self.layout}: {words}"

    @property
    def shifts(self) -> list[str]:
        return terms(self.layout.runs)

    @property
    def deposits(self) -> list[str]:
        """The terms with bit deposit, where it saves work."""
        parts = []
        for index, runs in zip(self.indices, self.layout.runs):
            count, mask, unit = mapped.depositable(runs)
            low = f"_pdep_u64({index}, {hex(mask)})" + (f" * {unit}" if unit > 1 else "")
            rest = f" + {term(index, runs[count:])}" if runs[count:] else ""
            parts.append(low + rest if count > 1 else term(index, runs))
        return parts

    @property
    def last(self) -> int:
        """The largest offset."""
        return self.layout.offset(*[-1] * len(self.layout.shape))

    @property
    def c_type(self) -> str:
        return _C_TYPES.get(self.dtype, f"{self.dtype}_t")

    @property
    def cuda_index(self) -> str:
        return cuda_index_type(self.layout.size)


def quoted(text: str) -> str:
    """Text that is safe in a line comment: one line, in ASCII, in quotes, with no comment marker."""
    return json.dumps(text).replace("*", "\\u002a").replace("??", "?\\u003f")


def identifiers(names: Iterable[str]) -> dict[str, str]:
    """A distinct ASCII identifier for each name. Templates add a word to it, so keywords do no harm."""
    found: dict[str, str] = {}
    for name in names:
        plain = "_".join(re.findall(r"[A-Za-z0-9]+", unicodedata.normalize("NFKD", name)))
        plain = plain if plain[:1].isalpha() else f"x{plain}"
        found[name] = next(
            i for i in (plain, *(f"{plain}{n}" for n in range(2, len(found) + 3))) if i not in found.values()
        )
    return found


def _provenance(result: Result) -> list[str]:
    gain = "none measured: this is a simulated result"
    if result.verdict == "keep":
        gain = "none: these are the layouts as given"
    elif result.proof:
        speedup = result.proof.speedup
        gain = f"{speedup.value:.2f}x measured (95% interval {speedup.low:.2f} to {speedup.high:.2f})"
    return [
        f"Array layouts, exported by layoutevo {VERSION}.",
        "They were tuned for the kernel, shapes, dtypes and machine below.",
        f"Kernel:  {quoted(result.name)}",
        f"Machine: {quoted(result.machine.name)}",
        f"Gain:    {gain}",
    ]


def source_code(result: Result, language: str) -> str:
    """The text of a file that gives each tuned array's storage size, index function, pack and unpack."""
    if language.lower() not in LANGUAGES:
        raise InputError(f"Cannot export to {brief(language)}. Use one of: {', '.join(LANGUAGES)}.")
    if not result.layouts:
        raise InputError("This result tuned no array, so there is nothing to export. Its notes say why.")
    changed, ids = result.candidates[result.chosen].layouts, identifiers(result.layouts)
    arrays = [
        _Array(ids[name], name, layout, result.arrays[name].dtype, name in changed)
        for name, layout in result.layouts.items()
    ]
    header = _provenance(result) + [f"Array:   {array.summary}" for array in arrays]
    call = result.calls[0]
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    runtime = inspect.getsource(mapped).split('"""', 2)[2].strip()
    imports, _, array_type = runtime.partition("\n\nI64")
    return templates.get_template(f"{language.lower()}.j2").render(
        header=header,
        prefix=identifiers([result.name])[result.name],
        guard=f"LAYOUTEVO_{language.upper()}_{hashlib.sha256(str(header).encode()).hexdigest()[:8].upper()}",
        first=identifiers([call.name])[call.name],
        arrays=arrays,
        packers={
            n: ids[call.arrays[p]] for n, p in enumerate(call.parameters) if call.arrays.get(p) in changed
        },
        imports=imports.replace("import from_dtype,", "import from_dtype, int64, njit,"),
        array_type=f"I64{array_type}",
    )
