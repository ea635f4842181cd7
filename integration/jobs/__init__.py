"""The slide job, and the commands that run it over targets."""
