"""The schema of slidegrade.toml. Relative paths are resolved against the directory of that file."""

import difflib
from functools import cached_property
from pathlib import Path
from typing import Annotated, Self
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from grading import plugins
from grading.bundles.bundle import Bundle, load_bundle
from grading.errors import BundleError, UsageError, require_extra
from grading.parallel import get_core_count
from grading.slide import MAX_SPACING_UM, MIN_SPACING_UM
from integration.access import Access
from integration.formats.toml_file import ONE_OR_MORE, SettingsPath, read_settings, resolve_settings_path
from integration.omero.address import OmeroAddress, is_omero_target
from integration.omero.credentials import resolve_settings
from integration.omero.settings import OmeroSettings
from integration.server.queue.ledger import RESULTS_DIRECTORY
from integration.server.schedule import DailyWindow, compute_next_due_s
from integration.targets import Selection

URL_PATTERN = r"^https?://[\w.:/~%\[\]-]+$"
_DEFAULT_CLUSTER_JOB_COUNT = 16


def _validate_target(target: str, info: ValidationInfo) -> str:
    """Validate an OMERO address, or resolve a relative path."""
    if is_omero_target(target):
        try:
            OmeroAddress.parse(target)
        except UsageError as error:
            raise ValueError(str(error)) from error
    return target if "://" in target else str(resolve_settings_path(target, info))


def _validate_model(model: str, info: ValidationInfo) -> str:
    """Return the name of an installed model, or the absolute path of a bundle directory."""
    installed_names, directory = plugins.list_names("models"), resolve_settings_path(model, info)
    if model in installed_names:
        return model
    if not directory.is_dir():
        close_matches = difflib.get_close_matches(model, installed_names, n=1)
        hint = (
            f"Did you mean '{close_matches[0]}'?"
            if close_matches
            else f"Installed: {', '.join(installed_names)}"
        )
        raise ValueError(f"'{model}' is neither an installed model nor a directory. {hint}")
    return str(directory)


def _validate_time_zone(name: str) -> str:
    """Return the IANA spelling of `name`, which is matched case-insensitively."""
    zones = {zone.lower(): zone for zone in available_timezones()}
    if name.lower() not in zones:
        cities = {zone.rpartition("/")[2]: zone for zone in zones} | {zone: zone for zone in zones}
        close_matches = difflib.get_close_matches(name.lower(), cities, n=1)
        example = zones[cities[close_matches[0]]] if close_matches else "Europe/Berlin"
        raise ValueError(f"'{name}' is not a time zone such as '{example}'")
    return zones[name.lower()]


def _validate_cron(cron: str) -> str:
    compute_next_due_s(cron, 0, "UTC")
    return cron


def _validate_hours(hours: str) -> str:
    DailyWindow.parse(hours)
    return hours


Text = Annotated[str, Field(min_length=1)]
TextList = Annotated[tuple[Text, ...], ONE_OR_MORE]
Target = Annotated[Text, AfterValidator(_validate_target)]
ModelSource = Annotated[Text, AfterValidator(_validate_model)]
PositiveCount = Annotated[int, Field(ge=1)]


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
    )


