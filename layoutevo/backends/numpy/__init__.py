"""The back end for plain Python that works on whole arrays with NumPy."""
