"""An OpenAI-compatible /embeddings endpoint."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from reinlog.budget.meter import Meter
from reinlog.budget.prices import OwnPrice, find_tariff
from reinlog.errors import EmbeddingError
from reinlog.events import encode
from reinlog.memory.arrays import Floats, to_unit_vector
from reinlog.memory.embedding.base import Embedder
from reinlog.models.backoff import Backoff
from reinlog.models.endpoint import Endpoint
from reinlog.models.exchange import Exchange
from reinlog.models.faults import ModelFault, fault_from_error
from reinlog.models.frames import MAX_BODY_BYTES, loads
from reinlog.models.transport import Transport
from reinlog.text import Redactor

# A token is at least a byte, and OpenAI takes 8,192 tokens a text and 300,000 a request. Gateways take fewer texts.
_TEXT_BYTES, _BATCH_BYTES, _BATCH_TEXTS = 8_000, 200_000, 96
_TOKENS_AROUND_A_TEXT = 8
_RETRY_SECONDS, _IDLE_SECONDS = 60, 60


class _Answer(NamedTuple):
    vectors: Floats
    tokens: int | None


class _Reader:
    closed = False

    def __init__(self, expected: int) -> None:
        self._expected, self._body = expected, bytearray()

    def feed(self, chunk: bytes) -> None:
        self._body += chunk
        if len(self._body) > MAX_BODY_BYTES:
            raise ModelFault("fatal", f"The reply is larger than {MAX_BODY_BYTES >> 20} MB.", lost=True)

    def finish(self) -> _Answer:
        reply = loads(bytes(self._body))
        if reply.get("error"):
            raise fault_from_error(reply)
        if len(data := sorted(reply["data"], key=lambda entry: entry.get("index") or 0)) != self._expected:
            raise ModelFault("fatal", f"{len(data)} vectors came back for {self._expected} texts.", lost=True)
        usage = reply.get("usage") or {}
        tokens = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0)
        return _Answer(to_unit_vector([entry["embedding"] for entry in data], axes=2), tokens if tokens > 0 else None)


class RemoteEmbedder(Embedder):
    def __init__(self, name: str, endpoint: Endpoint, prices: Mapping[str, OwnPrice]) -> None:
        super().__init__()
        self.name, self._endpoint = name, endpoint
        self._transport = Transport(endpoint.url, endpoint.headers)
        self._exchange = Exchange(name, endpoint, self._transport)
        self.tariff = find_tariff(name, endpoint.shown_url, prices)
        if self.tariff.now() is None:  # a gateway that serves OpenAI's model
            self.tariff = find_tariff(name, "https://api.openai.com/v1")

    async def prepare(self) -> None:
        self._endpoint.require_key()

    async def embed(self, texts: Sequence[str], meter: Meter) -> Floats:
        await self.prepare()
        return np.concatenate([await self._embed_batch(batch, meter) for batch in _batches(texts)])

    async def _embed_batch(self, texts: list[str], meter: Meter) -> Floats:
        body, backoff = encode({"model": self.name, "input": texts}), Backoff(_RETRY_SECONDS, _IDLE_SECONDS)
        bound = sum(len(text.encode()) + _TOKENS_AROUND_A_TEXT for text in texts)
        while True:
            hold = await meter.hold(self.name, self.tariff.now(), bound)
            try:
                answer = await self._exchange.ask(body, _Reader(len(texts)), backoff.idle_seconds)
            except ModelFault as fault:
                await meter.settle(hold, None if fault.lost else 0)
                if (wait := backoff.wait_after(fault)) is None:
                    raise EmbeddingError(Redactor(self._endpoint.secrets)(f"Cannot embed: {fault.message}")) from None
                await asyncio.sleep(wait)
            else:
                await meter.settle(hold, answer.tokens)
                return answer.vectors

    async def close(self) -> None:
        await self._transport.close()


def _batches(texts: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for text in texts:
        clipped = text.encode()[:_TEXT_BYTES]
        if len(batch) == _BATCH_TEXTS or size + len(clipped) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(clipped.decode(errors="ignore"))
        size += len(clipped)
    yield batch
