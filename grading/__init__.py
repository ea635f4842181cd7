"""The grading core: computes a grade from a slide's pixels. It does not depend on any repository."""
