"""What the operator has set. Nothing that an API client sends can change these."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from reinlog.events import Json
from reinlog.journal.location import Url, locate


@dataclass
class Options:
    files: Sequence[Path] = ()
    defaults: Path | None = None  # settings for the agents that clients create
    overrides: Json = field(default_factory=dict)  # from flags, for every agent
    store: str | None = field(default=None, repr=False)
    records: str | None = field(default=None, repr=False)  # for agents, schedules and keys, if not the store
    temporal: str | None = None
    workspaces: Path | None = None
    allowed_hosts: Sequence[str] = ()  # private ones that clients' agents may reach
    max_runs: int = 100
    drain_seconds: float = 30
    webhook_url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    webhook_secret: str | None = field(default=None, repr=False)
    temporal_key: str | None = field(default=None, repr=False)

    @property
    def secrets(self) -> list[str]:
        passwords = records.secrets if isinstance(records := locate(self.records), Url) else []
        return [secret for secret in (self.api_key, self.webhook_secret, self.temporal_key, *passwords) if secret]
