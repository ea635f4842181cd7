"""Runs `wsinfer run` in WSInfer's own environment, and times its network."""

import csv
import json
import sys
import time
import types
from pathlib import Path

import wsinfer_zoo.client

# WSInfer downloads its list of models on import. The benchmark's are local.
wsinfer_zoo.client.load_registry = lambda: types.SimpleNamespace(models={})

from wsinfer.cli.cli import cli  # noqa: E402
from wsinfer.modellib import run_inference  # noqa: E402


def main(
    slide_directory: str, model: str, output_directory: str, backend: str, worker_count: str, batch_size: str
) -> None:
    durations_s = []

    def compile_with_timer(module, compile_module=run_inference.jit_compile):
        compiled = compile_module(module)

        def forward(images):
            start = time.perf_counter()
            logits = compiled(images).cpu()  # waits for a GPU, as WSInfer does next
            durations_s.append(time.perf_counter() - start)
            return logits

        return forward

    run_inference.jit_compile = compile_with_timer
    arguments = [
        "--backend",
        backend,
        "run",
        "--wsi-dir",
        slide_directory,
        "--results-dir",
        output_directory,
        "--speedup",
    ]
    arguments += ["--config", Path(model, "config.json"), "--model-path", Path(model, "torchscript_model.pt")]
    cli(
        [*map(str, arguments), "--num-workers", worker_count, "--batch-size", batch_size],
        standalone_mode=False,
    )
    tiles = {
        f"{table.stem},{row['minx']},{row['miny']}": float(row["prob_positive"])
        for table in Path(output_directory, "model-outputs-csv").glob("*.csv")
        for row in csv.DictReader(table.read_text().splitlines())
    }
    Path(output_directory, "measured.json").write_text(
        json.dumps({"tiles": tiles, "network_s": sum(durations_s)})
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
