"""Tile networks as torch modules, created by training and rebuilt by the torch runtime."""
