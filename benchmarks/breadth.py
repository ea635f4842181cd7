"""Time every command and HTTP route, on one small slide and on many, in a directory, QuPath and OMERO.

    python -m benchmarks.breadth SLIDE [--slides 1000] [--limit 100] [--kinds KIND...] [--only STEP...]

SLIDE needs its outlines in a GeoJSON file beside it, and a patient and a label in `slides.csv`. It is copied
--slides times. `train`, `models fit` and `models cascade` need different slides, and take all those in SLIDE's
directory. OMERO is the tests' stand-in with no delay, in a separate process on the same cores.

`grade` runs the network on every copy. The other steps that run it stop after --limit slides, and are marked *.
--only takes step name prefixes, such as `sweep` or `http`. Their prerequisites are run too.
"""

import argparse
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from benchmarks.breadth_http import ApiClient
from benchmarks.sites import KINDS, Site, create_site

COMMAND = str(Path(sys.executable).with_name("slidegrade"))
IMPORT, FIT, CASCADE = "models import, ResNet-18", "models fit, ResNet-18", "models cascade"
FIRST_SWEEP, SERVE = "sweep, first, of graded slides", "serve, until it answers"
PREREQUISITES = {
    FIT: IMPORT,
    "grade again": "grade",
    "export": "grade",
    FIRST_SWEEP: "grade",
    "sweep again": FIRST_SWEEP,
    SERVE: FIRST_SWEEP,
    "http": SERVE,
    "purge": FIRST_SWEEP,
    "clean": "grade",
}
COPY_STEPS = ("doctor", "sweep --dry-run", "evaluate *", "grade", "sweep, first *")
ONCE_TABLE, COPIES_TABLE, TRAINING_TABLE = (
    "Once (s)",
    "Copies of the slide (s)",
    "The slide's whole directory (s)",
)
HTTP_TABLE = "HTTP (ms)"
_RESNET_ARGUMENTS = (
    "--architecture resnet18 --classes Tumor,Necrosis --spacing-um 1 --input-px 224 --normalisation imagenet"
)
# The starter is so small that no student would be faster at the default agreement.
_CASCADE_ARGUMENTS = "--agreement 0.9 --out cascade --cache cache"


