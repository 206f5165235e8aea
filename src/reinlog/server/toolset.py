"""The API's tools as reinlog's own: those that are handed out to a worker or a client, and web_fetch."""

from collections.abc import Sequence
from typing import Any

from yarl import URL

from reinlog.events import Json
from reinlog.policy.network import AnyPublicHost, Host, HostSettings
from reinlog.policy.workspace import has_private_name
from reinlog.tools.attachments import Attachment
from reinlog.tools.definition import Assessment, Tool
from reinlog.tools.http import Http

# Under our own names, so that the same rules and hooks cover them wherever they run.
OWN_NAMES = {
    "bash": "Bash",
    "read": "Read",
    "write": "Write",
    "edit": "Edit",
    "glob": "Glob",
    "grep": "Grep",
    "web_fetch": "WebFetch",
}
API_NAMES = {own: name for name, own in OWN_NAMES.items()}

_TEXT, _RANGE = {"type": "string"}, {"type": "array", "items": {"type": "integer"}, "minItems": 2, "maxItems": 2}
# What the SDK's worker takes: a description, the required text parameters, and the optional ones.
_ON_A_WORKER: dict[str, tuple[str, list[str], Json]] = {
    "Bash": ("Run a command in a lasting bash session.", ["command"], {"timeout_ms": {"type": "integer"}}),
    "Read": ("Read a file, or the lines [first, last] of it.", ["file_path"], {"view_range": _RANGE}),
    "Write": ("Create or replace a file.", ["file_path", "content"], {}),
    "Edit": (
        "Replace exact text in a file.",
        ["file_path", "old_string", "new_string"],
        {"replace_all": {"type": "boolean"}},
    ),
    "Glob": ("List the files that match a pattern.", ["pattern"], {"path": _TEXT}),
    "Grep": ("Search files for a regular expression.", ["pattern"], {"path": _TEXT}),
}
WORKER_TOOLS = frozenset(_ON_A_WORKER)


def _runs_elsewhere(**arguments: Any) -> None:
    raise AssertionError("the loop hands these calls out")


class HandedOut(Tool[..., None]):
    is_external = True

    def __init__(self, name: str, description: str, schema: Json, *, read_only: bool = False) -> None:
        super().__init__(_runs_elsewhere, name=name, description=description, schema=schema, read_only=read_only)


class OnAWorker(HandedOut):
    def __init__(self, name: str) -> None:
        description, required, optional = _ON_A_WORKER[name]
        properties = dict.fromkeys(required, _TEXT) | optional
        schema = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        super().__init__(name, description, schema, read_only=name in ("Read", "Glob", "Grep"))

    def assess(self, arguments: Json) -> Assessment:
        effect, path = super().assess(arguments).effect, arguments.get("file_path") or arguments.get("path") or ""
        if has_private_name(path):
            return Assessment(effect, f"{path} is private: tools cannot use .env files or credentials.", refused=True)
        return Assessment(effect, "is handed to a worker")


class WebFetch(Tool[..., object]):
    def __init__(self, hosts: Sequence[Host]) -> None:
        self._http = http = Http(hosts)
        super().__init__(self._fetch, name="WebFetch", read_only=True, timeout=http.timeout, retries=1)

    def assess(self, arguments: Json) -> Assessment:
        return self._http.assess(arguments | {"method": "GET"})

    async def _fetch(self, url: str) -> str | list[str | Attachment]:
        """Fetch a web page, an image or a PDF."""
        return await self._http.request(url)


class _Reachable(Host):
    """Any public host, and the operator's private ones, within the limits that a client has set."""

    def __init__(self, host: Host, allowed: Sequence[Sequence[Host]], blocked: Sequence[Host]) -> None:
        vars(self).update(vars(host))
        self._host, self._allowed, self._blocked = host, allowed, blocked

    def covers(self, url: URL) -> bool:
        name = (url.raw_host or "").rstrip(".")
        is_allowed = all(any(host.names(name) for host in hosts) for hosts in self._allowed)
        return is_allowed and not any(host.names(name) for host in self._blocked) and self._host.covers(url)


def reachable(private: Sequence[str], allowed: Sequence[Sequence[str]] = (), blocked: Sequence[str] = ()) -> list[Host]:
    """A host must be in every one of the `allowed` lists."""

    def hosts(entries: Sequence[str]) -> list[Host]:
        return [Host(entry, HostSettings()) for entry in entries]

    open_to_all = [AnyPublicHost(), *(Host(entry, HostSettings(private=True)) for entry in private)]
    return [_Reachable(host, [*map(hosts, allowed)], hosts(blocked)) for host in open_to_all]
