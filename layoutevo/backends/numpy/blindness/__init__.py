"""Whether a Python function gives the same bits when some of its arrays have other strides.

It reads the source of the function and of all that gets those arrays, on every branch, and resolves names by
the live objects. Each use must be on the lists. The order of statements plays no part.
"""
