"""Imports TorchScript. It is executable code, so it is accepted only if it is limited to tensor arithmetic."""

import io
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

# torch 2.16 removed the public names of these. pnnx cannot replace them: it fails on a scripted module that is not
# frozen, and runs the file's code unchecked. pyproject.toml bounds torch to the versions that have them.
from torch.jit._freeze import freeze
from torch.jit._serialization import load

from grading.arrays import Floats
from grading.bundles.manifest import NetworkSpec
from grading.errors import UsageError
from grading.training.export.conversion import convert_to_ncnn
from grading.training.importing.torch_source import read_converted_spec, run_module

_ALLOWED_PRIMITIVES = {
    *(
        "Constant",
        "GetAttr",
        "If",
        "Loop",
        "RaiseException",
        "Uninitialized",
        "unchecked_cast",
        "NumToTensor",
    ),
    *("ListConstruct", "ListUnpack", "TupleConstruct", "TupleUnpack", "TupleIndex", "ConstantChunk"),
    *("device", "dtype", "is_nested", "max", "min", "requires_grad"),
}
# File access requires a file name, so every other operator with a string input is refused.
_ALLOWED_STRING_OPERATORS = {
    *("__contains__", "__is__", "__isnot__", "add", "eq", "ne", "format", "len", "warn"),
    *("_convolution_mode", "conv2d", "div", "einsum", "gelu", "pad", "__interpolate"),
}


class ScriptedNetwork:
    def __init__(self, path: Path, architecture: str) -> None:
        self._architecture, self._module = architecture, _load_validated_module(path)

    def __call__(self, images: Floats) -> Floats:
        return run_module(self._module, images)

    def write_files(self, input_px: int, output_directory: Path, temporary_directory: Path) -> NetworkSpec:
        # Freezing resolves the branches of a scripted module, and removes its other methods.
        with warnings.catch_warnings(action="ignore"):
            frozen = freeze(self._module, optimize_numerics=False)
        (temporary_directory / "frozen.pt").write_bytes(frozen.save_to_buffer())
        convert_to_ncnn(temporary_directory / "frozen.pt", input_px, output_directory)
        return read_converted_spec(self._architecture, output_directory)


def _load_validated_module(path: Path) -> torch.nn.Module:
    content = path.read_bytes()
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            code = [
                archive.read(entry) for entry in archive.infolist() if entry.filename.lower().endswith(".py")
            ]
    except zipfile.BadZipFile as error:
        raise UsageError(f"{path} is damaged or is not TorchScript: {error}") from error
    if any(b"__setstate__" in text for text in code):
        raise UsageError(
            f"{path} has code that would run as it is opened (__setstate__), so it is not imported"
        )
    with warnings.catch_warnings(action="ignore"):
        module = load(io.BytesIO(content), map_location="cpu").eval()  # type: ignore[no-untyped-call]
    if module._c._get_forward_hooks() or module._c._get_forward_pre_hooks():
        raise UsageError(f"{path} has hooks around its network, so it is not imported")
    for node in _walk_nodes(module.inlined_graph):
        namespace, name = node.kind().split("::")
        has_string_input = any("str" in value.type().annotation_str for value in node.inputs())
        if not (
            name in _ALLOWED_PRIMITIVES
            if namespace == "prim"
            else namespace == "aten" and (name in _ALLOWED_STRING_OPERATORS or not has_string_input)
        ):
            raise UsageError(f"{path} does more than arithmetic ({node.kind()}), so it is not imported")
    checked: torch.nn.Module = module
    return checked


def _walk_nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _walk_nodes(inner)
