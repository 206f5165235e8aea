"""A Memory's settings, checked."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reinlog.budget.given import DEFAULT_CAP, read_cap, read_prices
from reinlog.budget.money import Dollars
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.journal.location import Url, locate
from reinlog.memory.shelf.values import EMBEDDED, PGVECTOR
from reinlog.memory.vectors.protocol import read_place
from reinlog.models.endpoint import read_environment, resolve_endpoint

if TYPE_CHECKING:
    from reinlog.memory.embedding.base import Embedder

AUTO, NO_EMBEDDER = "auto", "none"
DEFAULT_EMBEDDER = "local:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Options:
    patience = 10.0  # seconds that a run waits for an embedder before it goes on without

    def __init__(
        self,
        store: str | os.PathLike[str] | None,
        embedder: str | None,
        vectors: str,
        endpoint: dict[str, Any],
        prices: object,
        cap: Dollars | None,
    ) -> None:
        if not isinstance(store or "", (str, os.PathLike)):
            raise ConfigError("store must be a path or a URL.")
        self.location = location = locate(store)
        self.embedder: str = convert_setting("embedder", NO_EMBEDDER if embedder is None else embedder, str)
        kind, _, name = self.embedder.partition(":")
        if self.embedder not in (AUTO, NO_EMBEDDER) and not (kind in ("local", "openai") and name):
            raise ConfigError(f"embedder must be local:HF_REPO, openai:NAME or none, not {embedder!r}.")
        place = None if convert_setting("vectors", vectors, str) in (AUTO, EMBEDDED, PGVECTOR) else read_place(vectors)
        if vectors == PGVECTOR and not isinstance(location, Url):
            raise ConfigError("vectors: pgvector needs a postgresql:// store.")
        self.vectors = str(place or vectors)
        self.paths = [] if isinstance(location, Url) else [location]  # kept from tools
        self.paths += [Path(place.address)] if place and not place.is_url else []
        self.secrets = location.secrets if isinstance(location, Url) else []
        self.cap, self.is_users_cap = read_cap("max_budget_usd", cap), cap is not None and cap is not DEFAULT_CAP
        if isinstance(prices, dict):  # an embedding has no output to price
            prices = {
                model: {"output": 0} | price if isinstance(price, dict) else price for model, price in prices.items()
            }
        self._prices = read_prices(prices)
        if kind == "openai":
            base_url, api_key = (convert_setting(key, endpoint[key], str | None) for key in ("base_url", "api_key"))
            headers = convert_setting("headers", endpoint["headers"] or {}, dict[str, str])
            self._endpoint = resolve_endpoint("openai", base_url, api_key, headers, read_environment(), "/embeddings")
            self.secrets = [*self.secrets, *self._endpoint.secrets]
        elif unused := [key for key, value in endpoint.items() if value]:
            raise ConfigError(f"{unused[0]} has no effect without an embedder such as openai:text-embedding-3-small.")

    def make_embedder(self, setting: str) -> "Embedder":
        kind, _, name = setting.partition(":")
        if kind == "local":
            from reinlog.memory.embedding.local import LocalEmbedder

            return LocalEmbedder(name)
        from reinlog.memory.embedding.remote import RemoteEmbedder

        return RemoteEmbedder(name, self._endpoint, self._prices)
