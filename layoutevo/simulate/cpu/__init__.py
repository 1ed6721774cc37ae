"""What a plan costs on a CPU."""
