"""Parsers and writers for GeoJSON, slide tables and TOML."""
