"""OpenAI's Chat Completions format: replies, in the many dialects that gateways speak."""

from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from reinlog.events import Json, Usage, encode
from reinlog.models.base import OnText, Reply
from reinlog.models.faults import ModelFault, fault_from_error
from reinlog.models.frames import Assembler, count, parse_arguments

_STOP_REASONS = {
    **dict.fromkeys(("stop", "", "eos", "eos_token", "end"), "end_turn"),
    **dict.fromkeys(("tool_calls", "function_call"), "tool_use"),
    "length": "max_tokens",
    "model_length": "model_context_window_exceeded",
    "content_filter": "refusal",
}
_FAILED_FINISHES = ("error", "insufficient_system_resource", "network_error", "abort")
_APPENDED_FIELDS = ("reasoning", "reasoning_content", "refusal")
_CALL_FIELDS = ("index", "id", "type", "function", "custom")
_THINK, _END_THINK = "<think>", "</think>"


@dataclass(slots=True)
class _Call:
    id: str
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    extra: Json = field(default_factory=dict)

    def is_followed_by(self, call_id: str, name: str, arguments: str) -> bool:
        """Whether a piece with the same index starts another call, as with gateways that number every call 0."""
        if call_id and self.id and call_id != self.id:
            return bool(name)
        if not name or not self.name:
            return False
        if not self.arguments:
            return name != self.name
        # Some gateways repeat the name with every piece, so look at the end before parsing it all.
        may_be_whole = self.arguments[-1].rstrip()[-1:] in '}"l'
        is_new = bool(arguments) or not call_id or name != self.name
        return is_new and may_be_whole and parse_arguments("".join(self.arguments)) is not None


