"""Fits classifiers to features, and fine-tunes networks."""