class Timings:
    def __init__(self, only: Sequence[str]) -> None:
        self._prefixes, self.has_failed = tuple(only), False
        self._tables: dict[str, dict[str, dict[str, float]]] = defaultdict(lambda: defaultdict(dict))

    def is_selected(self, step: str) -> bool:
        dependants = (name for name, prerequisite in PREREQUISITES.items() if prerequisite == step)
        return step.startswith(self._prefixes) or any(map(self.is_selected, dependants))

    def add(self, table: str, row: str, column: str, value: float) -> None:
        self._tables[table][row][column] = value
        if table != HTTP_TABLE:
            print(f"{column}: {row}: {value:.2f}", file=sys.stderr)

    def run(self, table: str, column: str, site: Site, steps: dict[str, Sequence[object]]) -> None:
        for step in filter(self.is_selected, steps):
            start_s = time.perf_counter()
            completed = subprocess.run(
                [COMMAND, *map(str, steps[step])],
                cwd=site.facility.directory,
                env=os.environ | site.login,
                capture_output=True,
                text=True,
            )
            if completed.returncode:  # leave its cell empty and continue
                self.has_failed = True
                print(
                    f"{column}: {step} FAILED: {completed.stdout[-500:]}{completed.stderr[-1500:]}",
                    file=sys.stderr,
                )
            else:
                self.add(table, step, column, time.perf_counter() - start_s)

    def format_markdown(self) -> str:
        lines = []
        for title, rows in self._tables.items():
            columns = list(dict.fromkeys(column for cells in rows.values() for column in cells))
            lines += ["", f"| {title} | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
            for row, cells in rows.items():
                formatted_cells = (
                    _format_number(cells[column]) if column in cells else "–" for column in columns
                )
                lines.append(f"| {row} | {' | '.join(formatted_cells)} |")
        return "\n".join(lines)


def _format_number(value: float) -> str:
    return f"{value:.{0 if value >= 10 else 1 if value >= 0.1 else 2}f}"


def time_standalone_commands(timings: Timings, options: argparse.Namespace) -> None:
    with create_site(
        "omero" if "omero" in options.kinds else "folder", [options.slide], 1, options.model
    ) as site:
        site.configure()
        config, slides = ("--config", site.facility.path), options.slide.parent
        if timings.is_selected(IMPORT):
            write_weights(site.facility.directory / "weights.safetensors")
        steps = {
            "--help": ["--help"],
            "demo": ["demo"],
            "scripts --out": ["scripts", *config, "--out", "scripts"],
            **({"scripts": ["scripts", *config]} if site.account else {}),
            "models list": ["models", "list"],
            "models show": ["models", "show", options.model],
            IMPORT: [
                "models",
                "import",
                "weights.safetensors",
                "--out",
                "imported",
                *_RESNET_ARGUMENTS.split(),
            ],
            FIT: ["models", "fit", slides, "--model", "imported", "--out", "fitted"],
            CASCADE: ["models", "cascade", slides, "--model", options.model, *_CASCADE_ARGUMENTS.split()],
        }
        timings.run(ONCE_TABLE, "Seconds", site, steps)


def write_weights(path: Path) -> None:
    """Write random ResNet-18 weights to `path`. Inference time does not depend on their values."""
    import timm
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(0)
    save_file(timm.create_model("resnet18", num_classes=2).state_dict(), path)


def time_copies(timings: Timings, options: argparse.Namespace, kind: str, copy_count: int) -> None:
    with create_site(kind, [options.slide], copy_count, options.model) as site:
        column, target, facility = f"{KINDS[kind]}, {copy_count:,}", site.target, site.facility
        config, model = ("--config", facility.path), ("--model", options.model)
        output_arguments = ("--out", facility.state / "results")  # where the sweep finds them
        site.configure()
        steps = {
            "doctor": ["doctor", target],
            "sweep --dry-run": ["sweep", *config, "--dry-run"],
            "evaluate *": ["evaluate", target, *model, "--limit", options.limit],
            "grade": ["grade", target, *model, *output_arguments],
            "grade again": ["grade", target, *model, *output_arguments],
            "export": ["export", target, "--out", "study.csv", "--results", output_arguments[1]],
            FIRST_SWEEP: ["sweep", *config],
            "sweep again": ["sweep", *config],
        }
        timings.run(COPIES_TABLE, column, site, steps)
        if timings.is_selected(SERVE):
            time_server(timings, column, site)
        timings.run(
            COPIES_TABLE,
            column,
            site,
            {"purge": ["purge", *config], "clean": ["clean", target, *output_arguments]},
        )
    if timings.is_selected("sweep, first *"):
        with create_site(kind, [options.slide], copy_count, options.model) as site:
            site.configure(limit=options.limit)
            timings.run(
                COPIES_TABLE, column, site, {"sweep, first *": ["sweep", "--config", site.facility.path]}
            )


def time_server(timings: Timings, column: str, site: Site) -> None:
    start_s = time.perf_counter()
    with site.facility.start_process("serve", stderr=subprocess.DEVNULL):
        client = site.facility.connect_client()
        timings.add(COPIES_TABLE, SERVE, column, time.perf_counter() - start_s)
        for as_user in {False, bool(site.login)} if timings.is_selected("http") else ():
            for route, elapsed_ms in ApiClient(site, client, as_user).time_routes_ms():
                timings.add(HTTP_TABLE, f"`{route}`", column + ", as a user" * as_user, elapsed_ms)


def time_training(timings: Timings, options: argparse.Namespace, kind: str) -> None:
    slides = sorted(options.slide.parent.glob(f"*{options.slide.suffix}"))
    with create_site(kind, slides, 1, options.model) as site:
        arguments = ["train", site.target, "--recipe", "necrosis", "--out", "trained", "--cache", "cache"]
        timings.run(TRAINING_TABLE, f"{KINDS[kind]}, {len(slides)}", site, {"train": arguments})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("slide", type=lambda path: Path(path).resolve())
    parser.add_argument("--slides", type=int, default=1000)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--model", default="necrosis-starter")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    parser.add_argument("--only", nargs="+", metavar="STEP", default=[""])
    options = parser.parse_args()
    timings = Timings(options.only)
    try:
        time_standalone_commands(timings, options)
        for kind in options.kinds:
            for copy_count in (
                sorted({1, options.slides}) if any(map(timings.is_selected, COPY_STEPS)) else ()
            ):
                time_copies(timings, options, kind, copy_count)
        for kind in options.kinds if timings.is_selected("train") else ():
            time_training(timings, options, kind)
    finally:
        print(timings.format_markdown())
    raise SystemExit(int(timings.has_failed))


if __name__ == "__main__":
    main()
