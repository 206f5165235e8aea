"""What a vector database provides, and where one is."""

import os
from collections.abc import Sequence
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from reinlog.errors import ConfigError


class Vectors(Protocol):
    """Its methods block, and are called from one thread. A collection is made by the first `put`."""

    def put(self, collection: str, rows: Sequence[int], spaces: Sequence[int], vectors: list[list[float]]) -> None: ...

    def remove(self, collection: str, rows: Sequence[int]) -> None: ...

    def nearest(self, collection: str, space: int, vector: list[float], count: int) -> list[int]: ...

    def drop(self, collection: str) -> None: ...

    def close(self) -> None: ...


class Place(NamedTuple):
    product: str
    address: str  # a URL or a folder

    @property
    def is_url(self) -> bool:
        return "://" in self.address

    def __str__(self) -> str:
        return f"{self.product}:{self.address}"


def read_place(setting: str) -> Place:
    product, _, address = setting.partition(":")
    if product not in ("chroma", "qdrant") or not address or address.startswith("//"):
        raise ConfigError(
            "vectors must be sqlite, pgvector, or chroma: or qdrant: with a URL or folder, as in chroma:http://host:8000."
        )
    if "://" not in address:
        return Place(product, os.path.realpath(os.path.expanduser(address)))
    if "@" in address or "?" in address or not address.startswith(("http://", "https://")):  # the store records it
        raise ConfigError(f"vectors: give a plain http or https URL, and any key in {product.upper()}_API_KEY.")
    try:
        urlsplit(address).port  # noqa: B018 - raises if it is no number
    except ValueError as error:
        raise ConfigError(f"vectors: {error}.") from None
    return Place(product, address.rstrip("/"))
