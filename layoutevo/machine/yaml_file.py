"""Machine files, in the YAML format of ALEX with a few optional keys more."""

import re
import warnings
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from layoutevo.errors import InputError, brief
from layoutevo.files import PathLike, read_text
from layoutevo.machine.spec import Machine
from layoutevo.records import decode

MAX_BYTES = 64 << 10
_MOST_ALIASES = 12  # a few are convenient; many can expand a small file beyond any memory
_DEEPEST = 16  # a machine needs 3 levels, and the parser's time grows with the square of their number
_EXTRAS = ("name", "page", "tlb_entries", "tlb_latency", "stream_latency", "calibrated", "gpu")
_LINKS = ("load_from", "store_to")
# ALEX's keys for what pycachesim gets wrong or crashes on. ALEX itself passes over victim_to.
_IGNORED = ("victims_to", "victim_to", "write_combining")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        keys = [key.value for key, _ in node.value if isinstance(key.value, str)]
        if len(set(keys)) < len(keys):
            raise InputError(f"a key is given twice in the mapping at line {node.start_mark.line + 1}")
        return super().construct_mapping(node, deep)


def read_machine(path: PathLike) -> Machine:
    text = read_text(path, MAX_BYTES)
    try:
        return parse_machine(text, Path(path).stem)
    except InputError as error:
        raise InputError(
            f"Machine file {path}: {error}. `layoutevo machine zen3 --yaml` prints a valid one."
        ) from None


def parse_machine(text: str, name: str) -> Machine:
    top = _mapping(_load(text), "the file", ("caches", "memory", *_EXTRAS))
    caches = _mapping(top.get("caches"), "caches")
    levels = {key: _mapping(level, f"cache {key}", lower=True) for key, level in caches.items()}
    memory = _mapping(top.get("memory"), "memory", ("first", "last", "latency"))
    chain = _chain(levels, memory)
    for key in _IGNORED:
        if any(level.get(key) for level in levels.values()):
            why = (
                "as it is by ALEX" if key == "victim_to" else "since pycachesim cannot simulate it correctly"
            )
            warnings.warn(f"Machine {name}: {key} is ignored, {why}.", stacklevel=1)
    fields = {"name": name} | {key: top[key] for key in _EXTRAS if key in top}
    if "page" in fields:
        fields["page"] = parse_size(fields["page"])
    fields["caches"] = [_cache(key, levels[key]) for key in chain]
    return decode(Machine, fields | {"memory_latency": memory.get("latency")})


def format_machine(machine: Machine) -> str:
    names = [cache.name for cache in machine.caches]
    fields = asdict(machine)
    caches = {cache.pop("name"): cache for cache in fields["caches"]}
    for near, far in pairwise(names):
        caches[near] |= {"load_from": far, "store_to": far}
    memory = {"first": names[0], "last": names[-1], "latency": machine.memory_latency}
    extras = {key: fields[key] for key in _EXTRAS if fields[key] is not None}
    return yaml.safe_dump(extras | {"caches": caches, "memory": memory}, sort_keys=False)


def parse_size(value: Any) -> int:
    """Bytes, from a number or from text such as `32K` or `1 MiB`."""
    match = re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *([kmg]?)(?:i?b)?", str(value).strip().lower())
    if not match:
        raise InputError(f"{brief(value)} is not a size such as 64, 32K or 1 MiB")
    return int(float(match[1]) * 1024 ** " kmg".index(match[2] or " "))


def _load(text: str) -> Any:
    try:
        _check_extent(text)
        return yaml.load(text, _Loader)
    except InputError:
        raise
    except (yaml.YAMLError, RecursionError, ValueError, TypeError, AttributeError, LookupError) as error:
        raise InputError(f"it is not valid YAML ({' '.join(str(error).split())[:200]})") from None


def _check_extent(text: str) -> None:
    aliases = depth = 0
    for event in yaml.parse(text):
        aliases += isinstance(event, yaml.AliasEvent)
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if aliases > _MOST_ALIASES:
            raise InputError(f"it has more than {_MOST_ALIASES} aliases")
        if depth > _DEEPEST:
            raise InputError(f"it is nested more than {_DEEPEST} levels deep")


def _mapping(value: Any, what: str, known: tuple[str, ...] = (), lower: bool = False) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise InputError(f"{what} must be a mapping of keys to values, not {brief(value)}")
    entries = {str(key).lower() if known or lower else str(key): item for key, item in value.items()}
    if known and (unknown := [key for key in entries if key not in known]):
        raise InputError(f"{what} has the unknown key {brief(unknown[0])} (known: {', '.join(known)})")
    return entries


def _chain(levels: dict[str, dict[str, Any]], memory: dict[str, Any]) -> list[str]:
    """The caches from the first to the last: by their links or, with none, as they are listed."""
    linked = any(level.get(link) is not None for level in levels.values() for link in _LINKS)
    listed = dict(pairwise(levels))
    chain: list[str] = []
    current = memory.get("first", next(iter(levels)))
    while current is not None:
        if str(current) not in levels:
            raise InputError(f"there is no cache named {brief(current)}")
        if str(current) in chain:
            raise InputError(f"the links form a cycle ({' -> '.join([*chain, str(current)])})")
        chain.append(str(current))
        level = levels[chain[-1]]
        current = level.get("load_from") if linked else listed.get(chain[-1])
        if (target := level.get("store_to", current)) != current:
            cause = "a cycle" if str(target) in chain else "a branch"
            raise InputError(f"store_to of {chain[-1]} makes {cause}; it must equal load_from")
    if len(chain) < len(levels) or str(memory.get("last", chain[-1])) != chain[-1]:
        raise InputError(f"the links give {' -> '.join(chain)}, but must pass every cache and end at last")
    return chain


def _cache(name: str, level: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in level.items() if key not in _LINKS + _IGNORED}
    fields["name"] = name
    if "line" in fields:
        fields["line"] = parse_size(fields["line"])
    if isinstance(fields.get("replacement"), str):
        fields["replacement"] = fields["replacement"].upper()
    if "size" in fields:
        size, ways = parse_size(fields.pop("size")), fields.get("ways")
        row = ways * fields.get("line", 0) if type(ways) is int else 0
        if row <= 0:
            raise InputError(
                f"{name} needs ways and line beside its size, as numbers from 1 up and without quotes, "
                f"but has {brief(ways)} and {brief(fields.get('line'))}"
            )
        if fields.setdefault("sets", size // row) != size / row:
            raise InputError(f"size of {name} is {size}, which is not sets × ways × line")
    return fields
