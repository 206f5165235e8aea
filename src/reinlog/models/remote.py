"""A model behind an HTTP endpoint."""

import re
from collections.abc import Mapping
from contextlib import suppress

import aiohttp

from reinlog.budget.ledger import MIN_MAX_TOKENS
from reinlog.budget.prices import OwnPrice, find_tariff
from reinlog.errors import ConfigError
from reinlog.models.anthropic import AnthropicAssembler, AnthropicWire
from reinlog.models.base import Attempt, Model, Reply, Request, Sampling
from reinlog.models.claude import check_sampling
from reinlog.models.endpoint import Endpoint
from reinlog.models.exchange import Exchange
from reinlog.models.faults import ModelFault
from reinlog.models.frames import UNREADABLE, Assembler, loads
from reinlog.models.openai import OpenAIWire
from reinlog.models.openai_reply import OpenAIAssembler
from reinlog.models.transport import Transport

_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")
_OUTPUT_TOO_HIGH = re.compile(r"max_(completion_)?tokens.*(>|too large|at most|less than|range|exceed|maximum)", re.I)


class RemoteModel(Model):
    def __init__(self, name: str, endpoint: Endpoint, sampling: Sampling, prices: Mapping[str, OwnPrice]) -> None:
        self.id, self.name = f"{endpoint.format}:{name}", name
        self.endpoint = endpoint
        self._transport = Transport(endpoint.url, endpoint.headers)
        self._exchange = Exchange(name, endpoint, self._transport)
        self._can_count = True
        check_sampling(name, sampling, own_host=endpoint.is_own_host)
        self._assembler: type[Assembler]
        if endpoint.format == "anthropic":
            if endpoint.is_own_host and not name.startswith("claude"):
                raise ConfigError(
                    f"model: {name!r} is not a Claude model's full name, such as claude-sonnet-5-6. For another, "
                    f"write openai:{name} or local:{name}, or set base_url to a gateway that serves it."
                )
            self.wire, self._assembler = AnthropicWire(name, sampling), AnthropicAssembler
            self.least_output = sampling.thinking if isinstance(sampling.thinking, int) else 0
        else:
            if sampling.thinking is not None:
                raise ConfigError("thinking: the OpenAI format has no such setting. Set effort instead.")
            new_limit_name = endpoint.is_own_host or bool(_REASONING_MODEL.match(name))
            self.wire, self._assembler = OpenAIWire(name, sampling, new_limit_name=new_limit_name), OpenAIAssembler
        self.tariff = find_tariff(name, endpoint.shown_url, prices)

    async def prepare(self) -> None:
        self.endpoint.require_key()

    async def complete(self, attempt: Attempt) -> Reply:
        assembler = self._assembler(attempt.on_text)
        body = self.wire.body(attempt.request, attempt.max_tokens)
        try:
            return await self._exchange.ask(body, assembler, attempt.idle_seconds)
        except BaseException as fault:
            with suppress(*UNREADABLE):
                attempt.usage, attempt.usage_is_final = assembler.reported()
            if isinstance(fault, ModelFault) and self._adapt(fault, body[-200:], attempt.max_tokens):
                fault.kind = "adapted"
            raise

    def _adapt(self, fault: ModelFault, sent: bytes, max_tokens: int) -> bool:
        """Learn from a refusal how this endpoint wants to be asked. Each change goes one way, so retries end."""
        wire, message = self.wire, fault.message
        if fault.lost or fault.status not in (400, 422):
            return False
        if isinstance(wire, OpenAIWire):
            if "stream_options" in message and b"stream_options" in sent:
                wire.asks_for_usage = False
                return True
            if "max_completion_tokens" in message and b'"max_tokens"' in sent:
                wire.limit_name = b"max_completion_tokens"
                return True
        # A small window overflows through max_tokens alone, and then compacting would not help.
        too_high = max_tokens > fault.window // 2 > 0 if fault.kind == "overflow" else _OUTPUT_TOO_HIGH.search(message)
        if too_high and max_tokens // 2 >= MIN_MAX_TOKENS + self.least_output:
            self.output_limit = max_tokens // 2
            return True
        return False

    async def count_tokens(self, request: Request) -> int | None:
        if self._can_count and isinstance(self.wire, AnthropicWire):
            url = self._transport.url.joinpath("count_tokens").with_query(self._transport.url.query)
            with suppress(aiohttp.ClientError, OSError, *UNREADABLE):
                async with await self._transport.post(url, self.wire.count_body(request), 30) as response:
                    self._can_count = response.status not in (404, 405, 501)
                    return int(loads(await response.read())["input_tokens"]) or None
        return None

    async def close(self) -> None:
        await self._transport.close()
