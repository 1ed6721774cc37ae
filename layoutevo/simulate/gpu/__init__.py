"""What a plan costs on a GPU."""
