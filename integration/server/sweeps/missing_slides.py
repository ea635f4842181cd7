"""Finds the indexed slides of a sweep's target that were deleted, renamed or moved."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from integration.files import find_nearest_existing
from integration.omero.address import is_omero_target
from integration.repository import Entry, Repository
from integration.server.config import Config

ListedSlide = tuple[int, str, str]  # index ID, URI, and the target of its last job


def find_missing_slides(
    config: Config,
    target: str,
    repository: Repository,
    entries: Sequence[Entry],
    listed_slides: Sequence[ListedSlide],
) -> list[int]:
    """Return the IDs of the `listed_slides` that were in `target` and no longer exist. `entries` is its listing."""
    present_uris = {entry.uri for entry in entries}
    absent_slides = [slide for slide in listed_slides if slide[1] not in present_uris]
    if is_omero_target(target):
        return _find_deleted_images(config, target, absent_slides)

    @cache
    def is_inside_target(job_target: str) -> bool:
        """A submission may name a single slide or a subdirectory, and resolves its path."""
        if "://" in job_target or "://" in target:
            return job_target == target
        return Path(job_target).resolve().is_relative_to(Path(target).resolve())

    def is_missing(uri: str) -> bool:
        if not repository.owns_regions_file:
            return True
        # A directory's listing omits unreadable slides, and those of a QuPath project inside it.
        paths = repository.get_slide_paths(Entry("", uri, "", ""))
        try:
            return bool(paths) and not any(os.path.lexists(path) or may_be_unmounted(path) for path in paths)
        except OSError:
            return False

    return [
        row_id
        for row_id, uri, job_target in absent_slides
        if is_inside_target(job_target) and is_missing(uri)
    ]


def may_be_unmounted(slide_path: Path) -> bool:
    """Return whether the nearest directory above `slide_path` is an empty mount point or holds a dangling link."""
    directory = find_nearest_existing(slide_path.parent)
    child = directory / slide_path.relative_to(directory).parts[0]
    return child.is_symlink() or not any(directory.iterdir())


def _find_deleted_images(config: Config, target: str, slides: Sequence[ListedSlide]) -> list[int]:
    """An image that moved to another dataset still exists. Only an administrator sees those of other targets."""
    from integration.omero.logins import filter_visible_images, get_user, log_in

    if not slides or (settings := config.omero_settings) is None:
        return []
    prefix = f"omero://{settings.server}/Image:"
    with log_in(settings) as connection:
        is_admin = get_user(connection).is_admin
        image_ids = {
            row_id: int(uri.removeprefix(prefix))
            for row_id, uri, job_target in slides
            if uri.startswith(prefix) and (is_admin or job_target == target)
        }
        existing_ids = filter_visible_images(settings, set(image_ids.values())) if image_ids else set()
    return [row_id for row_id, image_id in image_ids.items() if image_id not in existing_ids]
