"""The requests that the real APIs answer with 400."""

import base64
import hashlib
import io
import json
import re

from PIL import Image

from double.script import Refuse

ANTHROPIC_FIELDS = {"model", "messages", "max_tokens", "stream", "system", "tools", "tool_choice", "thinking"}
ANTHROPIC_FIELDS |= {"output_config", "temperature", "cache_control"}
LEGAL = re.compile(r"[a-zA-Z0-9_-]{1,64}")


def require(condition, message):
    if not condition:
        raise Refuse(400, message)


def blocks_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def unmarked(block):
    return {key: value for key, value in block.items() if key != "cache_control"}


def prefix_blocks(body):
    """Each block in cache order, as (role, block)."""
    yield from (("tool", tool) for tool in body.get("tools", ()))
    yield from (("system", block) for block in blocks_of({"content": body.get("system", [])}))
    for message in body["messages"]:
        yield from ((message["role"], block) for block in blocks_of(message))
        yield from ((message["role"], call) for call in message.get("tool_calls", ()))


def prefix_hashes(body):
    """The hash of everything before each block, and last of the whole request."""
    digest = hashlib.sha256(body["model"].encode())
    hashes = [digest.hexdigest()]
    for role, block in prefix_blocks(body):
        digest.update(json.dumps([role, unmarked(block)], sort_keys=True).encode())
        hashes.append(digest.hexdigest())
    return hashes


def check_anthropic(body, paused):
    require(not set(body) - ANTHROPIC_FIELDS, f"Extra inputs are not permitted: {set(body) - ANTHROPIC_FIELDS}")
    choice = body.get("tool_choice", {}).get("type")
    require(choice in (None, "auto", "none"), "tool_choice: forcing a tool is not supported for this model")
    require(not choice or body.get("tools"), "tool_choice may only be given with tools")
    names = [tool["name"] for tool in body.get("tools", ())]
    require(len(set(names)) == len(names) and all(map(LEGAL.fullmatch, names)), "tools: bad names")
    messages = body["messages"]
    require(messages and messages[0]["role"] == "user", "the first message must use the user role")
    require(messages[-1]["role"] == "user" or paused, "This model does not support assistant message prefill")
    blocks = [block for _, block in prefix_blocks(body)]
    require(sum("cache_control" in block for block in blocks) <= 4, "A maximum of 4 blocks may have cache_control")
    for block, before in zip(blocks, prefix_hashes(body), strict=False):
        if block.get("type") == "thinking":
            require(block.get("signature") == before, "Invalid `signature` in `thinking` block")

    seen, due = set(), []
    for index, message in enumerate(messages):
        blocks = blocks_of(message)
        require(blocks, f"messages.{index}: all messages must have non-empty content")
        answered = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(sorted(answered) == sorted(due), f"messages.{index}: tool_use ids {due} but tool_result ids {answered}")
        require(all(block["type"] == "tool_result" for block in blocks[: len(due)]), "tool results must come first")
        require(blocks[-1]["type"] != "thinking", "the final block in an assistant message cannot be thinking")
        due = [block["id"] for block in blocks if block["type"] == "tool_use"]
        require(len(seen | set(due)) == len(seen) + len(due), "tool_use ids must be unique")
        seen.update(due)
        for position, block in enumerate(blocks):
            check_block(block, f"messages.{index}.content.{position}")
    require(not due, "tool_use ids were found without tool_result blocks")


def check_block(block, where):
    match block["type"]:
        case "text":
            require(block["text"].strip(), f"{where}: text content blocks must contain non-whitespace text")
        case "tool_use":
            require(LEGAL.fullmatch(block["id"]) and LEGAL.fullmatch(block["name"]), f"{where}: bad id or name")
            require(isinstance(block["input"], dict), f"{where}.input: must be an object")
            require(set(block) <= {"type", "id", "name", "input", "caller"}, f"{where}: extra inputs")
        case "tool_result":
            for inner in blocks_of(block):
                check_block(inner, where)
        case "image" if block["source"]["type"] == "base64":
            source = block["source"]
            require(len(source["data"]) <= 5 << 20, f"{where}.image.source.base64: image exceeds 5 MB maximum")
            image = Image.open(io.BytesIO(base64.b64decode(source["data"])))
            require(Image.MIME[image.format] == source["media_type"], f"{where}.image: wrong media_type")
            require(max(image.size) <= 8000, f"{where}.image: dimensions exceed 8000 pixels")


def check_openai(body):
    require(("max_tokens" in body) != ("max_completion_tokens" in body), "give one limit on output")
    require("tool_choice" not in body or body.get("tools"), "tool_choice is only allowed with tools")
    seen, due = set(), set()
    for message in body["messages"]:
        if message["role"] == "tool":
            require(message["tool_call_id"] in due, "a tool message must answer a preceding tool call")
            require(all(block["type"] == "text" for block in blocks_of(message)), "a tool message holds only text")
            due.remove(message["tool_call_id"])
            continue
        require(not due, "tool_calls must be followed by a tool message for each id")
        require(message["content"] or message.get("tool_calls"), "content is required")
        require(all(block["type"] in ("text", "image_url", "file") for block in blocks_of(message)), "bad part")
        for call in message.get("tool_calls", ()):
            require(call["id"] and call["id"] not in seen, "call ids must be unique")
            require(LEGAL.fullmatch(call["function"]["name"]), "bad function name")
            json.loads(call["function"]["arguments"])
            seen.add(call["id"])
            due.add(call["id"])
    require(not due and body["messages"][-1]["role"] != "assistant", "the last message must be the user's or a tool's")
