"""Compares predictions with ground-truth labels and writes the report. Requires no training library."""
