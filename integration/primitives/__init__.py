"""Names, text, geometry and error messages, independent of any repository."""
