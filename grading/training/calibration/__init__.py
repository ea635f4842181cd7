"""Cross-validation, and the thresholds and review limits derived from it."""
