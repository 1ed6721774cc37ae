"""Following arrays through a program's source, on all its branches, without running it."""
