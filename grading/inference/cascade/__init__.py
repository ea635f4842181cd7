"""Cascade inference: a small student network classifies the easy tiles, and the teacher network the rest."""
