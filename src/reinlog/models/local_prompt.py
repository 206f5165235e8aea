"""Tool use for a local model, in plain text.

Many chat templates silently drop tools. So calls and results are written into the messages themselves, in the
<tool_call> form that most small models are trained on, and the model's own template only frames the turns.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from reinlog.events import Json
from reinlog.models.faults import ModelFault

CALL, _END_CALL = "<tool_call>", "</tool_call>"
_GUIDE = """You have access to the following tools:
<tools>
{tools}
</tools>

To call tools, reply in exactly this format, with no other text:
<tool_call>[
{{"name": "tool_name", "arguments": {{"argument": "value"}}}}
]</tool_call>
Once you have the results, answer in plain words."""
_NAME = re.compile(r'"name":\s*"([\w-]+)"')


def write_out_tools(body: Json) -> list[Json]:
    """Turn a Chat Completions request into alternating plain-text turns."""
    turns: list[Json] = []

    def add(role: str, text: str) -> None:
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += f"\n\n{text}"
        else:
            turns.append({"role": role, "content": text})

    messages = body["messages"]
    if messages[0]["role"] == "system":
        add("system", messages.pop(0)["content"])
    if body.get("tools"):
        add("system", _GUIDE.format(tools="\n".join(_dumps(_describe(tool["function"])) for tool in body["tools"])))
    for message in messages:
        content = message["content"] or ""
        if not isinstance(content, str):
            raise ModelFault("refused_block", "A local: model cannot read an image or a PDF.")
        if functions := [call["function"] for call in message.get("tool_calls", ())]:
            calls = [function | {"arguments": json.loads(function["arguments"])} for function in functions]
            content += CALL + _dumps(calls) + _END_CALL
        if message["role"] == "tool":
            add("user", f"<tool_response>\n{content}\n</tool_response>")
        else:
            add(message["role"], content)
    return turns


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _describe(function: Json) -> Json:
    """Simple parameters in a few words. Given full schemas, a small model copies every default or calls nothing."""
    schema = function["parameters"]
    if "$defs" in schema:
        return function
    parameters = {}
    for name, parameter in schema.get("properties", {}).items():
        kinds = [option.get("type") for option in parameter.get("anyOf", [parameter]) if option.get("type") != "null"]
        if len(kinds) == 1 and kinds[0] in ("string", "integer", "number", "boolean"):
            kind = " or ".join(map(str, parameter["enum"])) if "enum" in parameter else kinds[0]
            optional = "" if name in schema.get("required", ()) else "optional "
            parameter = f"{optional}{kind}. {parameter.get('description', '')}".strip(". ")
        parameters[name] = parameter
    return function | {"parameters": parameters}


def visible_text(text: str) -> str:
    """The text before any call, less an ending that may be the start of one."""
    before = text.partition(CALL)[0]
    opening = before.rfind("<")
    return before[:opening] if opening >= 0 and CALL.startswith(before[opening:]) else before


def read_calls(text: str) -> list[Json]:
    """The calls in a reply, as Chat Completions has them."""
    written = (section.partition(_END_CALL)[0] for section in text.split(CALL)[1:])
    return [{"index": index, "function": call} for index, call in enumerate(c for w in written for c in _calls_in(w))]


def _calls_in(written: str) -> Iterator[Json]:
    """Models put their calls in a list, or one after another."""
    decoder, position = json.JSONDecoder(), 0
    while (position := written.find("{", position)) >= 0:
        try:
            call, position = decoder.raw_decode(written, position)
            yield {"name": str(call["name"]), "arguments": json.dumps(call.get("arguments", call.get("parameters")))}
        except (ValueError, KeyError, RecursionError):
            name = _NAME.search(written, position)
            yield {"name": name[1] if name else "", "arguments": f"<{written[position:].strip()}>"}
            return
