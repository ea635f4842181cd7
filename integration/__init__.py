"""Repositories, the slide job, and the ways in."""
