"""Writing a plan into the source of a CUDA C program, and into the Python file that holds it."""
