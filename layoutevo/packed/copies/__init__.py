"""Copying between a packed array and a plain one."""
