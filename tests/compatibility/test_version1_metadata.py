"""The release stored no list of the metadata values that it wrote."""

import json

import pytest

import slidegrade


@pytest.mark.parametrize("first_command", ["grade", "clean"])
def test_only_edited_values_outlast_clean(release_directory, first_command):
    path = release_directory / "qupath" / "project.qpproj"
    project = json.loads(path.read_bytes())
    expected = []
    for entry in project["images"]:
        (label_key,) = (
            key.replace(".status", ".label") for key in entry["metadata"] if key.endswith(".status")
        )
        other_label = "no necrosis" if entry["metadata"].get(label_key) == "necrosis" else "necrosis"
        expected.append({label_key: other_label, label_key.replace(".label", ".note"): "checked"})
        entry["metadata"] |= expected[-1]
    path.write_text(json.dumps(project), "utf-8")
    if first_command == "grade":
        results = slidegrade.grade(path, release_directory / "bundle")
        assert all(any("not a verdict" in note for note in result.notes) for result in results)
    assert not any(cleaned.error for cleaned in slidegrade.clean(path))
    entries = json.loads(path.read_bytes())["images"]
    assert [
        {key: value for key, value in entry["metadata"].items() if key.startswith("slidegrade.")}
        for entry in entries
    ] == expected
    assert not any(tag.startswith("slidegrade") for entry in entries for tag in entry.get("tags", ()))
