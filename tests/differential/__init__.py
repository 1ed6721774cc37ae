"""Generated kernels and lines of NumPy, which must give the same answer on plain and on packed arrays.

`operations` lists what users write, `blanks` fills it in, `cases` draws a case from a seed, and `comparing`
runs it. `nests` draws loop nests, which `loop_changes` runs with and without a change of their loops.
"""
