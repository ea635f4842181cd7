"""Validates a request's targets against the configuration, and lists their slides."""

import re
from collections.abc import Generator, Sequence
from pathlib import Path

from grading.errors import SlidegradeError, UsageError
from integration.omero.address import TARGET_KINDS, OmeroAddress, is_omero_target
from integration.repository import Entry, Repository
from integration.server.config import Config
from integration.server.web.auth import Caller, LimitExceededError
from integration.targets import connect


class ForbiddenError(SlidegradeError):
    """The caller is authenticated but not authorised (HTTP 403)."""


def iterate_allowed_slides(
    config: Config, caller: Caller, targets: Sequence[str], max_count: int
) -> Generator[tuple[str, Repository, Entry]]:
    """Yield the target, open repository and entry of each distinct slide of `targets`, with the caller's rights.

    Raises LimitExceededError if there are more than `max_count` slides, and UsageError if there are none.
    """
    allowed_targets = [_authorise_target(config, caller, target) for target in dict.fromkeys(targets)]
    access, uris = config.build_access(session_key=caller.session_key), set[str]()
    cache: dict[object, object] = {}
    for target in allowed_targets:
        with connect(target, access) as repository:
            repository.share_cache(cache)
            for entry in repository.entries():
                if entry.uri in uris:
                    continue
                uris.add(entry.uri)
                if len(uris) > max_count:
                    raise LimitExceededError(
                        f"The targets exceed the {max_count} slides that the server can accept now"
                    )
                yield target, repository, entry
    if not uris:
        raise UsageError(f"There are no slides in {', '.join(targets)}")


def filter_annotatable_slides(
    config: Config, caller: Caller, slides: list[tuple[str, Entry]]
) -> list[tuple[str, Entry]]:
    """Return the (target, entry) pairs that `caller` may annotate. Raises ForbiddenError if there are none."""
    if caller.session_key is None or (settings := config.omero_settings) is None:
        return slides
    from integration.omero.logins import filter_annotatable_images

    image_ids = filter_annotatable_images(
        settings.with_session_key(caller.session_key), [int(entry.id) for _, entry in slides]
    )
    if not image_ids:
        raise ForbiddenError(
            f"You may not annotate the images of {slides[0][1].owner} in this group. Ask their owner to run "
            "this, or an owner of the group to make it read-annotate"
        )
    return [(target, entry) for target, entry in slides if int(entry.id) in image_ids]


def _authorise_target(config: Config, caller: Caller, target: str) -> str:
    """Return the canonical form of `target`. Raises ForbiddenError if `caller` may not use it."""
    omero = config.omero_settings
    if omero and re.fullmatch(rf"({'|'.join(TARGET_KINDS)}):\d+", target, re.IGNORECASE):
        target = f"omero://{omero.server}/{target}"
    if is_omero_target(target):
        address = OmeroAddress.parse(target)
        if omero is None or not omero.matches_server(address.host, address.port):
            raise ForbiddenError(f"{address.host} is not this server's OMERO host, or the port differs")
        configured_addresses = (
            OmeroAddress.parse(configured) for configured in config.targets if is_omero_target(configured)
        )
        # OMERO enforces a user's rights. The token uses the service account, so it is limited to listed targets.
        if not caller.is_admin or any(
            (configured.kind, configured.id) == (address.kind, address.id)
            for configured in configured_addresses
        ):
            return f"omero://{omero.server}/{address.kind}:{address.id}"
    elif caller.is_admin and "://" in target:
        if target in config.targets:
            return target
    elif caller.is_admin and "\0" not in target and Path(target).is_absolute():
        path = Path(target).resolve()
        if any(
            path.is_relative_to(Path(configured).resolve())
            for configured in config.targets
            if "://" not in configured
        ):
            return str(path)
    if caller.is_admin:
        allowed_targets = ", ".join(dict.fromkeys(config.targets)) or "none"
        raise ForbiddenError(
            f"Add that target to `targets` in [server]. The configuration allows: {allowed_targets}"
        )
    raise ForbiddenError("Name an object of this server's OMERO, such as Dataset:51")
