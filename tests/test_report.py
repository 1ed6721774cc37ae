import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from matplotlib.figure import Figure
from rich.console import Console

import layoutevo as le
from layoutevo.report.terminal import result_view
from layoutevo.report.usage import usage_lines
from layoutevo.result.document import parse_record
from tests.support import ROOT, made_up_result

FIXTURE = ROOT / "tests/fixtures/result-v1.json"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transpose/epyc", "jacobi2d/h100", "crout/zen3"])
def test_a_report_is_self_contained(name):
    result = le.load(name)
    page = Page(le.html_report(result))
    assert result.sentence in page.text and "script" not in page.tags
    assert len(page.sources) >= 3 and all(source.startswith("data:") for source in page.sources)


@pytest.mark.parametrize(("label", "is_said"), [("evolved", True), ("guess", False)])
def test_only_a_bred_winner_is_given_a_generation(label, is_said):
    result = made_up_result({"A": le.Layout.parse("F", (8, 8))})
    rows = result.candidates[0], replace(result.recommended, label=label, generation=7)
    assert ("in generation 7" in replace(result, candidates=rows)._repr_html_()) == is_said


def test_names_with_markup_stay_text():
    name = "<script>alert(1)</script>[/bold]$x^{$"
    result = le.Result.of(parse_record(re.sub(r'"(L|crout)"', f'"{name}"', FIXTURE.read_text())))
    for html in (le.html_report(result), result._repr_html_()):
        assert "script" not in Page(html).tags and name in Page(html).text
    console = Console(record=True, width=300)
    console.print(result_view(result))
    assert name in console.export_text()


def test_plots_are_figures_with_labelled_axes():
    result = le.load(FIXTURE)
    figures = [
        plot(result)
        for plot in (le.plots.timings, le.plots.misses, le.plots.generations, le.plots.fitness_against_time)
    ]
    figures += [
        le.plots.layout(le.Layout.parse(text, shape))
        for text, shape in (("F", (3, 3)), ("C", (50,)), ("cell/morton", (9, 9, 9, 3)))
    ]
    assert all(isinstance(figure, Figure) and figure.axes[0].get_xlabel() for figure in figures)
    with pytest.raises(le.InputError, match="no generations"):
        le.plots.generations(replace(result, log=()))


def test_frames():
    result = le.load(FIXTURE)
    timings = result.timings_frame()
    assert timings[timings.chosen].speedup.item() == result.speedup and timings.label[0] == "as given"
    assert [*result.ranking_frame().fitness] == [row.fitness for row in result.ranking]


def test_the_usage_of_several_kernels_wraps_each_once():
    result = made_up_result({"A": le.Layout.parse("F", (64, 64))})
    calls = tuple(replace(result.calls[0], name=name) for name in ("rows", "columns", "rows#2"))
    text = "\n".join(usage_lines(replace(result, calls=calls), "run"))
    assert re.findall(r"wrap\((\w+)", text) == re.findall(r"pack_for\((\w+)", text) == ["rows", "columns"]