class ServerSettings(_Section):
    """The [server] section."""

    state_dir: SettingsPath
    host: Text = "127.0.0.1"
    port: int = Field(8642, ge=0, le=65535)
    public_url: Annotated[str, Field(pattern=URL_PATTERN)] | None = None
    token_file: SettingsPath | None = None
    certificate_file: SettingsPath | None = None
    key_file: SettingsPath | None = None
    models: Annotated[tuple[ModelSource, ...], ONE_OR_MORE] = ()
    targets: Annotated[tuple[Target, ...], ONE_OR_MORE] = ()
    workers: PositiveCount | None = None
    cluster: Text | None = None
    time_limit_min: float = Field(120, gt=0)
    attempts: int = Field(3, ge=1, le=10)
    retry_s: float = Field(60, ge=0)
    max_queued: PositiveCount = 100_000
    max_queued_per_user: PositiveCount = 10_000
    min_free_mb: int = Field(50, ge=0)
    history_days: float = Field(90, gt=0)
    login_hours: float = Field(72, gt=0)
    path_map: dict[str, SettingsPath] = {}
    omero_servers: dict[str, Text] = {}

    @property
    def token_path(self) -> Path:
        return self.token_file or self.state_dir / "token"

    @property
    def history_s(self) -> float:
        return self.history_days * 86_400

    @property
    def local_url(self) -> str:
        host = "127.0.0.1" if self.host in ("0.0.0.0", "::") else self.host
        scheme = "https" if self.certificate_file else "http"
        return f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"

    @property
    def max_concurrent_jobs(self) -> int:
        """The maximum number of concurrent jobs. The default is low because each worker uses several cores."""
        return self.workers or (
            _DEFAULT_CLUSTER_JOB_COUNT if self.cluster else min(max(get_core_count() // 4, 1), 8)
        )


class Sweep(_Section):
    """One [[sweep]] section."""

    name: Annotated[str, Field(min_length=1, max_length=80)]
    target: Target
    model: ModelSource
    cron: Annotated[str, AfterValidator(_validate_cron)] | None = None
    time_zone: Annotated[str, AfterValidator(_validate_time_zone)] | None = None
    hours: Annotated[str, AfterValidator(_validate_hours)] | None = None
    names: TextList = ()
    tags: TextList = ()
    where: dict[str, str] = {}
    limit: PositiveCount | None = None
    skip_tags: TextList = ("do-not-grade",)
    within: Text | None = None
    mpp: Annotated[float, Field(ge=MIN_SPACING_UM, le=MAX_SPACING_UM)] | None = None
    tiles: bool = False
    regrade: bool = False
    sudo: bool | None = None
    workers: PositiveCount | None = None
    connections: PositiveCount | None = None
    pause_after: PositiveCount = 20
    pause_above: float = Field(0.5, ge=0, le=1)

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        if "/" in name or not name.strip("."):
            raise ValueError("should be a name without slashes")
        return name

    @property
    def selection(self) -> Selection:
        return Selection(self.names or None, self.tags, tuple(self.where.items()), self.limit)

    def is_within_hours(self, time_s: float) -> bool:
        """Return whether the Unix time `time_s` is within `hours`."""
        return self.hours is None or DailyWindow.parse(self.hours).contains(time_s, self.time_zone)


class Config(_Section):
    """A validated configuration file."""

    server: ServerSettings
    omero: OmeroSettings | None = None
    sweep: Annotated[tuple[Sweep, ...], ONE_OR_MORE] = ()

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        names = [sweep.name.casefold() for sweep in self.sweep]
        if duplicate_name := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two of the [[sweep]] sections have the name '{duplicate_name}'")
        if (self.server.certificate_file is None) != (self.server.key_file is None):
            raise ValueError("[server] needs both certificate_file and key_file, or neither")
        addresses = self._parse_omero_addresses()
        hosts = {address.host for address in addresses} | ({self.omero.host} if self.omero else set())
        ports = {address.port for address in addresses} | {self.omero and self.omero.port}
        for kind, values in (("hosts", hosts), ("ports", ports - {None})):
            if len(values) > 1:
                conflicting_values = " and ".join(sorted(map(str, values)))
                raise ValueError(
                    f"one configuration serves one OMERO server, and this names the {kind} {conflicting_values}"
                )
        return self

    def _parse_omero_addresses(self) -> list[OmeroAddress]:
        return [OmeroAddress.parse(target) for target in self.targets if is_omero_target(target)]

    @cached_property
    def omero_settings(self) -> OmeroSettings | None:
        """The settings of the only OMERO server that authenticates users: from [omero], else from the targets."""
        if self.omero or not (addresses := self._parse_omero_addresses()):
            return self.omero
        return resolve_settings(max(addresses, key=lambda address: address.port or 0), Access())

    @property
    def targets(self) -> tuple[str, ...]:
        """The targets that the administrator may submit."""
        return (*self.server.targets, *(sweep.target for sweep in self.sweep))

    @property
    def results_dir(self) -> Path:
        return self.server.state_dir / RESULTS_DIRECTORY

    def find_sweep(self, name: str | None) -> Sweep | None:
        return next((sweep for sweep in self.sweep if sweep.name == name), None)

    def copy_with_cluster(self, address: str | None) -> Self:
        """Return a copy that uses the Dask scheduler at `address`. None keeps `server.cluster`."""
        server = self.server.model_copy(update={"cluster": address or self.server.cluster})
        return self.model_copy(update={"server": server})

    def require_extras(self, *extras: str) -> None:
        """Raise MissingExtraError unless `extras` and the extras that the configuration needs are installed."""
        implied_extras = {"omero": self.omero_settings, "cluster": self.server.cluster}
        for extra in (*extras, *filter(implied_extras.get, implied_extras)):
            require_extra(extra)

    def load_bundles(self) -> dict[str, Bundle]:
        """Load every allowed model, keyed by its name or path in the configuration."""
        sources = dict.fromkeys((*self.server.models, *(sweep.model for sweep in self.sweep)))
        bundles = {source: load_bundle(source) for source in sources}
        directories: dict[str, Path] = {}
        for bundle in bundles.values():
            if (first_directory := directories.setdefault(bundle.name, bundle.folder)) != bundle.folder:
                raise BundleError(
                    f"{first_directory} and {bundle.folder} would replace each other's '{bundle.name}'"
                )
        return bundles

    def get_job_limit(self, sweep: Sweep) -> int:
        """Return the maximum number of concurrent jobs of `sweep`."""
        return min(filter(None, (self.server.max_concurrent_jobs, sweep.workers, sweep.connections)))

    def build_access(self, sweep: Sweep | None = None, session_key: str | None = None) -> Access:
        """Return the repository settings for `sweep`. With `session_key`, OMERO has only that user's rights."""
        omero = self.omero_settings
        if omero and session_key is not None:
            omero = omero.with_session_key(session_key)
        if omero and sweep and sweep.sudo is not None:
            omero = omero.model_copy(update={"sudo": sweep.sudo})
        if omero and sweep and sweep.connections:
            store_count = min(omero.stores, sweep.connections // self.get_job_limit(sweep))
            omero = omero.model_copy(update={"stores": store_count})
        return Access(
            out=self.results_dir,
            is_out_fallback=True,
            path_map=tuple((prefix, str(directory)) for prefix, directory in self.server.path_map.items()),
            omero_servers=tuple(self.server.omero_servers.items()),
            options=(("omero", omero),) if omero else (),
        )


def load_config(path: str | Path) -> Config:
    """Read and validate a configuration file, without opening its models or targets.

    Args:
        path: The TOML file. A leading `~` is expanded. Relative paths in the file are resolved against its directory.

    Returns:
        The configuration: `server` holds the [server] section and `sweep` the [[sweep]] sections.

    Raises:
        UsageError: The file is unreadable or invalid. The message names the file, the line and the cause.

    Example:
        config = load_config("~/slidegrade.toml")
        print([sweep.name for sweep in config.sweep])
    """
    return read_settings(Path(path).expanduser(), Config)
