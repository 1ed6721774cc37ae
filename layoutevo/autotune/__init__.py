"""`tuned`: kernels that tune themselves, and what they remember. Only tuning imports the search."""
