"""Trains and validates the student of a cascade."""
