"""The step of the slide job that reads pixels and runs the model."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from grading.errors import FailedError
from grading.inference.prediction import Model, ProgressCallback, predict_tile_map
from grading.pipeline import open_tiles
from integration.jobs.inference_request import InferenceRequest
from integration.repository import Entry, Repository
from integration.results.stored_inference import StoredInference
from integration.scan_identity import encode_thumbnail


class SlideSemaphores:
    """Semaphores that limit repository access to one thread and inference to `slides_at_once` threads."""

    def __init__(self, slides_at_once: int = 1) -> None:
        self.repository = threading.Semaphore()
        self.network = threading.Semaphore(slides_at_once)

    @contextmanager
    def release_repository_lock(self) -> Iterator[None]:
        """Release the repository semaphore, which the caller holds, for the duration of the block."""
        self.repository.release()
        try:
            yield
        finally:
            self.repository.acquire()


def run_inference(
    repository: Repository,
    entry: Entry,
    model: Model,
    request: InferenceRequest,
    progress: ProgressCallback | None = None,
    semaphores: SlideSemaphores | None = None,
) -> StoredInference:
    """Read the pixels and run the model. Nothing is written, so this can run on another machine.

    If `semaphores` is given, the caller holds its `repository` semaphore, which is released while pixels are read.
    """
    semaphores = semaphores or SlideSemaphores()
    with repository.open(entry) as slide, semaphores.release_repository_lock():
        source = open_tiles(slide, model.manifest, request.mpp, request.outlines)
        with semaphores.network:  # acquired late, because the overview and its checks are I/O-bound
            tiles = predict_tile_map(source, model, progress)
        spacing_given = source.grid.spacing is not slide.spacing
        origin = request.build_provenance(
            source.grid, spacing_given, encode_thumbnail(source.tissue.scan.pixels)
        )
        inference_result = StoredInference.from_tiles(origin, tiles, source, model.manifest)
    if repository.fingerprint(entry) != request.fingerprint:
        raise FailedError("The slide changed while it was being read")
    return inference_result


InferenceFunction = Callable[
    [Repository, Entry, Model, InferenceRequest, ProgressCallback | None], StoredInference
]