class OpenAIAssembler(Assembler):
    def __init__(self, on_text: OnText) -> None:
        super().__init__(on_text)
        self._text: list[str] = []
        self._thinking: list[str] = []
        self._opening: str | None = ""  # held back until it is clear whether the text starts with <think>
        self._calls: list[_Call] = []
        self._call_at: dict[int | None, _Call] = {}
        self._extra: Json = {}
        self._usage: Json = {}
        self._finish: str | None = None

    def event(self, event: Json) -> None:
        self._usage = event.get("usage") or (event.get("x_groq") or {}).get("usage") or self._usage
        if event.get("error"):
            raise fault_from_error(event)
        for choice in event.get("choices") or ():
            if choice.get("error"):
                raise fault_from_error(choice)
            if delta := choice.get("delta") or choice.get("message"):
                self._delta(delta)
            if (finish := choice.get("finish_reason")) is not None:
                self._finish = finish or self._finish or ""
            self._usage = choice.get("usage") or self._usage

    def whole(self, message: Json) -> None:
        if not message.get("choices"):
            raise fault_from_error(message)
        for index, call in enumerate(message["choices"][0].get("message", {}).get("tool_calls") or ()):
            call["index"] = index
        self.event(message)
        self._finish = self._finish or ""
        self.closed = True

    def _delta(self, delta: Json) -> None:
        for key, value in delta.items():
            if not value or key == "role":
                continue
            self.token_arrived()
            if key == "content":
                self._content(value)
            elif key == "tool_calls":
                for piece in value:
                    self._call_piece(piece)
            elif key == "function_call":
                if any(value.values()):
                    self._call_piece({"function": value})
            elif key in _APPENDED_FIELDS and isinstance(value, str):
                self._extra[key] = self._extra.get(key, "") + value
            elif isinstance(value, list):
                _extend(self._extra.setdefault(key, []), value)
            else:
                self._extra[key] = value

    def _content(self, content: str | list[Json]) -> None:
        if isinstance(content, list):
            for part in content:
                if part.get("type") == "thinking":
                    self._thinking += [piece.get("text", "") for piece in part["thinking"]]
                elif part.get("text"):
                    self._content(part["text"])
        elif self._opening is None:
            self._text.append(content)
            self.on_text(content)
        else:
            self._open(self._opening + content)

    def _open(self, text: str) -> None:
        start = text.lstrip()
        self._opening = text
        if start.startswith(_THINK):
            thought, ended, text = start.removeprefix(_THINK).partition(_END_THINK)
            if not ended:  # hold back only what may be the start of the closing tag
                self._thinking.append(thought[: -len(_END_THINK)])
                self._opening = _THINK + thought[-len(_END_THINK) :]
            if not (text := text.lstrip()):
                return
            self._thinking.append(thought)
        elif _THINK.startswith(start):
            return
        self._opening = None
        self._content(text)

    def _call_piece(self, piece: Json) -> None:
        function = piece.get("function") or {}
        call_id, name, arguments = piece.get("id") or "", function.get("name") or "", function.get("arguments")
        arguments = arguments if isinstance(arguments, str) else "" if arguments is None else encode(arguments).decode()
        call = self._call_at.get(piece.get("index"))
        if call_id and not name:
            call = next((known for known in reversed(self._calls) if known.id == call_id != (call and call.id)), call)
        if call is None or call.is_followed_by(call_id, name, arguments):
            call = self._call_at[piece.get("index")] = _Call(call_id)
            self._calls.append(call)
        call.id, call.name = call.id or call_id, call.name or name
        call.arguments += [arguments] if arguments else []
        call.extra |= {key: value for key, value in piece.items() if value and key not in _CALL_FIELDS}

    def reply(self) -> Reply | None:
        if self._finish in _FAILED_FINISHES:
            raise ModelFault("transient", f"The provider gave up on the reply ({self._finish}).", lost=True)
        # Gateways leave out any one of these, but a cut stream lacks at least two.
        if self.closed + (self._finish is not None) + self.reported()[1] < 2:
            return None
        if self._opening and not self._opening.lstrip().startswith(_THINK):
            self._text.append(self._opening)
            self.on_text(self._opening)
        stop_reason = _STOP_REASONS.get(self._finish or "", self._finish or "")
        if refusal := self._extra.pop("refusal", None):
            stop_reason, self._extra["stop_details"] = "refusal", {"explanation": refusal}
        reply = Reply([], stop_reason, self.reported()[0], extra=self._extra)
        if thinking := "".join(self._thinking):
            reply.content.append({"type": "thinking", "thinking": thinking})
        if text := "".join(self._text):
            reply.content.append({"type": "text", "text": text})
        for call in self._calls:
            sent = "".join(call.arguments)
            if (arguments := parse_arguments(sent)) is None:
                reply.malformed[len(reply.content)] = sent
            block = {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments or {}}
            reply.content.append(block | {"extra": call.extra} if call.extra else block)
        # With the customer's own key, OpenRouter's figure is only its fee.
        if isinstance(cost := self._usage.get("cost"), float) and 0 < cost < 1e4 and not self._usage.get("is_byok"):
            reply.billed_usd = Decimal(str(cost))
        return reply

    def reported(self) -> tuple[Usage | None, bool]:
        usage = self._usage
        if not (prompt := count(usage.get("prompt_tokens"))):
            return None, False
        details = usage.get("prompt_tokens_details") or {}
        read = min(prompt, count(details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens")))
        written = count(details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"))
        written = min(prompt - read, written)
        # Gemini counts its thinking only in the total.
        output = max(count(usage.get("completion_tokens")), count(usage.get("total_tokens")) - prompt)
        return Usage(prompt - read - written, output, read, written), self.closed or self._finish is not None


def _extend(items: list[Any], pieces: list[Any]) -> None:
    """Add streamed list items, joining the pieces of one reasoning detail so that its signature fits its text."""
    for piece in pieces:
        last = items[-1] if items else None
        field = isinstance(piece, dict) and {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            piece.get("type", "")
        )
        if field and isinstance(last, dict) and all(last.get(key) == piece.get(key) for key in ("type", "index")):
            text = (last.get(field) or "") + (piece.get(field) or "")
            last.update({key: value for key, value in piece.items() if value} | {field: text})
        else:
            items.append(piece)
