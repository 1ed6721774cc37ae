"""Running the turns of a loop side by side, innermost. docs/loops.md describes the steps."""
