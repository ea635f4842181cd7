"""Reads reviewers' verdicts and derives the reviewed figures."""
