"""Anthropic's Messages format."""

from collections.abc import Sequence
from typing import Any

from reinlog.events import Definition, Json, Usage, encode
from reinlog.models.base import OnText, Origin, Reply, Request, ResultPart, Sampling, UserPart, join_messages
from reinlog.models.faults import fault_from_error
from reinlog.models.frames import Assembler, count, parse_arguments

_EPHEMERAL = {"type": "ephemeral"}
_US_ONLY_PERCENT = 10
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_PORTABLE_FIELDS = {"text": ("type", "text"), "tool_use": ("type", "id", "name", "input")}
_APPENDED_FIELD = {"text_delta": "text", "input_json_delta": "partial_json", "thinking_delta": "thinking"}


class AnthropicWire:
    def __init__(self, model: str, sampling: Sampling) -> None:
        self._fixed: Json = {"model": model}
        if isinstance(sampling.thinking, int):
            self._fixed["thinking"] = {"type": "enabled", "budget_tokens": sampling.thinking}
        elif sampling.thinking:
            self._fixed["thinking"] = {"type": sampling.thinking}
        if sampling.effort:
            self._fixed["output_config"] = {"effort": sampling.effort}
        self._temperature = b"" if sampling.temperature is None else b',"temperature":%b' % encode(sampling.temperature)

    def head(self, definition: Definition) -> bytes:
        fields = dict(self._fixed)
        # A mark of their own lets new sessions and generations reuse the cached tools and system prompt.
        if definition.tools:
            fields["tools"] = list(definition.tools)
        if definition.system:
            fields["system"] = [{"type": "text", "text": definition.system, "cache_control": _EPHEMERAL}]
        elif definition.tools:
            fields["tools"][-1] = definition.tools[-1] | {"cache_control": _EPHEMERAL}
        return encode(fields)[:-1] + b',"messages":['

    def user(self, results: Sequence[ResultPart], parts: Sequence[UserPart]) -> list[bytes]:
        return [encode({"role": "user", "content": [*map(_result, results), *map(_block, parts)]})]

    def assistant(self, content: list[Json], extra: Json, origin: Origin) -> bytes | None:
        if origin == "foreign":
            content = [{key: b[key] for key in _PORTABLE_FIELDS[b["type"]]} for b in content if _is_portable(b)]
        elif origin == "stale":
            content = [block for block in content if block.get("type") not in _THINKING_BLOCKS]
        return encode({"role": "assistant", "content": content}) if content else None

    def body(self, request: Request, max_tokens: int) -> bytes:
        choice = b',"tool_choice":{"type":"none"}' if request.forbid_tools else b""
        tail = b'],"max_tokens":%d,"stream":true%b%b}' % (max_tokens, self._temperature, choice)
        return b"".join((request.head, join_messages(request, mark=True), tail))

    def count_body(self, request: Request) -> bytes:
        return b"".join((request.head, join_messages(request, mark=False), b"]}"))


def _is_portable(block: Json) -> bool:
    return block.get("type") in _PORTABLE_FIELDS


def _result(result: ResultPart) -> Json:
    content = [_block(result.text), *map(_block, result.media)] if result.media else result.text
    block: Json = {"type": "tool_result", "tool_use_id": result.call_id, "content": content}
    if result.is_error:
        block["is_error"] = True
    return block


def _block(part: UserPart) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    media = part.media
    inline = {"type": "base64", "media_type": media.media_type, "data": part.base64}
    kind = "document" if media.media_type == "application/pdf" else "image"
    return {"type": kind, "source": {"type": "url", "url": media.url} if media.url else inline}


