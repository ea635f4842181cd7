"""Reads a slide's tiles and runs a model over them."""
