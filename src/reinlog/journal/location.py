"""Where a store is: a file, or a server whose password is never shown or stored."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from reinlog.errors import ConfigError

DEFAULT_FOLDER = ".reinlog"
_SCHEMES = ("postgresql", "postgres", "redis", "rediss")
_WITH_PASSWORD: dict[str, "Url"] = {}  # by their text without it, which is how one store names another


class Url:
    def __init__(self, text: str) -> None:
        try:
            parts = urlsplit(text)
            if "@" in parts.path or parts.fragment or parts.netloc.count("@") > 1:
                raise ValueError
        except ValueError:
            raise ConfigError("store: this is not a valid URL. Percent-encode any @ / # ? [ in its password.") from None
        self.with_password, self.is_redis = text, parts.scheme.startswith("redis")
        in_query = (pair.partition("=") for pair in parts.query.split("&"))
        given = filter(None, [parts.password, *(value for name, _, value in in_query if name.endswith("password"))])
        self.secrets = [form for password in given for form in (password, unquote(password))]
        host = re.sub(":[^@]*@", "@", parts.netloc).removeprefix("@")
        query = "&".join(pair for pair in parts.query.split("&") if not pair.partition("=")[0].endswith("password"))
        self._shown = f"{parts.scheme}://{host}{parts.path}{'?' * bool(query)}{query}"

    def __repr__(self) -> str:
        return self._shown


def locate(location: str | os.PathLike[str] | None) -> Path | Url:
    """A path or URL; else REINLOG_STORE; else ./.reinlog/."""
    text = os.fspath(location or os.environ.get("REINLOG_STORE") or DEFAULT_FOLDER + "/")
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme in _SCHEMES:
        if (url := Url(text)).secrets:
            _WITH_PASSWORD[str(url)] = url
        return url
    if is_url and scheme != "sqlite":
        # The rest of the URL may hold a password.
        raise ConfigError(f"store: {scheme}:// is not supported. Give a path, or a sqlite, postgresql or redis URL.")
    path = Path(rest.removeprefix("/") if is_url else text).expanduser()
    with suppress(OSError):  # an unreachable path gets its message when the store is opened
        if text.endswith("/") or path.is_dir():
            path /= "journal.db"
    return Path(os.path.realpath(path))


def locate_linked(name: str) -> Path | Url:
    """A store that another names, with the password that this process was given for it."""
    return _WITH_PASSWORD.get(name) or locate(name)


def shown(location: object) -> str:
    return str(Url(location) if isinstance(location, str) and "://" in location else location)
