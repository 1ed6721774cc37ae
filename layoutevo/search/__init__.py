"""The genetic search. It sees a scoring function, and nothing of kernels or caches."""
