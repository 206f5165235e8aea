"""OpenAI's Chat Completions format: requests."""

from collections.abc import Sequence

from reinlog.events import Definition, Json, encode
from reinlog.models.base import Origin, Request, ResultPart, Sampling, UserPart, join_messages

# Gateways send these with a reply, and refuse them in a request.
_REPLY_ONLY_FIELDS = frozenset({"annotations", "audio", "function_call", "channel", "executed_tools", "refusal"})
_THINKING_FIELDS = ("reasoning", "reasoning_details", "thinking_blocks")


class OpenAIWire:
    def __init__(self, model: str, sampling: Sampling, *, new_limit_name: bool = False) -> None:
        # A gateway that knows only one name for the limit may ignore the other, and the cap rests on it.
        self.limit_name = b"max_completion_tokens" if new_limit_name else b"max_tokens"
        self.asks_for_usage = True
        # Claude caches only where it is told to, also behind a gateway. Other models cache by themselves.
        self._marks = "claude" in model
        self._fixed: Json = {"model": model}
        if sampling.effort:
            self._fixed["reasoning_effort"] = sampling.effort
        if sampling.temperature is not None:
            self._fixed["temperature"] = sampling.temperature

    def head(self, definition: Definition) -> bytes:
        fields = dict(self._fixed)
        if definition.tools:
            fields["tools"] = [_tool(tool) for tool in definition.tools]
        system = encode({"role": "system", "content": definition.system}) + b"," if definition.system else b""
        return encode(fields)[:-1] + b',"messages":[' + system

    def user(self, results: Sequence[ResultPart], parts: Sequence[UserPart]) -> list[bytes]:
        messages = []
        for result in results:
            text = f"Error: {result.text}" if result.is_error else result.text
            messages.append(encode({"role": "tool", "tool_call_id": result.call_id, "content": self._content([text])}))
        # A tool message can hold only text.
        if parts := [*(media for result in results for media in result.media), *parts]:
            messages.append(encode({"role": "user", "content": self._content(parts)}))
        return messages

    def _content(self, parts: Sequence[UserPart]) -> str | list[Json]:
        texts = [part for part in parts if isinstance(part, str)]
        return "\n\n".join(texts) if len(texts) == len(parts) and not self._marks else [_part(p) for p in parts]

    def assistant(self, content: list[Json], extra: Json, origin: Origin) -> bytes | None:
        text = "".join([block["text"] for block in content if block.get("type") == "text"])
        calls = [_call(block, origin) for block in content if block.get("type") == "tool_use"]
        if not text and not calls:
            return None
        message: Json = {"role": "assistant", "content": text or None}
        if calls:
            message["tool_calls"] = calls
        if origin != "foreign":
            message |= {key: value for key, value in extra.items() if key not in _REPLY_ONLY_FIELDS}
        if origin == "stale":
            for field in _THINKING_FIELDS:
                message.pop(field, None)
            if "reasoning_content" in message:
                message["reasoning_content"] = ""  # DeepSeek insists on the field
        return encode(message)

    def body(self, request: Request, max_tokens: int) -> bytes:
        usage = b',"stream_options":{"include_usage":true}' if self.asks_for_usage else b""
        choice = b',"tool_choice":"none"' if request.forbid_tools else b""
        tail = b'],"%b":%d,"stream":true%b%b}' % (self.limit_name, max_tokens, usage, choice)
        return b"".join((request.head, join_messages(request, mark=self._marks), tail))


def _tool(tool: Json) -> Json:
    if "input_schema" not in tool:
        return tool  # run by the provider
    function = {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
    return {"type": "function", "function": function}


def _call(block: Json, origin: Origin) -> Json:
    function = {"name": block["name"], "arguments": encode(block["input"]).decode()}
    extra = {} if origin == "foreign" else block.get("extra", {})
    return {"id": block["id"], "type": "function", "function": function, **extra}


def _part(part: UserPart) -> Json:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    media = part.media
    url = media.url or f"data:{media.media_type};base64,{part.base64}"
    if media.media_type == "application/pdf":
        return {"type": "file", "file": {"filename": media.name, "file_data": url}}
    return {"type": "image_url", "image_url": {"url": url}}
