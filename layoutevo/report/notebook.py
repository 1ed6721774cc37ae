"""How a layout and a result show in Jupyter."""

from layoutevo.layout import Layout
from layoutevo.report import plots, wording
from layoutevo.report.page import TEMPLATES, embedded
from layoutevo.result.model import Result


def layout_html(layout: Layout) -> str:
    template = TEMPLATES.from_string(
        '<div><code>{{ text }}</code><br><img src="{{ image }}" alt="{{ words }}"></div>'
    )
    return template.render(text=repr(layout), image=embedded(plots.layout(layout)), words=layout.describe())


def result_html(result: Result) -> str:
    return TEMPLATES.get_template("summary.j2").render(
        result=result, rows=wording.rows(result), details=wording.details(result)
    )
