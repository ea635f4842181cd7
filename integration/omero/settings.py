"""Connection settings for one OMERO server. Importable without omero-py."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, SecretStr, model_validator

from integration.formats.toml_file import SettingsPath
from integration.omero.address import DEFAULT_PORT, split_server


class OmeroSettings(BaseModel):
    """Address, credentials and options. The credentials are sent only to `host` and `port`."""

    model_config = ConfigDict(frozen=True, extra="forbid", hide_input_in_errors=True)

    host: str  # may be given as HOST:PORT
    port: int = Field(DEFAULT_PORT, ge=1, le=65535)
    user: str | None = None
    password: SecretStr | None = None
    password_file: SettingsPath | None = None
    session_key: SecretStr | None = None  # an existing session, which is joined and never closed
    ca_file: SettingsPath | None = (
        None  # without it, the connection is encrypted but the server is not verified
    )
    check_host_name: bool = True
    stores: int = Field(4, ge=1, le=16)  # number of concurrent RawPixelsStores for each image
    sudo: bool = False  # act as each image's owner
    web_url: str | None = Field(None, pattern=r"^https?://[^\s@]+$")  # of OMERO.web, for links
    qupath_text: bool = False  # name shapes as QuPath's OMERO extension does, so that it shows their class

    @model_validator(mode="before")
    @classmethod
    def _split_host(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or not isinstance(fields.get("host"), str):
            return fields
        host, port = split_server(fields["host"])
        if port and fields.get("port", port) != port:
            raise ValueError("`host` and `port` name different ports")
        return {**fields, "host": host, **({"port": port} if port else {})}

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if self.password and self.password_file:
            raise ValueError("give `password` or `password_file`, not both")
        if (self.password or self.password_file) and not self.user:
            raise ValueError("a password needs a `user`")
        return self

    @property
    def server(self) -> str:
        """HOST, or HOST:PORT if the port is not the default."""
        return self.host if self.port == DEFAULT_PORT else f"{self.host}:{self.port}"

    @property
    def has_login(self) -> bool:
        return bool(self.password or self.password_file or self.session_key)

    def matches_server(self, host: str, port: int | None) -> bool:
        """Return whether these settings apply to `host` and `port`. A `port` of None matches any port."""
        return self.host == host and port in (None, self.port)

    def with_session_key(self, session_key: str) -> Self:
        """Return a copy that joins `session_key`, with no other credentials and no sudo."""
        cleared_fields = {"user": None, "password": None, "password_file": None, "sudo": False}
        return self.model_copy(update={**cleared_fields, "session_key": SecretStr(session_key)})
