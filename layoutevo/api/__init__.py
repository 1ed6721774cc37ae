"""The jobs that the package does: evolve, score and validate."""
