"""Back ends: all that depends on the kind of kernel. `interface.py` says what one must do."""
