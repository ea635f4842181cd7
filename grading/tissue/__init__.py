"""Tissue detection, stain normalisation and the tile grid."""
