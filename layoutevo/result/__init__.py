"""Results: what a run found, and the files that hold it."""
