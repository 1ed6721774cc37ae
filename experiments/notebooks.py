"""Run the notebooks at their full sizes, and save them with their outputs."""

from pathlib import Path
from typing import Annotated

import nbformat
import typer
from nbclient import NotebookClient

FOLDER = Path("notebooks")


def main(paths: Annotated[list[Path] | None, typer.Argument(help="All by default.")] = None) -> None:
    for path in paths or sorted(FOLDER.glob("*.ipynb")):
        notebook = nbformat.read(path, as_version=4)
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": FOLDER}}).execute()
        for cell in notebook.cells:
            if "outputs" in cell:  # a progress bar is of no use once it has ended
                cell.outputs = [one for one in cell.outputs if one.get("name") != "stderr"]
        nbformat.write(notebook, path)


if __name__ == "__main__":
    typer.run(main)
