"""Array types for numba, and what it takes to run a user's kernel on them."""
