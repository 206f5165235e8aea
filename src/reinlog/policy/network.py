"""Which hosts the `Http` tool may reach."""

import socket
from collections.abc import Sequence
from ipaddress import IPv6Address, ip_address, ip_network
from typing import Any, Literal

from aiohttp import ThreadedResolver
from aiohttp.abc import AbstractResolver, ResolveResult
from msgspec import Struct
from yarl import URL

from reinlog.errors import ConfigError, ToolError

Method = Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_NAT64 = ip_network("64:ff9b::/96")


class HostSettings(Struct, forbid_unknown_fields=True):
    methods: tuple[Method, ...] = ("GET", "HEAD")
    headers: dict[str, str] = {}
    private: bool = False


def is_public(text: str) -> bool:
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv6Address):  # these carry an IPv4 address inside
        inner = ip_address(address.packed[-4:]) if address in _NAT64 else address.ipv4_mapped or address.sixtofour
        address = inner or address
    return address.is_global and not address.is_multicast


def _is_address(host: str) -> bool:
    return ":" in host or host.replace(".", "").isdigit()


class Host:
    """An entry of `http_hosts`: [scheme://]name[:port], where the name may start with `*.`."""

    def __init__(self, entry: str, settings: HostSettings) -> None:
        self.entry, self.settings = entry, settings
        scheme, _, rest = entry.rpartition("://")
        self._is_wildcard = rest.startswith("*.")
        try:
            url = URL(f"{scheme or 'any'}://{rest.removeprefix('*.')}")
            if (
                not url.raw_host
                or "*" in url.raw_host
                or url.path_qs != "/"
                or url.user
                or scheme not in ("", "http", "https")
            ):
                raise ValueError
        except ValueError:
            raise ConfigError(
                "http_hosts: write each as api.example.com, *.example.com or http://127.0.0.1:8080."
            ) from None
        self._name, self._port = url.raw_host.rstrip("."), url.explicit_port
        # Writing an address, or localhost, is naming it.
        self.may_be_private = settings.private or _is_address(self._name) or self._name == "localhost"
        # Credentials cross the internet unencrypted only if the entry says so.
        self._schemes = (
            [scheme] if scheme else ["https"] if settings.headers and not self.may_be_private else ["http", "https"]
        )

    def names(self, name: str) -> bool:
        return name.endswith(f".{self._name}") and not _is_address(name) if self._is_wildcard else name == self._name

    def covers(self, url: URL) -> bool:
        return (
            self.names((url.raw_host or "").rstrip("."))
            and url.scheme in self._schemes
            and (url.port == self._port if self._port else url.is_default_port())
        )

    @property
    def specificity(self) -> tuple[bool, int]:
        return not self._is_wildcard, len(self.entry)


class AnyPublicHost(Host):
    def __init__(self) -> None:
        super().__init__("*.a", HostSettings())
        self.entry = "any public host"

    def covers(self, url: URL) -> bool:
        name = (url.raw_host or "").rstrip(".")
        try:  # an address goes past the resolver, so it is checked here
            return bool(name) and url.scheme in self._schemes and (not _is_address(name) or is_public(name))
        except ValueError:
            return False


def find_host(hosts: Sequence[Host], url: URL, method: str) -> Host:
    """Raises ToolError unless the request is allowed."""
    covering = [host for host in hosts if url.user is None and url.password is None and host.covers(url)]
    if not covering:
        origin = f"{url.scheme}://{url.raw_authority}" if url.host else repr(str(url))
        raise ToolError(f"{origin} is not among the named hosts: {', '.join(host.entry for host in hosts[:20])}.")
    host = max(covering, key=lambda host: host.specificity)
    if method not in host.settings.methods:
        raise ToolError(f"{host.entry} allows only {', '.join(host.settings.methods)}.")
    return host


class CheckingResolver(AbstractResolver):
    """Checks the very addresses that the connection will use, so a name cannot change its answer in between."""

    def __init__(self, *, allow_private: bool) -> None:
        self._allow_private = allow_private

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await look_up(host, port, family)
        for result in results:
            if not self._allow_private and not is_public(result["host"]):
                raise ToolError(f"{host} resolves to the private address {result['host']}, and is not marked private.")
        return results

    async def close(self) -> None:
        pass


async def look_up(host: str, port: int, family: Any) -> list[ResolveResult]:
    return await ThreadedResolver().resolve(host, port, family)
