"""Trains a model bundle on labelled slides. Torch is imported only by the modules that require it."""
