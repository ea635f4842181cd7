"""The `prostate-starter` model, packaged separately because its training data has a non-commercial licence."""

from pathlib import Path

BUNDLE = Path(__file__).parent / "bundle"
