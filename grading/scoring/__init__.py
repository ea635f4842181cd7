"""Derives regions, areas and slide probabilities from tile probabilities."""
