"""From a script as its author wrote it to a patch that makes the whole of it faster."""
