"""Handing a plan over as an edit of the user's source, on plain arrays."""
