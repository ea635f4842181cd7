"""A slide's result directory, and the tables of a batch."""
