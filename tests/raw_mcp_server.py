"""An MCP server written by hand, which can answer as the SDK's never would. With a port it serves HTTP; else stdio.

Its settings are arguments: tools=COUNT, version=PROTOCOL, schema=JSON, port=NUMBER, endless=1.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SETTINGS = dict(argument.split("=", 1) for argument in sys.argv[1:])
SCHEMA = json.loads(SETTINGS.get("schema", '{"type": "object", "properties": {"bytes": {"type": "integer"}}}'))
PAGE = 50


def answer(method, params):
    if method == "initialize":
        version = SETTINGS.get("version", params["protocolVersion"])
        return {
            "result": {
                "protocolVersion": version,
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "raw", "version": "1"},
            }
        }
    if method == "tools/list":
        first, count = int(params.get("cursor", 0)), int(SETTINGS.get("tools", 1))
        output = {"type": "object", "required": ["total"]}
        tools = [
            {"name": f"t{n}", "inputSchema": SCHEMA, "outputSchema": output}
            for n in range(first, min(first + PAGE, count))
        ]
        more = first + PAGE < count or "endless" in SETTINGS
        return {"result": {"tools": tools} | ({"nextCursor": str(first + PAGE)} if more else {})}
    if method == "tools/call":
        arguments = params.get("arguments", {})
        content = [{"type": "text", "text": "x" * arguments.get("bytes", 1)}]
        return arguments.get("answer", {"result": {"content": content, "structuredContent": {"total": 1}}})
    return {"result": {}} if method == "ping" else {"error": {"code": -32601, "message": "Method not found"}}


def reply(request):
    if "id" not in request:
        return b""
    return json.dumps(
        {"jsonrpc": "2.0", "id": request["id"]} | answer(request["method"], request.get("params") or {})
    ).encode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        body, is_stream = reply(request), self.path == "/events"
        status = (request.get("params") or {}).get("arguments", {}).get("status", 200)
        status = 401 if self.path == "/locked" else status
        self.send_response(status if body else 202)
        self.send_header(
            "content-type", "text/html" if status != 200 else "text/event-stream" if is_stream else "application/json"
        )
        self.end_headers()
        self.wfile.write(
            b"Bad gateway" if status != 200 else b"data: " + body + b"\n\n" if is_stream and body else body
        )


if "port" in SETTINGS:
    ThreadingHTTPServer(("127.0.0.1", int(SETTINGS["port"])), Handler).serve_forever()
for line in sys.stdin:
    if body := reply(json.loads(line)):
        sys.stdout.buffer.write(body + b"\n")
        sys.stdout.flush()
