"""Excludes test patients from training, whichever target or name they were held out under."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

from platformdirs import user_data_path

from grading.errors import UsageError
from grading.training.progress import Progress
from integration.datasets.holdout import (
    Holdout,
    find_holdout_directories,
    normalise_patient,
    read_new_patients,
)
from integration.datasets.listed_slide import ListedSlide, get_pixel_hashes, resolve_slides
from integration.datasets.rules import LabelRules
from integration.primitives.names import normalise_name
from integration.repository import RESULTS_FOLDER
from integration.targets import MAX_TARGETS, Selection, get_metadata_value, get_patient, open_targets


def exclude_test_patients(
    targets: Sequence[str],
    slides: Sequence[ListedSlide],
    selected: Sequence[ListedSlide],
    rules: LabelRules,
    progress: Progress,
) -> list[ListedSlide]:
    """Return `selected` without test patients, and save `rules.test_patients`. `slides` are all of `targets`."""
    roots = {root for slide in slides for root in (*_get_results_roots(slide), *_get_file_roots(slide))}
    directories = find_holdout_directories(
        roots, (Path(target).resolve() for target in targets if Path(target).is_dir())
    )
    with _open_other_views(slides, directories, rules) as other_views:
        all_slides = [*slides, *other_views]
        known_patients = {name for slide in all_slides for name in _get_names(slide)}
        if rules.test_patients:
            directories |= _save_new_patients(rules.test_patients, slides, known_patients)
        holdouts = [Holdout.load(directory, known_patients) for directory in sorted(directories)]
        for holdout in holdouts:
            _save_hashes(holdout, all_slides, progress)
        names = {name for holdout in holdouts for name in holdout.patients}
        groups = {slide.group for slide in all_slides if _get_names(slide) & names}
        groups |= _find_marked_groups(all_slides, rules)
        hashes = {key for holdout in holdouts for key in holdout.patients_by_hash}
        selected_groups = {slide.group for slide in selected}
        candidates = [slide for slide in slides if slide.group in selected_groups]
        groups = _expand_groups_by_image(groups, hashes, all_slides, [*candidates, *other_views])
    training_slides = [slide for slide in selected if slide.group not in groups]
    if excluded_count := len(selected) - len(training_slides):
        sources = (
            f" The saved lists are in {', '.join(map(str, sorted(directories)))}." if directories else ""
        )
        progress.warn(f"{excluded_count} slides of test patients are left out.{sources}")
    return training_slides


def _get_results_roots(slide: ListedSlide) -> list[Path]:
    """A server's results root depends on the working directory, so its list is also in the user's data directory."""
    root = slide.repository.results_root(slide.entry)
    is_server = root.parent.name == RESULTS_FOLDER
    return [root, user_data_path("slidegrade") / "test-patients" / root.name] if is_server else [root]


def _get_file_roots(slide: ListedSlide) -> list[Path]:
    return [path.with_name(RESULTS_FOLDER) for path in slide.paths]


def _get_names(slide: ListedSlide) -> set[str]:
    """Return the normalised patient names. A slide that is its own patient also matches by bare file name."""
    is_file_name = slide.patient is None and slide.group_name == slide.entry.name
    names = [slide.group_name, PurePosixPath(slide.group_name).name] if is_file_name else [slide.group_name]
    return set(map(normalise_patient, names))


@contextmanager
def _open_other_views(
    slides: Sequence[ListedSlide], directories: Collection[Path], rules: LabelRules
) -> Iterator[list[ListedSlide]]:
    """Yield the slide files behind project entries and links, and the entries of projects that have a list.

    They may name the same images' patients differently, or mark them with `split=test`.
    """
    results_roots = {root for slide in slides for root in _get_results_roots(slide)}
    files = sorted(
        {
            str(path)
            for slide in slides
            for path in slide.paths
            if path.as_uri() != slide.entry.uri and path.exists()
        }
    )
    projects = [
        [str(path)] for root in set(directories) - results_roots for path in root.parent.glob("*.qpproj")
    ]
    access = slides[0].repository.access
    with ExitStack() as stack:
        other_views = []
        for targets in [
            *projects,
            *(files[start : start + MAX_TARGETS] for start in range(0, len(files), MAX_TARGETS)),
        ]:
            try:
                listings = stack.enter_context(open_targets(targets, Selection(), access))
            except UsageError as error:
                raise UsageError(f"The test patients cannot be determined: {error}") from error
            other_views += resolve_slides(listings, replace(rules, table=None), Progress())
        yield other_views


def _find_marked_groups(slides: Sequence[ListedSlide], rules: LabelRules) -> set[str]:
    """Return the groups with `split=test`, also on a slide that only a directory's table lists."""
    repositories = dict.fromkeys(slide.repository for slide in slides)
    containers = {
        key: related_slides
        for source in repositories
        for key, related_slides in source.find_related_slides().items()
    }
    rows = [(slide.group_name, slide.merged_entry.metadata) for slide in slides] + [
        (get_patient(slide.metadata, rules.patient_key) or "", slide.metadata)
        for related_slides in containers.values()
        for slide in related_slides
        if slide.metadata
    ]
    return {
        normalise_name(name)
        for name, metadata in rows
        if normalise_name(get_metadata_value(metadata, "split") or "") == "test"
    }


