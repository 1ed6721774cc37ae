"""Back ends: one for each kind of kernel."""
