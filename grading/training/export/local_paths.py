"""Removes the path of a local backbone from a bundle, including one derived from an older bundle."""

from contextlib import suppress
from pathlib import Path

from grading.bundles.bundle import MANIFEST_FILE, read_manifest, seal_bundle
from grading.training.export.model_card import CARD_FILE

_LOCAL_PREFIX = "local-dir:"
_LOCAL_PLACEHOLDER = f"{_LOCAL_PREFIX}DIR"


def remove_local_paths(directory: Path) -> None:
    """Rewrite the manifest and card in `directory` to name a `local-dir:` backbone by its architecture."""
    manifest = read_manifest(directory / MANIFEST_FILE)
    local_name, options = manifest.network.architecture, dict(manifest.network.options)
    if not local_name.lower().startswith(_LOCAL_PREFIX) or "backbone" not in options:
        return
    from grading.runtimes.networks.backbone import BackboneSpec

    spec, name = BackboneSpec.model_validate(options.pop("backbone")), "local backbone"
    with suppress(FileNotFoundError):  # torch could not rebuild the network anyway; ncnn does not need to
        spec = spec.remove_local_path()
        name, options["backbone"] = spec.name, spec.model_dump(mode="json", exclude_defaults=True)
    network, training = (
        manifest.network.model_copy(update={"architecture": name, "options": options}),
        manifest.training,
    )
    if training and training.command:
        training = training.model_copy(
            update={"command": training.command.replace(local_name, _LOCAL_PLACEHOLDER)}
        )
    seal_bundle(directory, manifest.model_copy(update={"network": network, "training": training}))
    if (card := directory / CARD_FILE).exists():
        content = card.read_bytes().replace(f"| {local_name} |".encode(), f"| {name} |".encode())
        card.write_bytes(content.replace(local_name.encode(), _LOCAL_PLACEHOLDER.encode()))