def _expand_groups_by_image(
    groups: set[str], hashes: set[str], slides: Sequence[ListedSlide], candidates: Sequence[ListedSlide]
) -> set[str]:
    """Add the groups of `candidates` that have one of `hashes`, or share pixels or a file with one of `groups`."""
    groups, keys = set(groups), set[str | Path](hashes)
    while True:
        test_slides = [slide for slide in slides if slide.group in groups]
        keys.update(get_pixel_hashes(test_slides), (path for slide in test_slides for path in slide.paths))
        new_groups = {
            slide.group
            for slide in (candidates if keys else ())
            if slide.group not in groups and not keys.isdisjoint((*slide.paths, *get_pixel_hashes([slide])))
        }
        if not new_groups:
            return groups
        groups |= new_groups


def _save_new_patients(
    path: Path, slides: Sequence[ListedSlide], known_patients: Collection[str]
) -> set[Path]:
    """Add each name in `path` to the lists of the roots where that patient has slides. Return those roots."""
    target_patients = {name for slide in slides for name in _get_names(slide)}
    names = {normalise_patient(name): name for name in read_new_patients(path, target_patients)}
    names_by_root = defaultdict(set)
    for slide in slides:
        for key in _get_names(slide) & names.keys():
            for root in _get_results_roots(slide):
                names_by_root[root].add(names[key])
    for root, root_names in names_by_root.items():
        try:
            Holdout.load(root, known_patients).add_patients(root_names, {})
        except OSError as error:
            raise UsageError(
                f"The test patients cannot be saved in {root}: {error.strerror}. Mark their slides with the "
                "metadata split=test instead, for example in the CSV of --table."
            ) from error
    return set(names_by_root)


def _save_hashes(holdout: Holdout, slides: Iterable[ListedSlide], progress: Progress) -> None:
    """Store the hashes of the listed patients' slides with the list and, without names, beside files elsewhere."""
    hashes_by_root: dict[Path, dict[str, str | None]] = defaultdict(dict)
    for slide in slides:
        is_covered = any(root.is_relative_to(holdout.directory.parent) for root in _get_results_roots(slide))
        for name in _get_names(slide) & holdout.patients if is_covered else ():
            for key in get_pixel_hashes([slide]):
                hashes_by_root[holdout.directory][key] = name
                for root in _get_file_roots(slide):
                    if not root.is_relative_to(holdout.directory.parent):
                        hashes_by_root[root][key] = None
    for root, hashes in hashes_by_root.items():
        try:
            (holdout if root == holdout.directory else Holdout.load(root, ())).add_patients((), hashes)
        except OSError as error:
            progress.warn(
                f"The test slides cannot be recorded in {root} ({error.strerror}), so a training that reaches "
                "them through another target may include them. Mark them with the metadata split=test."
            )
