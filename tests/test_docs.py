"""The examples in the README, the manual and the notebooks run."""

import re
import shlex
import subprocess

import nbformat
import pytest
from nbclient import NotebookClient
from typer.testing import CliRunner

from layoutevo.cli.app import app
from layoutevo.machine.yaml_file import parse_machine
from layoutevo.pipeline import budget
from tests.support import PATIENCE, ROOT, doc_blocks, mdspan_flags, run_example, run_exports, run_python


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "docs/start.md",
        "docs/explain.md",
        "docs/kernels.md",
        "docs/numpy.md",
        "docs/packed.md",
        "docs/programs.md",
        "docs/layouts.md",
        "docs/scripts.md",
        "docs/tuned.md",
    ],
)
def test_python_examples(page, tmp_path):
    assert doc_blocks(page, "python")
    run_example("\n".join(doc_blocks(page, "python")), tmp_path)


@pytest.mark.slow
def test_the_first_commands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for limit in ("_LEAST_PATIENCE", "_LEAST_BEFORE_GIVING_UP"):
        monkeypatch.setattr(budget, limit, 600)
    commands = re.findall(
        r"(?:^|bin/)layoutevo ([^#\n]+)",
        "".join(doc_blocks("README.md", "sh") + doc_blocks("docs/start.md", "sh")),
        re.MULTILINE,
    )
    assert len(commands) >= 4
    for command in commands:
        small = ["--shape", "128", "--budget", "3"] * command.startswith(("evolve", "validate"))
        done = CliRunner().invoke(app, [*shlex.split(command), *small])
        assert done.exit_code == 0, done.output


@pytest.mark.slow
def test_the_export_page(tmp_path):
    run_exports(tmp_path)
    for code in doc_blocks("docs/export.md", "python"):
        if "import cupy" not in code:
            run_example(code, tmp_path)
    (tmp_path / "main.c").write_text(doc_blocks("docs/export.md", "c")[0])
    subprocess.run("cc -std=c99 main.c && ./a.out", shell=True, cwd=tmp_path, check=True)
    (tmp_path / "main.cpp").write_text(doc_blocks("docs/export.md", "cpp")[0])
    subprocess.run(["c++", "-std=c++17", *mdspan_flags(), "main.cpp"], cwd=tmp_path, check=True)
    assert subprocess.run(tmp_path / "a.out").returncode == 0


def test_the_machine_file_example():
    assert parse_machine(doc_blocks("docs/machines.md", "yaml")[0], "example").caches[1].sets == 1024


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_shows_figures_as_saved_and_when_run(path, monkeypatch):
    def figures(notebook):
        shown = [output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])]
        return sum("image/png" in data or "<img" in data.get("text/html", "") for data in shown)

    monkeypatch.setenv("LAYOUTEVO_QUICK", "1")
    notebook = nbformat.read(path, 4)
    assert figures(notebook) >= 2
    notebook.cells.insert(0, nbformat.v4.new_code_cell(PATIENCE))
    assert figures(NotebookClient(notebook, resources={"metadata": {"path": path.parent}}).execute()) >= 2


@pytest.mark.slow
def test_the_papers_reproduction_in_quick_mode_resumes(tmp_path):
    first, second = (
        run_python("-m", "experiments.paper", "--quick", "--out", tmp_path, cwd=ROOT) for _ in range(2)
    )
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout and "wrote" in first.stderr and "wrote" not in second.stderr
    assert first.stdout.count("| mm-ijk |") == 3 and len([*tmp_path.rglob("*.png")]) == 3
