"""Finding where the time of a compiled kernel goes, and what holds each of its loops back."""
