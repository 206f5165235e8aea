"""Reading a client's request, in either format, no further than is needed."""

import base64
import re
from collections.abc import Iterator
from hashlib import sha256
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Raw, Struct

from reinlog.budget.bounds import media_bound
from reinlog.errors import ConfigError
from reinlog.events import Definition, Json, Media, encode
from reinlog.loop.guard import canonical
from reinlog.models.frames import loads, parse_arguments
from reinlog.tools.attachments import prepare

MAX_MESSAGES = 100_000  # as at Anthropic
MAY_HOLD_MEDIA = re.compile(rb'"(image|image_url|document|file)"')
_LARGEST_IMAGE = Media("", "", pixels=2600 * 2600)
_SYSTEM_ROLES = ("system", "developer")
_DATA = re.compile(r"data:([\w/+.-]+);base64,")


class Body(Struct):
    """The long parts stay undecoded."""

    model: Annotated[str, Meta(max_length=1_000)]
    messages: Annotated[list[Raw], Meta(max_length=MAX_MESSAGES)]
    system: Raw = Raw(b"null")
    tools: Raw = Raw(b"null")
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    thinking: Json | None = None
    n: int | None = None
    speed: str | None = None
    service_tier: str | None = None
    mcp_servers: Any = None
    web_search_options: Any = None
    plugins: Any = None
    fallbacks: Any = None
    models: Any = None  # OpenRouter's fallbacks
    modalities: list[str] | None = None
    context_management: Json | None = None


decode_body = msgspec.json.Decoder(Body).decode


class Result(NamedTuple):
    call_id: str
    text: str
    is_error: bool


class Message:
    def __init__(self, raw: Raw) -> None:
        self.fields: Json = loads(bytes(raw))
        self.role = self.fields.get("role")
        self.blocks = _blocks(self.fields.get("content"))

    @property
    def text(self) -> str:
        return "" if self.role == "tool" else _text(self.blocks)

    @property
    def results(self) -> list[Result]:
        if self.role == "tool":
            text = _text(self.blocks)
            return [Result(self.fields.get("tool_call_id", ""), text, text.startswith("Error"))]
        blocks = (block for block in self.blocks if block.get("type") == "tool_result")
        return [Result(b["tool_use_id"], _text(_blocks(b.get("content"))), bool(b.get("is_error"))) for b in blocks]

    @property
    def gist(self) -> int:
        """The same however a client serialises the message again, and wherever it moves its cache marks."""
        functions = ((call.get("id"), call["function"]) for call in self.fields.get("tool_calls") or ())
        calls = [
            {"id": id, "name": f["name"], "input": parse_arguments(f.get("arguments")) or {}} for id, f in functions
        ]
        return hash(
            (gist_of(self.text, calls + [b for b in self.blocks if b.get("type") == "tool_use"]), *self.results)
        )


def gist_of(text: str, calls: list[Json]) -> int:
    return hash((text.strip(), *((call["id"], call["name"], canonical(call["input"])) for call in calls)))


def _blocks(content: Any) -> list[Json]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def _text(blocks: list[Json]) -> str:
    """A file stands as its kind and a hash, so that two different ones still differ."""
    parts = (
        block["text"] if block.get("type") == "text" else f"[{block['type']} {_short_hash(block)}]"
        for block in blocks
        if block.get("type") in ("text", "image", "image_url", "document", "file")
    )
    return "".join(parts)


def _short_hash(block: Json) -> str:
    return sha256(canonical({key: value for key, value in block.items() if key != "cache_control"})).hexdigest()[:12]


def split_system(body: Body) -> tuple[list[Raw], list[Raw]]:
    """The OpenAI format has the system prompt as its first messages."""
    count = 0
    while count < len(body.messages) and _role(body.messages[count]).role in _SYSTEM_ROLES:
        count += 1
    return body.messages[:count], body.messages[count:]


class _Role(Struct):
    role: str = ""


_role = msgspec.json.Decoder(_Role).decode


def last_reply_index(messages: list[Raw]) -> int | None:
    return next((i for i in range(len(messages) - 1, -1, -1) if _role(messages[i]).role == "assistant"), None)


def definition_of(format: str, body: Body, system_messages: list[Raw]) -> Definition:
    parts = [block.get("text", "") for block in _blocks(loads(bytes(body.system)))]
    tools = []
    for tool in loads(bytes(body.tools)) or ():
        if function := tool.get("function"):
            tool = {
                "name": function["name"],
                "description": function.get("description", ""),
                "input_schema": function.get("parameters"),
            }
        tools.append({key: value for key, value in tool.items() if key != "cache_control"})
    return Definition(
        f"{format}:{body.model}", "\n\n".join(parts + [Message(raw).text for raw in system_messages]), tools
    )


def unbounded_part(body: Body, definition: Definition) -> str | None:
    """What in the request has a cost that cannot be known beforehand."""
    own_kinds = ("custom", "bash_", "text_editor_", "computer_", "memory_")  # the client runs these
    for tool in definition.tools:
        if "input_schema" not in tool and not str(tool.get("type")).startswith(own_kinds):
            return f"the provider-side tool {tool.get('type')!r}"
    special = {
        "mcp_servers": body.mcp_servers,
        "web search": body.web_search_options is not None or body.plugins,
        "fallback models": body.fallbacks or body.models,
        "output other than text": set(body.modalities or ()) - {"text"},
        "more than one choice": (body.n or 1) > 1,
        "a dearer speed or service tier": body.speed == "fast" or body.service_tier in ("priority", "fast"),
        "provider-side compaction": b"compact_" in encode(body.context_management),
    }
    return next((name for name, is_used in special.items() if is_used), None)


def media_in(raw: Raw, model: str) -> tuple[int, int]:
    """The bytes that a message's images and documents take, and the most tokens that they can be billed as.

    Raises ConfigError for one that the provider would have to fetch.
    """
    size = tokens = 0
    for kind, source in _media(Message(raw).blocks):
        inline = _DATA.match(url := str(source.get("url") or source.get("file_data") or ""))
        data = source.get("data") if source.get("type") == "base64" else url[inline.end() :] if inline else None
        if data is None and source.get("type") not in ("text", "content"):
            raise ConfigError("a file by URL or id")
        if data:
            ((media, _),) = [(_LARGEST_IMAGE, b"")] if "image" in kind else _documents(base64.b64decode(data))
            size, tokens = size + len(data), tokens + media_bound(media, model)
    return size, tokens


def _documents(data: bytes) -> list[tuple[Media, bytes]]:
    prepared = [part for part in prepare(data) if not isinstance(part, str)]
    return prepared[:1] or [(Media("", "", pages=1, text_bytes=len(data)), b"")]


def _media(blocks: list[Json]) -> Iterator[tuple[str, Json]]:
    for block in blocks:
        if (kind := block.get("type")) == "tool_result":
            yield from _media(_blocks(block.get("content")))
        elif kind in ("image", "document", "image_url", "file"):
            source = block.get("source") or block[kind]
            yield kind, (source := {"url": source} if isinstance(source, str) else source)
            yield from _media(_blocks(source.get("content")))  # a document that is made of blocks
