"""Axes for flat buffers: a kernel's *shaped copy* takes them with axes, and is tuned as any kernel is."""
