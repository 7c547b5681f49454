"""Service settings. Each is also an environment variable: `data_dir` is `FITWELL_DATA_DIR`."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from app.core.cgroups import get_memory_limit_bytes
from app.core.loopback import is_loopback

MEGABYTE = 1 << 20
_UNESCAPED_AT_PATTERN = re.compile(r"postgres[^/]*://[^:/]*:[^@]*@[^?]*@")
# Approximate resident memory outside a job's limit: the API with a pool process, and each idle job process.
_SERVER_MEMORY_MB, _IDLE_WORKER_MEMORY_MB = 400, 250


def _get_default_job_memory_mb(settings: dict[str, Any]) -> int:
    """Return the cgroup memory available per worker in MB, clamped to the range 200 to 4,096.

    `settings` has the fields validated so far, of which only `workers` is read.
    """
    available_mb = get_memory_limit_bytes() / MEGABYTE - _SERVER_MEMORY_MB
    return int(min(max(available_mb / max(settings["workers"], 1) - _IDLE_WORKER_MEMORY_MB, 200), 4096))


class Settings(BaseSettings):
    """Immutable settings, from keyword arguments or else from `FITWELL_` environment variables."""

    model_config = SettingsConfigDict(
        env_prefix="FITWELL_",
        env_ignore_empty=True,
        frozen=True,
        hide_input_in_errors=True,
        allow_inf_nan=False,
    )

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=0, le=65535)
    workers: int = Field(1, ge=0)
    public_url: str | None = None
    no_auth: bool = False

    data_dir: Path = Path("fitwell-data")
    database_url: SecretStr | None = None
    database_wait_seconds: float = Field(30, ge=0)
    storage_url: str | None = None
    dask_address: str | None = None

    lease_seconds: float = Field(30, gt=0)
    job_seconds: float = Field(6 * 3600, gt=0)
    job_memory_mb: int = Field(default_factory=_get_default_job_memory_mb, gt=0)
    job_nice: int = Field(10, ge=0, le=19)
    max_queued_jobs: int = Field(1000, gt=0)

    max_upload_mb: int = Field(20_000, gt=0)
    max_request_mb: int = Field(64, gt=0)
    max_buffered_mb: int = Field(1024, gt=0)
    max_requests: int = Field(512, gt=0)
    max_waiting_requests: int = Field(2048, gt=0)
    stall_seconds: float = Field(60, gt=0)
    model_cache_mb: int = Field(256, gt=0)

    monitoring_days: int = Field(90, ge=0, le=3650)
    monitoring_flush_seconds: float = Field(5, gt=0, le=3600)

    log_level: Literal["debug", "info", "warning", "error"] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
    log_tracebacks: bool = False

    @property
    def is_local(self) -> bool:
        """Whether `host` and `public_url`, if it is set, are both loopback addresses."""
        public_host = urlsplit(self.public_url or "http://localhost").hostname or ""
        return is_loopback(self.host) and is_loopback(public_host)

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _convert_to_lowercase(cls, value: object) -> object:
        """Return `value` in lower case if it is a string, and otherwise unchanged."""
        return value.lower() if isinstance(value, str) else value

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_service_link(cls, value: object) -> object:
        """Return the default port if `value` is a `tcp://` URL, and otherwise `value`.

        Kubernetes sets FITWELL_PORT to such a URL if a service is named fitwell.
        """
        return cls.model_fields["port"].default if str(value).startswith("tcp://") else value

    @field_validator("public_url")
    @classmethod
    def _validate_public_url(cls, url: str | None) -> str | None:
        """Return `url` without trailing slashes, or None if it is None.

        Raise `ValueError` unless it is an ASCII HTTP(S) URL with no query, fragment, user name or
        percent-encoding.
        """
        if url is None:
            return None
        parsed_url = urlsplit(url)
        has_disallowed_component = (
            parsed_url.query or parsed_url.fragment or parsed_url.username or "%" in url or not url.isascii()
        )
        if (
            parsed_url.scheme not in ("http", "https")
            or not parsed_url.hostname
            or parsed_url.port == 0
            or has_disallowed_component
        ):
            raise ValueError(
                "expected an ASCII http(s) URL without a query, fragment, user name or % escape, "
                "such as https://example.com/fitwell"
            )
        return url.rstrip("/")

    @field_validator("database_url")
    @classmethod
    def _validate_database_url(cls, url: SecretStr | None) -> SecretStr | None:
        """Return `url` if it is None, or a Postgres or file-based SQLite URL.

        Otherwise raise `ValueError`, whose message never includes the password.
        """
        valid_prefixes = ("postgresql://", "postgres://", "postgresql+psycopg://", "sqlite:///")
        url_text = url.get_secret_value() if url else None
        if url_text is None:
            return None
        # Imported lazily: pool processes need no database.
        from sqlalchemy.exc import ArgumentError

        from app.core.database import parse_database_url

        with suppress(ValueError, ArgumentError):  # their messages could include part of the password
            is_supported = url_text.startswith(valid_prefixes) and url_text not in (
                "sqlite:///",
                "sqlite:///:memory:",
            )
            # After an unescaped @, the rest of the password would parse as the host and appear in errors.
            if is_supported and not _UNESCAPED_AT_PATTERN.match(url_text) and parse_database_url(url_text):
                return url
        raise ValueError(
            "expected postgresql://user:password@host:port/name, with %40 for an @ in the password, "
            "or sqlite:///path/to/file"
        )

    @field_validator("storage_url")
    @classmethod
    def _validate_storage_url(cls, url: str | None) -> str | None:
        """Return `url`, made absolute if it is a path. Raise `ValueError` unless a URL is `file` or `s3`."""
        if url is not None and "://" not in url:
            return str(Path(url).resolve())
        if url is not None and not url.startswith(("s3://", "file:///")):
            raise ValueError("expected a directory path, file:///directory or s3://bucket/prefix")
        return url
