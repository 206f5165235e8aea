"""A reply as the frames of each wire format."""

import json


def pieces(text, size=7):
    return [text[start : start + size] for start in range(0, len(text), max(size, 1))]


def frame(data, name=None):
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data, ensure_ascii=False)}\n\n"


def anthropic_frames(model, content, stop, usage):
    def event(kind, **fields):
        return frame({"type": kind, **fields}, kind)

    names = {
        "input": "input_tokens",
        "cache_read": "cache_read_input_tokens",
        "cache_write": "cache_creation_input_tokens",
    }
    start = {name: usage[kind] for kind, name in names.items()} | {"output_tokens": 1} if usage else None
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": model, "content": [], "usage": start}
    frames = [event("message_start", message=message | {"stop_reason": None}), event("ping")]
    for index, block in enumerate(content):
        empty, deltas = {}, []
        if block["type"] == "text":
            empty, deltas = {"text": ""}, [{"type": "text_delta", "text": piece} for piece in pieces(block["text"])]
        elif block["type"] == "thinking":
            empty = {"thinking": "", "signature": ""}
            deltas = [{"type": "thinking_delta", "thinking": block["thinking"]}]
            deltas.append({"type": "signature_delta", "signature": block["signature"]})
        elif block["type"] == "tool_use":
            empty = {"input": {}}
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces(block["input"], 20)]
        frames.append(event("content_block_start", index=index, content_block=block | empty))
        frames += [event("content_block_delta", index=index, delta=delta) for delta in deltas]
        frames.append(event("content_block_stop", index=index))
    end = {"output_tokens": usage["output"]} if usage else None
    return [*frames, event("message_delta", delta={"stop_reason": stop}, usage=end), event("message_stop")]


def openai_frames(model, content, stop, usage):
    def chunk(delta, finish=None):
        return frame(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}]})

    head = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": model}
    frames = [chunk({"role": "assistant"})]
    frames += [chunk({"content": piece}) for b in content if b["type"] == "text" for piece in pieces(b["text"])]
    for index, block in enumerate(block for block in content if block["type"] == "tool_use"):
        function = {"name": block["name"], "arguments": ""}
        frames.append(
            chunk({"tool_calls": [{"index": index, "id": block["id"], "type": "function", "function": function}]})
        )
        for piece in pieces(block["input"], 20):
            frames.append(chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]}))
    finishes = {"end_turn": "stop", "tool_use": "tool_calls", "max_tokens": "length", "refusal": "content_filter"}
    frames.append(chunk({}, finishes.get(stop, stop)))
    if usage:
        prompt = usage["input"] + usage["cache_read"] + usage["cache_write"]
        details = {"cached_tokens": usage["cache_read"], "cache_write_tokens": usage["cache_write"]}
        counts = {"prompt_tokens": prompt, "completion_tokens": usage["output"], "prompt_tokens_details": details}
        frames.append(frame(head | {"choices": [], "usage": counts | {"total_tokens": prompt + usage["output"]}}))
    return [*frames, "data: [DONE]\n\n"]
