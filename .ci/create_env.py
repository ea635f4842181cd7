"""Usage: create_env.py PREFIX SPEC... Installs conda-forge packages that PyPI lacks: an interpreter, and Ice 3.6."""

import asyncio
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve


async def create_environment(prefix: Path, specs: list[str]) -> None:
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=sys.stderr.isatty())


if __name__ == "__main__":
    asyncio.run(create_environment(Path(sys.argv[1]).resolve(), sys.argv[2:]))
