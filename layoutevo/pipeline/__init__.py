"""One run, as a short list of stages."""
