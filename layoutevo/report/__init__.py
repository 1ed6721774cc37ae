"""Showing results: progress, tables, plots and the HTML page."""
