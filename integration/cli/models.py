"""The `slidegrade models` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from integration.cli.options import (
    add_target_options,
    json_option,
    list_model_completions,
    model_option,
    mpp_option,
)
from integration.cli.training_display import open_terminal_progress, print_training_result
from integration.cli.training_options import (
    SPACING_UM_RANGE,
    add_label_options,
    cache_option,
    extract_options,
    folds_option,
    model_name_option,
    out_option,
    patient_key_option,
    report_option,
    sensitivity_option,
    wide_and_deep_option,
)

if TYPE_CHECKING:
    from grading.bundles.bundle import Bundle

_SIDE_PX_RANGE = click.IntRange(16, 2048)
_required_model_option = model_option("--model", required=True, help="A model's name or a bundle's path.")


def _parse_names(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> tuple[str, ...]:
    """Split the comma-separated `values` of a repeatable option."""
    return tuple(name.strip() for value in values for name in value.split(",") if name.strip())


@click.group("models")
def run_models() -> None:
    """List, inspect, import and adapt models."""


@run_models.command("list")
def run_list() -> None:
    """List the installed models with their licences."""
    from grading import plugins
    from grading.bundles.bundle import load_bundle
    from integration.cli.display import sanitise_text

    names, has_broken_model = plugins.list_names("models"), False
    for name in names:
        try:
            manifest = load_bundle(name).manifest
            lines = [manifest.description, f"Licence: {manifest.licence}"]
        except Exception as error:  # a plugin can raise any exception
            lines, has_broken_model = [f"Broken: {error}"], True
        for title, line in zip((name, ""), lines, strict=False):
            click.echo(sanitise_text(f"{title:{max(map(len, names))}}  {line}"))
    if has_broken_model:
        click.echo("Reinstall or uninstall the package of each broken model.", err=True)


@run_models.command("show")
@click.argument("model", metavar="M", shell_complete=list_model_completions)
@json_option(help="Print the whole manifest as JSON.")
def run_show(model: str, as_json: bool) -> None:
    """Show a model's purpose and decision rules. M is a model's name or a bundle's path."""
    from grading.bundles.bundle import load_bundle

    bundle = load_bundle(model)
    if as_json:
        click.echo(bundle.manifest.model_dump_json(indent=2, ensure_ascii=True))
    else:
        _print_bundle_summary(bundle)


@run_models.command("import")
@click.argument("source", type=click.Path(readable=False))
@out_option
@model_name_option
@click.option(
    "--positive",
    multiple=True,
    callback=_parse_names,
    metavar="A,B",
    help="The positive classes. Default for two classes: the second.",
)
@click.option(
    "--classes", multiple=True, callback=_parse_names, metavar="A,B", help="Names for the outputs, in order."
)
@click.option(
    "--viable",
    multiple=True,
    callback=_parse_names,
    metavar="A,B",
    help="The classes of viable tumour, for a necrosis score.",
)
@click.option(
    "--region-class", metavar="NAME", help="The name of positive regions and of the positive label."
)
@click.option("--spacing-um", type=SPACING_UM_RANGE, metavar="UM", help="The size of a tile's pixel in µm.")
@click.option(
    "--tile-px", type=_SIDE_PX_RANGE, metavar="PX", help="The side of a tile. Default: the network's input."
)
@click.option(
    "--input-px",
    type=_SIDE_PX_RANGE,
    metavar="PX",
    help="The side to which a tile is resized for the network.",
)
@click.option(
    "--resampling",
    type=click.Choice(["nearest", "bilinear", "bicubic", "lanczos"]),
    help="The Pillow filter for resizing tiles.",
)
@click.option(
    "--normalisation",
    "--normalization",
    type=click.Choice(["0-255", "0-1", "signed", "imagenet", "caffe"]),
    help="The pixel scaling in training. signed: -1 to 1. caffe: BGR minus ImageNet's mean, as in Keras's ResNet50.",
)
@click.option(
    "--mean",
    type=float,
    nargs=3,
    metavar="R G B",
    help="Instead: the mean to subtract from values of 0 to 1.",
)
@click.option(
    "--std", "deviation", type=float, nargs=3, metavar="R G B", help="The standard deviation, with --mean."
)
@click.option("--architecture", metavar="NAME", help="timm's name for the weights in a .safetensors file.")
@click.option(
    "--licence", "--license", metavar="TEXT", help="The licence, where the model's files do not state it."
)
def run_import(source: str, out: Path, model_name: str | None, **options: Any) -> None:
    """Convert an external tile classifier to a bundle.

    SOURCE is a WSInfer or timm directory, a Hugging Face name, or a model file
    (.onnx, .keras, .h5, .safetensors or TorchScript).
    """
    from grading.training.importing import ImportOptions, import_model

    bundle = import_model(source, out, model_name=model_name, options=ImportOptions(**options))
    _print_bundle_summary(bundle)
    click.echo(
        "\nIt gives no negative label until it is fitted to your slides, which need no outlines for that:\n"
        f"    slidegrade models fit TARGET --model {out} --out NEW"
    )


@run_models.command("fit")
@_required_model_option
@out_option
@model_name_option
@report_option
@add_target_options
@add_label_options
@wide_and_deep_option
@sensitivity_option
@folds_option
@cache_option
def run_fit(**arguments: Any) -> None:
    """Fit a model's threshold, familiarity check and slide labels to your outlines. Its network is unchanged.

    On slides without outlines, only the check for unfamiliar tissue is fitted.
    """
    from integration.datasets import TrainingOptions
    from integration.datasets.adaptation import fit_model

    options = extract_options(TrainingOptions, arguments)
    with open_terminal_progress() as progress:
        print_training_result(fit_model(options=options, progress=progress, **arguments), progress)


@run_models.command("cascade")
@_required_model_option
@out_option
@model_name_option
@add_target_options
@click.option(
    "--agreement",
    type=float,
    metavar="FRACTION",
    help="The fraction of tile classes that must stay the same. Default: 0.99.",
)
@click.option("--backbone", metavar="NAME", help="The student's timm model. Default: resnet18.a1_in1k.")
@click.option(
    "--stages",
    type=click.IntRange(min=0),
    metavar="N",
    help="Truncate the student after stage N; 0 to keep it whole. Default: 2.",
)
@click.option(
    "--input-px",
    type=click.IntRange(32, 2048),
    metavar="PX",
    help="The student's input size. Default: 64 to 128.",
)
@patient_key_option
@mpp_option
@cache_option
def run_cascade(**arguments: Any) -> None:
    """Distil a large model into a small student network, which then classifies the unambiguous tiles.

    The slides need no outlines or labels.
    """
    from grading.training.distillation.options import CascadeOptions
    from integration.datasets import LabelRules
    from integration.datasets.adaptation import add_cascade

    options, rules = extract_options(CascadeOptions, arguments), extract_options(LabelRules, arguments)
    with open_terminal_progress() as progress:
        bundle = add_cascade(options=options, rules=rules, progress=progress, **arguments)
    _print_bundle_summary(bundle)


def _print_bundle_summary(bundle: "Bundle") -> None:
    from grading.inference.bundle_summary import summarise_bundle
    from integration.cli.display import sanitise_text

    summary = summarise_bundle(bundle)
    for title, text in summary.items():
        click.echo(sanitise_text(f"{title:{max(map(len, summary))}}  {text}"))
