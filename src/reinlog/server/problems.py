"""What a request can fail with, beside ConfigError for one that is wrong."""

from reinlog.errors import ConfigError, ReinlogError
from reinlog.events import Json


class Refused(ReinlogError):
    def __init__(self, status: int, message: str, details: Json | None = None) -> None:
        super().__init__(message)
        self.status, self.details = status, details


class Overlap(Refused):
    def __init__(self) -> None:
        super().__init__(409, "The deployment's last run is still going, and runs do not overlap.")


def unsupported(what: str, instead: str = "") -> ConfigError:
    return ConfigError(f"{what} is not supported by this server. {instead}".strip())
