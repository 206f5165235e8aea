"""Which model, at which address, with which credentials."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from io import StringIO
from itertools import chain
from pathlib import Path
from typing import Literal
from urllib.parse import unquote, urlsplit

from reinlog.checks import read_settings_file
from reinlog.errors import ConfigError
from reinlog.text import CREDENTIAL_NAME, url_secrets

Format = Literal["anthropic", "openai", "local"]

_OWN_URLS = {"anthropic": "https://api.anthropic.com", "openai": "https://api.openai.com/v1"}
_ROUTES = {"anthropic": "/messages", "openai": "/chat/completions"}
_KEY_VARIABLES = {"anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "openai": ("OPENAI_API_KEY",)}
_OTHER_SECRETS = (
    *("REINLOG_API_KEY", "REINLOG_WEBHOOK_SECRET", "TEMPORAL_API_KEY"),
    *("CHROMA_API_KEY", "QDRANT_API_KEY", "PGPASSWORD", "HF_TOKEN"),
)
_URLS_WITH_SECRETS = ("REINLOG_STORE", "REINLOG_RECORDS", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def split_model(model: str) -> tuple[Format, str]:
    prefix, _, name = model.strip().partition(":")
    if prefix not in ("anthropic", "openai", "local"):
        prefix, name = "anthropic", model.strip()
    if not name:
        raise ConfigError(f"model: {model!r} names no model. Use claude-sonnet-5-6, openai:NAME or local:HF_REPO.")
    return prefix, name  # type: ignore[return-value]


def read_environment() -> Mapping[str, str]:
    """The environment over ./.env. The file is not loaded into the process, where tools would inherit it."""
    if not os.path.isfile(".env"):
        return os.environ
    from dotenv import dotenv_values

    saved = dotenv_values(stream=StringIO(read_settings_file(Path(".env"))))
    return {name: value for source in (saved, os.environ) for name, value in source.items() if value}


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    """Those of every service that reinlog can use, whether or not this agent does."""
    names = [*chain(*_KEY_VARIABLES.values()), *_OTHER_SECRETS]
    found = [environment.get(name, "").strip() for name in names]
    found += [secret for name in _URLS_WITH_SECRETS for secret in url_secrets(environment.get(name, ""))]
    headers = ",".join(environment.get(f"OTEL_EXPORTER_OTLP_{kind}HEADERS", "") for kind in ("", "TRACES_"))
    pairs = (unquote(header).partition("=") for header in headers.split(","))
    return found + [value.strip().rpartition(" ")[2] for name, _, value in pairs if CREDENTIAL_NAME.search(name)]


@dataclass(frozen=True)
class Endpoint:
    format: Format
    url: str = field(repr=False)
    shown_url: str
    is_own_host: bool
    headers: dict[str, str] = field(repr=False)
    secrets: list[str] = field(repr=False)
    key_source: str | None  # None when there are no credentials
    url_source: str

    def require_key(self) -> None:
        if self.key_source is None:
            variable = _KEY_VARIABLES[self.format][0]
            other = "Or use a local: model, which needs none." if self.is_own_host else "If it needs none, any will do."
            raise ConfigError(
                f"No API key for {self.shown_url}. Set {variable} in the environment or .env, or pass api_key=. {other}"
            )


def resolve_endpoint(
    format: Format,
    base_url: str | None,
    api_key: str | None,
    headers: Mapping[str, str],
    environment: Mapping[str, str],
    route: str = "",
) -> Endpoint:
    url_variable = f"{format.upper()}_BASE_URL"
    url_source = "base_url" if base_url else url_variable
    try:
        parts = urlsplit((base_url or environment.get(url_variable) or _OWN_URLS[format]).strip())
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise ConfigError(f"{url_source} must be a URL such as https://gateway.example/v1.") from None
    path, route = parts.path.rstrip("/"), route or _ROUTES[format]
    if not path.endswith(route):
        versioned = path.endswith("/v1") if format == "anthropic" else re.search(r"/v\d\w*(/|$)", path)
        path += ("" if versioned else "/v1") + route
    shown = parts._replace(netloc=parts.netloc.rpartition("@")[2], path=path, query="", fragment="")
    is_own_host = parts.hostname == urlsplit(_OWN_URLS[format]).hostname

    sources = {"api_key": api_key} | {name: environment.get(name) for name in _KEY_VARIABLES[format]}
    key_source, key = next(((name, value.strip()) for name, value in sources.items() if value), (None, ""))
    sent = _headers(format, key, is_own_host)
    secrets = [key, *url_secrets(parts.geturl())]
    if parts.password:
        from base64 import b64encode

        login = b64encode(unquote(f"{parts.username}:{parts.password}").encode()).decode()
        sent["authorization"] = f"Basic {login}"
        secrets.append(login)
        key_source = key_source or url_source
    for name, value in headers.items():
        sent[name.lower()] = value
        if CREDENTIAL_NAME.search(name):
            secrets.append(value.rpartition(" ")[2])
            key_source = key_source or "headers"
    for name, value in sent.items():
        if _CONTROL.search(name + value):
            raise ConfigError(f"The {name!r} header has a line break or control character. Check the key and headers.")
    url = shown._replace(query=parts.query).geturl()
    return Endpoint(format, url, shown.geturl(), is_own_host, sent, secrets, key_source, url_source)


def _headers(format: Format, key: str, is_own_host: bool) -> dict[str, str]:
    headers = {"content-type": "application/json", "user-agent": "reinlog"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    if format == "anthropic":
        headers["anthropic-version"] = "2026-10-21" if is_own_host else "2023-06-01"
        if key and not is_own_host:
            headers["x-api-key"] = key
    return headers
