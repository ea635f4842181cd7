"""The model bundle format: manifest, checksums and stored arrays."""
