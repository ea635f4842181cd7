"""File output for both packages: permissions, atomic replacement and the ownership check."""
