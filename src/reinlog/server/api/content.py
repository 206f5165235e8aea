"""Content blocks and budgets, in both directions."""

import asyncio
import base64
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from reinlog.budget.money import to_pico
from reinlog.checks import convert_setting
from reinlog.errors import ConfigError
from reinlog.events import Bill, Json, Media
from reinlog.server.problems import unsupported
from reinlog.server.records import new_id
from reinlog.server.sessions import Delivery
from reinlog.tools.attachments import Attachment, Prepared, prepare

_PICO_PER_CENT = 10**10
_DECODERS = ThreadPoolExecutor(1, thread_name_prefix="reinlog-files")  # a small image can unpack to hundreds of MB


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _Text(_Strict, tag="text"):
    text: str


class _Image(_Strict, tag="image"):
    source: Json


class _Document(_Strict, tag="document"):
    source: Json
    title: str | None = None
    context: str | None = None


class _SearchResult(_Strict, tag="search_result"):
    source: str
    title: str
    content: list[_Text]
    citations: Any = None


Blocks = Annotated[list[_Text | _Image | _Document | _SearchResult], Meta(max_length=200)]


class Message(_Strict, tag="user.message"):
    content: Blocks


class _Amount(_Strict):
    amount: Annotated[str, Meta(pattern=r"^[0-9]{1,12}\Z")]  # whole cents
    currency: Literal["USD"]


class Budget(_Strict):
    type: Literal["limit"]
    max_list_cost: _Amount

    @property
    def dollars(self) -> Decimal:
        return Decimal(f"{self.max_list_cost.amount}e-2")


async def read_blocks(blocks: Blocks) -> list[Prepared]:
    parts: list[Prepared] = []
    for block in blocks:
        if isinstance(block, _Text):
            parts.append(block.text)
        elif isinstance(block, _SearchResult):
            parts.append("\n".join([f"{block.title} ({block.source})", *(one.text for one in block.content)]))
        else:
            title, context = (block.title, block.context) if isinstance(block, _Document) else ("image", None)
            file = Attachment(_data_of(block.source), title or "document")
            parts += [context] if context else []
            parts += await asyncio.get_running_loop().run_in_executor(_DECODERS, prepare, file)
    return parts


def _data_of(source: Json) -> bytes:
    if (kind := source.get("type")) not in ("base64", "text"):
        raise unsupported(f"A source of type {kind!r:.40}", "Send its content as base64.")
    try:
        return source["data"].encode() if kind == "text" else base64.b64decode(source["data"], validate=True)
    except (KeyError, AttributeError, TypeError, ValueError):
        raise ConfigError(f"A source of type {kind} needs its data as {kind}.") from None


async def first_delivery(events: Sequence[Json]) -> Delivery:
    delivery = Delivery()
    for event in events:
        if event.get("type") != "user.message":
            raise unsupported(f"An initial event of type {event.get('type')!r:.40}")
        message: Message = convert_setting("initial_events", event, Message)
        delivery.add_message(await read_blocks(message.content), new_id("sevt"))
    return delivery


def blocks_view(text: str, media: Sequence[Media] = ()) -> list[Json]:
    """A file is named by its hash, and not sent back."""
    kinds = ["image" if one.media_type.startswith("image/") else "document" for one in media]
    files = [
        {"type": kind, "source": {"type": "file", "file_id": f"sha256_{one.blob}"}}
        for kind, one in zip(kinds, media, strict=True)
    ]
    return [*files, *[{"type": "text", "text": text}] * bool(text)]


def _cents(dollars: Decimal) -> Json:
    return {"amount": str(-(-to_pico(dollars) // _PICO_PER_CENT)), "currency": "USD"}


def budget_view(dollars: Decimal | None) -> Json | None:
    return None if dollars is None else {"type": "limit", "max_list_cost": _cents(dollars)}


def usage_view(bill: Bill, active_ms: int) -> Json:
    usage = bill.usage
    return {
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation": {
            "ephemeral_5m_input_tokens": usage.cache_write,
            "ephemeral_1h_input_tokens": usage.cache_write_1h,
        },
        "list_cost": None if bill.unpriced_tokens else _cents(bill.cost_usd),
        "active_seconds": active_ms / 1000,
    }