class AnthropicAssembler(Assembler):
    def __init__(self, on_text: OnText) -> None:
        super().__init__(on_text)
        self._message: Json = {}
        self._usage: Json = {}
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = {}

    def event(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                delta = event["delta"]
                if field := _APPENDED_FIELD.get(delta["type"]):
                    piece = delta[field]
                    self._pieces.setdefault((event["index"], field), []).append(piece)
                    if field == "text":
                        self.on_text(piece)
                else:
                    self._other_delta(self._blocks[event["index"]], delta)
            case "content_block_start":
                self._start_block(event["index"], event["content_block"])
            case "message_start":
                self._update(event["message"], event["message"].get("usage"))
            case "message_delta":
                self._update(event["delta"], event.get("usage"))
            case "message_stop":
                self.closed = True
            case _ if event.get("error"):
                raise fault_from_error(event)

    def _start_block(self, index: int, block: Json) -> None:
        self.token_arrived()
        self._blocks[index] = block
        if block.get("type") == "text" and block.get("text"):
            self.on_text(block["text"])

    def _other_delta(self, block: Json, delta: Json) -> None:
        if delta.pop("type") == "citations_delta":
            block["citations"] = [*(block.get("citations") or ()), delta["citation"]]
        else:
            block.update(delta)  # signatures, compaction, and whatever comes next

    def _update(self, fields: Json, usage: Json | None) -> None:
        self._message.update(fields)
        # Counts are cumulative, so the newest stands. Gateways send 0 or null for the ones they do not repeat.
        if usage and (usage.get("cache_read_input_tokens") or usage.get("cache_creation_input_tokens")):
            self._usage["input_tokens"] = usage.get("input_tokens", self._usage.get("input_tokens"))
        self._usage.update({key: value for key, value in (usage or {}).items() if value})

    def whole(self, message: Json) -> None:
        if message.get("error") or "content" not in message:
            raise fault_from_error(message)
        for index, block in enumerate(message["content"] or ()):
            self._start_block(index, block)
        self._update(message, message.get("usage"))
        self._message["stop_reason"] = message.get("stop_reason") or "end_turn"
        self.closed = True

    def reply(self) -> Reply | None:
        if not self.closed or not self._message.get("stop_reason"):
            return None
        arguments: dict[int, Any] = {}
        for (index, field), pieces in self._pieces.items():
            if field == "partial_json":
                arguments[index] = "".join(pieces)
            else:
                self._blocks[index][field] = (self._blocks[index].get(field) or "") + "".join(pieces)
        reply = Reply(list(self._blocks.values()), self._message["stop_reason"], self.reported()[0])
        for position, (index, block) in enumerate(self._blocks.items()):
            if block.get("type") == "tool_use" or index in arguments:
                sent = arguments.get(index) or block.get("input")
                parsed = parse_arguments(sent)
                block["input"] = parsed or {}
                if parsed is None:
                    reply.malformed[position] = str(sent)
        reply.extra = {key: self._message[key] for key in ("stop_details", "container") if self._message.get(key)}
        # A workspace can ask for this by default, so only the reply tells.
        reply.surcharge = _US_ONLY_PERCENT if self._usage.get("inference_geo") == "us" else 0
        reply.other_usage = [(part["model"], read_usage(part)) for part in self._iterations() if _is_advisor(part)]
        return reply

    def _iterations(self) -> list[Json]:
        return self._usage.get("iterations") or []

    def reported(self) -> tuple[Usage | None, bool]:
        usage = read_usage(self._usage)
        # The top-level counts leave compaction out.
        usage = sum((read_usage(part) for part in self._iterations() if part.get("type") == "compaction"), usage)
        return usage if usage.prompt else None, bool(self._message.get("stop_reason"))


def _is_advisor(iteration: Json) -> bool:
    return iteration.get("type") == "advisor_message"


def read_usage(usage: Json) -> Usage:
    written = count(usage.get("cache_creation_input_tokens"))
    for_an_hour = min(written, count((usage.get("cache_creation") or {}).get("ephemeral_1h_input_tokens")))
    return Usage(
        count(usage.get("input_tokens")),
        count(usage.get("output_tokens")),
        count(usage.get("cache_read_input_tokens")),
        written - for_an_hour,
        for_an_hour,
        count((usage.get("server_tool_use") or {}).get("web_search_requests")),
    )
