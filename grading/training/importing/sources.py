"""Locates a model on disk or on Hugging Face, and detects its format."""

import json
import re
import zipfile
from dataclasses import replace
from pathlib import Path

from grading.errors import FailedError, UsageError
from grading.files.user_paths import expand_path
from grading.runtimes.networks.hub import configure_hub_client
from grading.training.importing.external_model import ExternalModel, FileFinder
from grading.training.importing.options import ImportOptions

CONFIG_FILE = "config.json"
_HUB_NAME_PATTERN = r"(?:hf[-_]hub:|https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)(?:/tree/main)?/?"
_PICKLE_SUFFIXES = {".pt", ".pth", ".bin", ".ckpt", ".pkl"}
_SUPPORTED_SOURCES = (
    "a WSInfer or timm directory, a Hugging Face name, "
    "or an .onnx, .keras, .h5, .safetensors or TorchScript file"
)


def find_model(source: str | Path, options: ImportOptions) -> ExternalModel:
    """Return the model at `source`: a directory, a file, a Hugging Face name or a timm name."""
    path = expand_path(source)
    has_config = path.suffix in {".json", ".pt", ".safetensors"} and (path.parent / CONFIG_FILE).is_file()
    if path.is_dir() or (path.is_file() and has_config and not options.architecture):
        directory = path if path.is_dir() else path.parent
        weights = path if path.is_file() and path.suffix != ".json" else None
        return _read_config(_build_directory_finder(directory, weights), str(source))
    if path.is_file():
        return _read_single_file(path, options)
    # A mistyped path must not be sent to Hugging Face as a name.
    is_path = isinstance(source, Path) or (path.parent != Path() and path.parent.exists())
    if not is_path and path.suffix.lower() not in {
        *_PICKLE_SUFFIXES,
        ".onnx",
        ".keras",
        ".h5",
        ".safetensors",
    }:
        match = re.fullmatch(_HUB_NAME_PATTERN, str(source))
        if repository := match[1] if match else _find_timm_repository(str(source)):
            return replace(_read_config(_build_hub_finder(repository), repository), hub_name=repository)
    raise UsageError(f"There is no '{source}'. Give {_SUPPORTED_SOURCES}.")


def _read_single_file(path: Path, options: ImportOptions) -> ExternalModel:
    suffix = path.suffix.lower()
    if suffix in {".keras", ".h5", ".hdf5"}:
        from grading.training.importing.keras_file import read_keras

        return read_keras(path)
    if suffix == ".onnx":
        from grading.training.importing.onnx_file import read_onnx

        return read_onnx(path)
    if suffix == ".safetensors":
        if not options.architecture:
            raise UsageError(f"{path} holds weights alone. Give timm's name for them with --architecture.")
        from grading.training.importing.configs import read_timm

        return read_timm({"architecture": options.architecture}, _build_directory_finder(path.parent, path))
    if suffix in _PICKLE_SUFFIXES and _is_torchscript(path):
        from grading.training.importing.torchscript import ScriptedNetwork

        return ExternalModel("TorchScript", lambda: ScriptedNetwork(path, "TorchScript"))
    if suffix in _PICKLE_SUFFIXES:
        raise UsageError(
            f"{path} is a pickle, which can run any code when it is opened. Where you trust it, save its "
            "weights with safetensors.torch.save_file and import those with --architecture."
        )
    raise UsageError(f"{path} is not a kind of model that can be imported. Give {_SUPPORTED_SOURCES}.")


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _read_config(find_file: FileFinder, source: str) -> ExternalModel:
    path = find_file(CONFIG_FILE)
    if path is None and find_file("saved_model.pb"):
        raise UsageError(
            f"{source} is a TensorFlow SavedModel, which is a program. Save the model as .keras."
        )
    if path is None:
        raise UsageError(f"{source} has no {CONFIG_FILE}. Give {_SUPPORTED_SOURCES}.")
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise UsageError(f"{path} is not JSON: {error}") from error
    if isinstance(config, dict) and "model_type" in config and "architecture" not in config:
        raise UsageError(
            f"{source} is a model of the transformers library, not of timm or WSInfer. Export it with "
            "torch.onnx.export and import the .onnx file."
        )
    if not isinstance(config, dict) or "architecture" not in config:
        raise UsageError(
            f"The {CONFIG_FILE} of {source} is neither WSInfer's nor timm's: it has no architecture"
        )
    from grading.training.importing.configs import read_timm, read_wsinfer

    is_wsinfer = {"spec_version", "transform", "patch_size_pixels"} & config.keys()
    external_model = (read_wsinfer if is_wsinfer else read_timm)(config, find_file)
    card = find_file("README.md")
    licence_match = card and re.search(rb"^license:[ \t\"']*([\w.+-]+)", card.read_bytes(), re.MULTILINE)
    return replace(external_model, licence=licence_match[1].decode()) if licence_match else external_model


def _build_directory_finder(directory: Path, weights: Path | None) -> FileFinder:
    """Return a file lookup for `directory`. If `weights` is given, it is the only weights file returned."""

    def find_file(name: str) -> Path | None:
        path = directory / name
        if weights and path.suffix in {".pt", ".safetensors"}:
            return weights if weights.suffix.lower() == path.suffix else None
        return path if path.is_file() else None

    return find_file


def _build_hub_finder(repository: str) -> FileFinder:
    from huggingface_hub import errors, hf_hub_download

    configure_hub_client()

    def find_file(name: str) -> Path | None:
        try:
            return Path(hf_hub_download(repository, name))
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise UsageError(
                f"'{repository}' is neither a directory nor a model on Hugging Face that you may read. "
                "For a gated model, accept its terms there and set HF_TOKEN."
            ) from error
        except (errors.LocalEntryNotFoundError, errors.EntryNotFoundError, OSError) as error:
            is_absent = not isinstance(error, errors.LocalEntryNotFoundError) and isinstance(
                error, errors.EntryNotFoundError
            )
            if is_absent or name == "README.md":
                return None
            raise FailedError(
                f"{name} of {repository} cannot be downloaded from Hugging Face. Without a connection, copy the "
                "model's directory here and give its path."
            ) from error

    return find_file


def _find_timm_repository(name: str) -> str | None:
    import timm

    name = name.removeprefix("timm:")
    if not timm.is_model(name):
        return None
    repository: str | None = timm.get_pretrained_cfg(name).hf_hub_id
    return repository
