"""How a layout shows in Jupyter."""

from layoutevo.layout import Layout
from layoutevo.report import plots
from layoutevo.report.page import TEMPLATES, embedded


def layout_html(layout: Layout) -> str:
    template = TEMPLATES.from_string(
        '<div><code>{{ text }}</code><br><img src="{{ image }}" alt="{{ words }}"></div>'
    )
    return template.render(text=repr(layout), image=embedded(plots.layout(layout)), words=layout.describe())
