"""The options of `import_model`."""

from dataclasses import dataclass

from grading.arguments import to_strings
from grading.bundles.manifest import Preprocessing, Triple

_NO_SCALING = (1 / 255,) * 3
NORMALISATIONS = {
    "0-255": Preprocessing(mean=(0, 0, 0), deviation=_NO_SCALING),
    "0-1": Preprocessing(mean=(0, 0, 0), deviation=(1, 1, 1)),
    "signed": Preprocessing(mean=(0.5, 0.5, 0.5), deviation=(0.5, 0.5, 0.5)),
    "imagenet": Preprocessing(),
    "caffe": Preprocessing(
        mean=(123.68 / 255, 116.779 / 255, 103.939 / 255), deviation=_NO_SCALING, bgr=True
    ),
}


@dataclass(frozen=True)
class ImportOptions:
    """Options for `import_model`. An unset option is read from the model's files where they state it.

    Args:
        positive: The positive classes. By default the second of two classes.
        classes: The class names, in the order of the network's outputs.
        viable: The classes of viable tumour. With these, slides also get a necrosis score.
        region_class: The class name of predicted regions. By default the names of the positive classes.
        spacing_um: The pixel size of the training tiles, in µm.
        tile_px: The side length of a tile, in pixels at `spacing_um`.
        input_px: The side length to which a tile is resized for the network.
        resampling: The resize filter: `nearest`, `bilinear`, `bicubic` or `lanczos`.
        normalisation: The pixel scaling in training: `0-255`, `0-1`, `signed`, `imagenet` or `caffe`.
        mean: The RGB means for pixels from 0 to 1. With `deviation`, an alternative to `normalisation`.
        deviation: The RGB standard deviations for pixels from 0 to 1.
        architecture: The timm architecture of a .safetensors file that has no config.json.
        licence: The licence of the model.

    Example:
        >>> options = slidegrade.ImportOptions(
        ...     classes=("stroma", "tumour"), spacing_um=0.5, normalisation="imagenet"
        ... )
        >>> slidegrade.import_model("~/tumour.onnx", "~/models/tumour", options=options)
    """

    positive: tuple[str, ...] = ()
    classes: tuple[str, ...] = ()
    viable: tuple[str, ...] = ()
    region_class: str | None = None
    spacing_um: float | None = None
    tile_px: int | None = None
    input_px: int | None = None
    resampling: str | None = None
    normalisation: str | None = None
    mean: Triple | None = None
    deviation: Triple | None = None
    architecture: str | None = None
    licence: str | None = None

    def __post_init__(self) -> None:
        for name in ("positive", "classes", "viable"):
            object.__setattr__(self, name, to_strings(getattr(self, name), f"ImportOptions.{name}"))
