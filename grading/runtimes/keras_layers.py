"""An allow list of built-in Keras layers. `safe_mode` alone has had vulnerabilities, and ignores .h5 files."""

import os
import re
from pathlib import Path
from typing import Any

from grading.errors import BundleError, MissingExtraError

_ALLOWED_MODULE_PATTERN = re.compile(
    r"keras(\.(src\.)?(layers|models|engine|initializers|regularizers|constraints|activations|ops|applications"
    r"|dtype_policies|mixed_precision)(\.\w+)*)?"
)
# These classes contain code, or read a file named in their configuration.
_UNSAFE_CLASS_PATTERN = re.compile(
    r"Lambda|__lambda__|TFSM|TorchModule|Jax|Flax|Lookup|Vectorization|FeatureSpace"
)
_VALUE_CLASS_NAMES = {"__ellipsis__", "__keras_tensor__", "__numpy__", "__slice__", "__tensor__", "__tuple__"}
_TOP_LEVEL_CLASS_NAMES = {"Model", "Sequential", "Functional", "DTypePolicy", "InputLayer"}


def import_keras() -> Any:
    """Import and return Keras with the TensorFlow backend. Raise MissingExtraError if it is not installed."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    try:
        import keras
    except ModuleNotFoundError as error:
        raise MissingExtraError("tensorflow") from error
    return keras


def check_layers(config: Any, path: Path) -> None:
    """Raise BundleError if the serialised model `config`, read from `path`, uses anything but built-in layers."""
    if isinstance(config, dict) and "class_name" in config and not _is_builtin(config):
        name = config["config"] if config["class_name"] == "function" else config["class_name"]
        raise BundleError(
            f"{path} uses {str(name)[:80]}, which is code and not one of Keras's own layers, so it is not loaded. "
            "Replace it (a Rescaling layer does most preprocessing), or export the model to ONNX."
        )
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            check_layers(child, path)


def _is_builtin(item: dict[str, Any]) -> bool:
    keras, name, module = import_keras(), str(item["class_name"]), item.get("module")
    if _UNSAFE_CLASS_PATTERN.search(name) or not name.isidentifier():
        return False
    if name == "function":
        return bool(re.fullmatch(r"[a-z]\w*", str(item.get("config")))) and (
            item["config"] not in ("get", "serialize", "deserialize")
            and module in ("builtins", "keras.activations")
            and hasattr(keras.activations, item["config"])
        )
    if module is None:  # an .h5 file, or a value such as __tuple__
        namespaces = (keras.layers, keras.initializers, keras.regularizers, keras.constraints)
        return name in _TOP_LEVEL_CLASS_NAMES | _VALUE_CLASS_NAMES or any(
            hasattr(namespace, name) for namespace in namespaces
        )
    return (
        name in _TOP_LEVEL_CLASS_NAMES
        if module == "keras"
        else bool(_ALLOWED_MODULE_PATTERN.fullmatch(str(module))) and name[:1].isupper()
    )
