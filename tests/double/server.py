"""The provider itself. It runs in a thread, so that sync tests and child processes can reach it too."""

import asyncio
import itertools
import json
import threading
import time
from contextlib import suppress

from aiohttp import web

from double import rules, streams
from double.billing import Meter
from double.embeddings import Embeddings
from double.script import Raw, Refuse, Say, as_step


def _verbatim(raw):
    data = raw.body if isinstance(raw.body, bytes) else raw.body.encode()
    return web.Response(body=data, status=raw.status, headers={"content-type": raw.content_type})


class Provider:
    def __init__(self):
        self.script = []  # steps in order, or a function from the request to a step
        self.meter = Meter()
        self.embeddings = Embeddings(self.meter)
        self.window = 1_000_000
        self.counts_tokens = True
        self.strict = True
        self.requests, self.raw, self.headers, self.paths, self.times, self.usages = [], [], [], [], [], []
        self.violations = []  # requests that the real API would have refused
        self.counted = 0
        self.connections = set()
        self._ids = itertools.count(1)
        self._paused = False
        self.port = 0

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def start(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._listen(), self._loop).result()
        return self

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _listen(self):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_post("/v1/messages", self._handle)
        app.router.add_post("/v1/chat/completions", self._handle)
        app.router.add_post("/v1/messages/count_tokens", self._count)
        app.router.add_post("/v1/embeddings", self.embeddings.handle)
        self._runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        self.port = self._runner.addresses[0][1]

    async def _count(self, request):
        body = await request.json()
        if isinstance(self.counts_tokens, Raw):
            return _verbatim(self.counts_tokens)
        if not self.counts_tokens:
            raise web.HTTPNotFound
        if extra := {"max_tokens", "stream", "temperature"} & set(body):
            self.violations.append(f"count_tokens does not take {extra}")
        self.counted += 1
        return web.json_response({"input_tokens": self.meter.count(body)})

    async def _handle(self, request):
        raw = await request.read()
        body, is_anthropic = json.loads(raw), request.path == "/v1/messages"
        self.requests.append(body)
        self.raw.append(raw)
        self.headers.append(request.headers)
        self.paths.append(request.path_qs)
        self.times.append(time.monotonic())
        self.connections.add(request.transport.get_extra_info("peername"))
        try:
            self._check(body, is_anthropic)
            if not callable(self.script) and not self.script:
                raise Refuse(400, "the script has run out")
            step = as_step(self.script(body) if callable(self.script) else self.script.pop(0))
            if isinstance(step, Refuse):
                raise step
        except Refuse as refusal:
            error = {"type": "error", "error": {"type": "error", "message": refusal.message}}
            return web.json_response(error, status=refusal.status, headers=refusal.headers)
        if isinstance(step, Raw):
            return _verbatim(step)
        return await self._stream(request, step, self._frames(body, step, is_anthropic))

    def _check(self, body, is_anthropic):
        try:
            if self.strict:
                rules.check_anthropic(body, self._paused) if is_anthropic else rules.check_openai(body)
        except Refuse as refusal:
            self.violations.append(refusal.message)
            raise
        if (tokens := self.meter.count(body)) > self.window:
            raise Refuse(400, f"prompt is too long: {tokens} tokens > {self.window} maximum")

    def _frames(self, body, step: Say, is_anthropic):
        calls = [] if body.get("tool_choice") in ("none", {"type": "none"}) else step.calls
        text = step.text or ("My findings so far." if step.calls and not calls else "")
        content = [{"type": "thinking", "thinking": "Hm.", "signature": rules.prefix_hashes(body)[-1]}] * step.think
        content += step.blocks + [{"type": "text", "text": text}] * bool(text)
        for call in calls:
            arguments = (
                call["input"] if isinstance(call["input"], str) else json.dumps(call["input"], ensure_ascii=False)
            )
            content.append({"type": "tool_use", "id": f"toolu_{next(self._ids)}"} | call | {"input": arguments})
        stop = step.stop or ("tool_use" if calls else "end_turn")
        output = step.tokens or 5 + sum(self.meter.tokens(block) for block in content if block["type"] != "thinking")
        if output > (limit := body.get("max_tokens") or body["max_completion_tokens"]):
            output, stop = limit, "max_tokens"
        self._paused = stop in ("pause_turn", "compaction")
        usage = self.meter.prompt_usage(body) | {"output": output}
        self.meter.charge(usage, body["model"])
        self.usages.append(usage)
        write = streams.anthropic_frames if is_anthropic else streams.openai_frames
        return write(body["model"], content, stop, usage if step.usage else None)

    async def _stream(self, request, step, frames):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        half = max(1, len(frames) - 4)
        with suppress(ConnectionError):
            if step.fault != "hang_up":
                await response.prepare(request)
                await response.write("".join(frames[:half]).encode())
            if step.pause or step.fault == "stall":
                await asyncio.sleep(step.pause or 60)
            if step.fault in ("drop", "hang_up"):
                request.transport.close()
            elif step.fault == "error_event":
                error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
                await response.write(streams.frame(error, "error").encode())
            elif not step.fault:
                await response.write("".join(frames[half:]).encode())
        return response
