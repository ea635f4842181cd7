"""A bundle contains no local path, and its network can be rebuilt without the backbone's directory."""

import json
import shutil

import pytest

from grading.training.export.destination import move_bundle
from grading.training.options import TrainingOptions
from integration.datasets.training import format_command
from tests.bundles import write_bundle


def test_a_local_backbone_is_stored_by_its_architecture(tmp_path):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    from safetensors.torch import save_file

    from grading.runtimes.networks.backbone import Backbone, BackboneSpec

    arguments = {"depth": 1, "embed_dim": 12}
    config = {"input_size": [3, 32, 32], "fixed_input_size": True, "mean": [0.4] * 3, "std": [0.3] * 3}
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, num_classes=0, **arguments)
    (directory := tmp_path / "encoder").mkdir()
    save_file(model.state_dict(), directory / "model.safetensors")
    (directory / "config.json").write_text(
        json.dumps(
            {"architecture": "vit_tiny_patch16_224", "model_args": arguments, "pretrained_cfg": config}
        )
    )
    original = Backbone(BackboneSpec(name=f"local-dir:{directory}", input_px=32))
    name = original.spec.name
    network = {"architecture": name, "options": {"backbone": original.spec.model_dump(mode="json")}}
    draft = write_bundle(tmp_path / "draft", network=network, training={"data": "", "command": name}).folder
    (draft / "MODEL_CARD.md").write_text(f"| Network | {name} |\n--backbone {name}")
    bundle = move_bundle(draft, tmp_path / "model")
    stored = "".join((bundle.folder / file).read_text() for file in ("manifest.json", "MODEL_CARD.md"))
    shutil.rmtree(directory)
    rebuilt = Backbone(
        BackboneSpec.model_validate(bundle.manifest.network.options["backbone"]), pretrained=False
    )
    rebuilt.load_state_dict(original.state_dict())
    images = torch.rand(2, 3, 32, 32)
    assert torch.equal(rebuilt(images), original(images))
    command = format_command(
        "necrosis", "model", TrainingOptions(backbone=original.spec.name, cache=tmp_path)
    )
    assert str(tmp_path) not in stored + command
