"""A scripted model on loopback that streams both wire formats and keeps no state. Prints its port.

The prompt is the script: "steps=N delay_ms=D words=W". Until N calls are answered, the reply is W words
(one delta each) and a call of `lookup`; then it is "done N".
"""

import asyncio
import re
import socket
from uuid import uuid4

from aiohttp import web
from msgspec import json


def read_script(body, tool_names):
    first = next(message for message in body["messages"] if message["role"] == "user")
    script = {key: int(value) for key, value in re.findall(r"(steps|delay_ms|words)=(\d+)", str(first["content"]))}
    return {
        "delay_ms": 0,
        "words": 0,
        "tool": next((n for n in tool_names if n.endswith("lookup")), ""),
    } | script


async def next_turn(script, results):
    """The text deltas, and the argument deltas of the call if there is one."""
    done = int(re.search(r"value of k(\d+):", str(results[-1]))[1]) + 1 if results else 0
    await asyncio.sleep(script["delay_ms"] / 1000)
    if not script["tool"] or done >= script.get("steps", 0):
        return ["done ", str(done)], []
    return ["word "] * script["words"], re.findall(".{1,4}", f'{{"key":"k{done}"}}')


async def send(request, frames):
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await response.prepare(request)
    for frame in frames:
        await response.write(frame)
    await response.write_eof()
    return response


def event(kind, **fields):
    return b"event: %b\ndata: %b\n\n" % (kind.encode(), json.encode({"type": kind, **fields}))


def block(index, start, kind, field, pieces):
    yield event("content_block_start", index=index, content_block=start)
    yield from (event("content_block_delta", index=index, delta={"type": kind, field: piece}) for piece in pieces)
    yield event("content_block_stop", index=index)


async def messages(request):
    raw = await request.read()
    body = json.decode(raw)
    blocks = (
        part for message in body["messages"] if isinstance(message["content"], list) for part in message["content"]
    )
    results = [part.get("content") for part in blocks if part["type"] == "tool_result"]
    # The SDK's tool runner sends only new messages, so for it the script rides in the message id.
    if previous := body.get("thread", {}).get("previous_message_id"):
        script = json.decode(bytes.fromhex(previous.rpartition("_")[2]))
    else:
        script = read_script(body, [tool["name"] for tool in body.get("tools", ())])
    words, arguments = await next_turn(script, results)

    message_id = f"msg_{uuid4().hex}" + ("_" + json.encode(script).hex() if "thread" in body else "")
    usage = {
        "input_tokens": len(raw) // 4,
        "output_tokens": 1,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
    }
    message = {"id": message_id, "type": "message", "role": "assistant", "model": body["model"], "content": []}
    frames = [event("message_start", message=message | {"stop_reason": None, "stop_sequence": None, "usage": usage})]
    if words:
        frames += block(0, {"type": "text", "text": ""}, "text_delta", "text", words)
    if arguments:
        call = {"type": "tool_use", "id": f"toolu_{uuid4().hex}", "name": script["tool"], "input": {}}
        frames += block(int(bool(words)), call, "input_json_delta", "partial_json", arguments)
    stop = {"stop_reason": "tool_use" if arguments else "end_turn", "stop_sequence": None}
    frames += [
        event("message_delta", delta=stop, usage=usage | {"output_tokens": 12 + len(words)}),
        event("message_stop"),
    ]
    return await send(request, frames)


async def completions(request):
    raw = await request.read()
    body = json.decode(raw)
    script = read_script(body, [tool["function"]["name"] for tool in body.get("tools", ())])
    words, arguments = await next_turn(script, [m["content"] for m in body["messages"] if m["role"] == "tool"])

    deltas = [{"role": "assistant"}, *({"content": word} for word in words)]
    if arguments:
        function = {"name": script["tool"], "arguments": ""}
        deltas.append(
            {"tool_calls": [{"index": 0, "id": f"call_{uuid4().hex}", "type": "function", "function": function}]}
        )
        deltas += [{"tool_calls": [{"index": 0, "function": {"arguments": piece}}]} for piece in arguments]
    chunks = [{"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    chunks.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls" if arguments else "stop"}]})
    prompt, output = len(raw) // 4, 12 + len(words)
    chunks.append(
        {
            "choices": [],
            "usage": {"prompt_tokens": prompt, "completion_tokens": output, "total_tokens": prompt + output},
        }
    )
    head = {"id": f"chatcmpl-{uuid4().hex}", "object": "chat.completion.chunk", "created": 0, "model": body["model"]}
    return await send(
        request, [*(b"data: %b\n\n" % json.encode(head | chunk) for chunk in chunks), b"data: [DONE]\n\n"]
    )


if __name__ == "__main__":
    app = web.Application(client_max_size=64 << 20)
    app.add_routes([web.post("/v1/messages", messages), web.post("/v1/chat/completions", completions)])
    listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, backlog=4096, print=None, access_log=None)
