"""An MCP server for test_mcp.py. With a port it serves streamable HTTP; else stdio."""

import io
import os
import subprocess
import sys
import threading
import time

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp_types import ToolAnnotations
from PIL import Image as Picture

server = MCPServer("own", log_level="ERROR")
READ_ONLY = ToolAnnotations(read_only_hint=True)


@server.tool(annotations=READ_ONLY)
def pids() -> str:
    """Start a child, and stay alive even when the input closes."""
    threading.Thread(target=time.sleep, args=(300,), daemon=False).start()
    return f"{os.getpid()} {subprocess.Popen(['sleep', '300']).pid}"


@server.tool(annotations=READ_ONLY)
def environment(ctx: Context) -> str:
    return f"{os.getpid()} {dict(os.environ)} {ctx.headers and dict(ctx.headers)}"


@server.tool()
def die() -> str:
    os._exit(1)


@server.tool()
def chart() -> Image:
    Picture.new("RGB", (4, 4)).save(saved := io.BytesIO(), "PNG")
    return Image(data=saved.getvalue(), format="png")


@server.tool(name="orders.add")
def add(a: int, b: int) -> int:
    return a + b


for ending in "12":
    server.tool(name="long" * 20 + ending)(lambda ending=ending: ending)

if __name__ == "__main__":
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
