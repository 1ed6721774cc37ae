"""A result file that loads can be shown in every way, whatever it lacks."""

import json
import random
from contextlib import suppress
from pathlib import Path

import pytest

import layoutevo as le
from layoutevo.report.summary import summary_of
from layoutevo.report.terminal import result_view, steps_text
from layoutevo.result.document import parse_record
from tests.support import ROOT

FIXTURES = ROOT / "tests/fixtures"
PLOTS = {
    "before": ("costs", "misses", "coalescing"),
    "after": ("costs", "misses", "coalescing"),
    "candidates": ("timings",),
    "log": ("generations",),
    "front": ("front",),
}


def document_of(name, tmp_path):
    le.load(FIXTURES / name).save(tmp_path / "result.json")
    return json.loads((tmp_path / "result.json").read_text())


def paths_in(value, path=()):
    """`...` stands for every item of a list."""
    yield path
    if isinstance(value, dict):
        for key in value:
            yield from paths_in(value[key], (*path, key))
    elif isinstance(value, list) and value:
        yield from paths_in(value[-1], (*path, ...))


def thinned(value, path, thin):
    if not path:
        return thin(value)
    if path[0] is ...:
        return [thinned(item, path[1:], thin) for item in value] if value else value
    return value | {path[0]: thinned(value[path[0]], path[1:], thin)} if value and path[0] in value else value


def emptied(value):
    return type(value)()


def shortened(value):
    return (
        dict([*value.items()][:-1])
        if isinstance(value, dict)
        else value[:-1]
        if isinstance(value, list)
        else None
    )


def show_in_every_way(result, plots=()):
    assert repr(result) and result._repr_html_() and result_view(result) and steps_text(result, "run")
    assert summary_of(result, Path("run"))["verdict"] == result.verdict
    for side in (result.before, result.after):
        if profile := result.profile(side):
            assert le.Profile(**vars(profile))._repr_html_()
    for plot in plots:
        with suppress(le.InputError):
            getattr(le.plots, plot)(result)


def loaded(document):
    with suppress(le.InputError):
        return le.Result.of(parse_record(json.dumps(document)))


@pytest.mark.parametrize("name", ["run-v2-finished", "gpu-v2.json"])
def test_a_gain_keeps_its_verdict_without_counts_for_the_new_layout(name, tmp_path):
    whole = document_of(name, tmp_path)
    result = loaded(thinned(whole, ("after", "lines"), emptied))
    assert result.sentence == loaded(whole).sentence and result.causes
    show_in_every_way(result)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run-v2-finished", "gpu-v2.json", "script-v2"])
def test_a_result_that_lacks_anything_is_refused_or_shown(name, tmp_path):
    """Each part is taken from the whole file, or from one that gets ever sparser."""
    document, rng, shown = document_of(name, tmp_path) | {"ranking": []}, random.Random(0), 0
    paths, sparser = [path for path in paths_in(document) if path not in ((), ("backend",))], document
    for path in rng.sample(paths, len(paths)):
        base = rng.choice([document, sparser])
        if result := loaded(thinner := thinned(base, path, rng.choice([emptied, shortened]))):
            show_in_every_way(result, PLOTS.get(path[0], ()) if len(path) < 4 and "lines" not in path else ())
            shown, sparser = shown + 1, thinner if base is sparser and len(path) > 2 else sparser
    assert shown > 100


@pytest.mark.slow
def test_a_long_result_has_a_short_table(tmp_path):
    document = document_of("run-v2-finished", tmp_path)
    row = document["candidates"][1]
    document["candidates"] += [
        row | {"label": ["evolved", f"baseline {n}"][n % 2], "layouts": {"A": f"C+{n}"}}
        for n in range(1, 2000)
    ]
    result = loaded(document)
    assert len(result.timings_frame()) > 2000 and result._repr_html_().count("<tr") < 40
    assert not loaded(
        document | {"arrays": dict.fromkeys(["A", *map(str, range(2000))], document["arrays"]["A"])}
    )
