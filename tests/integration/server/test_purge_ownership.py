"""`purge` keeps the files that a person edited or added."""

from pathlib import Path


def test_purge_keeps_edited_files(facility):
    names = ["report.html", "tiles.csv", "heatmap.png", "result.json", "notes.txt"]
    _, *slide_paths = facility.add_slides("kept", *(name.replace(".", "-") for name in names))
    facility.configure(target=facility.slides)
    results, expected = facility.run_sweep(), {}
    for name, slide_path in zip(names, slide_paths, strict=True):
        directory = Path(results[slide_path.stem]["files"])
        with (directory / name).open("ab") as file:
            file.write(b"\n \n")
        expected[directory] = [(directory / name).read_bytes()]
        slide_path.unlink()
    assert facility.run_command("purge").exit_code == 0
    for directory, contents in expected.items():
        assert [
            path.read_bytes() for path in directory.iterdir() if not path.name.startswith(".")
        ] == contents
