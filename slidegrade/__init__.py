"""Grade H&E slides in OMERO, QuPath projects and directories. The commands are also functions of this package."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from slidegrade._names import *  # noqa: F403
else:
    # Names are imported on first use, so that `python -m slidegrade` starts as quickly as the command does.
    def __getattr__(name: str) -> object:
        if name.startswith("__") and name not in ("__all__", "__version__"):
            raise AttributeError(name)
        return getattr(import_module("slidegrade._names"), name)

    def __dir__() -> list[str]:
        return __getattr__("__all__")
