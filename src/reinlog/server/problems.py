"""What a request can fail with, beside ConfigError for one that is wrong."""

from reinlog.errors import ConfigError, ReinlogError
from reinlog.events import Json


class Refused(ReinlogError):
    def __init__(self, status: int, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.status, self.details = status, details


def unsupported(what: str, instead: str = "") -> ConfigError:
    return ConfigError(f"{what} is not supported by this server. {instead}".strip())
