"""The directories of the built-in model bundles, registered as `slidegrade.models` entry points."""

from pathlib import Path

NECROSIS_STARTER = Path(__file__).parent / "necrosis-starter"
SYNTHETIC_DEMO = Path(__file__).parent / "synthetic-demo"
