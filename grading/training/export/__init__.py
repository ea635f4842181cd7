"""Writes a trained network and its model card as a bundle."""
