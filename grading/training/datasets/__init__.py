"""Labelled tiles: extraction, caching, augmentation and splits."""
