"""An export of part of a project accounts for the patient's images outside the target."""

import numpy as np
import pytest

pytest.importorskip("omero")

import slidegrade
from tests.bundles import draw_mosaic, write_bundle

pytestmark = pytest.mark.omero


def test_images_outside_the_target_are_missing_slides(owner, tmp_path):
    project, first, second = (
        owner.create_container("Project"),
        owner.create_container(),
        owner.create_container(),
    )
    for dataset in (first, second):
        owner.link("Project", project, "Dataset", dataset)
    negative_image = owner.create_image("clean", draw_mosaic("TTTTTT TTTTTT TTTTTT"), dataset_id=first)
    other_image = owner.create_image("other", np.zeros((8, 8, 3), np.uint8), dataset_id=second)
    owner.set_values(negative_image, {"Patient ID": "P1"})
    write_bundle(tmp_path / "model")
    access = slidegrade.Access(out=tmp_path / "results", options={"omero": owner.build_settings()})
    slidegrade.grade(owner.format_target(f"Image:{negative_image}"), tmp_path / "model", access=access)
    targets = (
        f"Image:{negative_image}",
        f"Dataset:{first}",
        f"Tag:{owner.add_tag(negative_image, 'study')}",
        f"Project:{project}",
    )

    for patient, expected in (("P2", ("no necrosis", 0)), ("P1", (None, 1))):
        owner.set_values(other_image, {"patient": patient})
        for target in targets:
            case = slidegrade.export(owner.format_target(target), access=access).cases[0]
            assert (case["patient"], case["label"], case["slides_excluded"]) == ("P1", *expected), target
