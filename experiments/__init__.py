"""Scripts that make every figure in the docs. Run them from the top folder: `python -m experiments.NAME`."""
