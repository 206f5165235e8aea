"""How much a client can make the server hold. The limits of single fields are with their types."""

import asyncio
from itertools import accumulate

from aiohttp import web
from aiohttp.http import HttpProcessingError

from reinlog.errors import ConfigError
from reinlog.server.problems import Refused

MAX_BODY_BYTES = 32 << 20
MAX_BODY_SECONDS = 300
MAX_BODY_VALUES = 200_000
MAX_BODY_DEPTH = 64
MAX_LARGE_BODIES, LARGE_BODY_BYTES = 4, 1 << 20  # at once; the rest wait
MAX_FILES = 200  # in one request
MAX_FORM_BYTES = 4 << 20
MAX_LOGIN_BYTES = 4096
MAX_FORM_FIELDS = 20
MAX_RECORD_BYTES = 8 << 20
MAX_PAGE_BYTES = 16 << 20
MAX_STREAMS = 10_000

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


async def read_body(request: web.Request, most: int = MAX_BODY_BYTES) -> bytes:
    too_large = Refused(413, f"This request's body can have {most:,} bytes.")
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise Refused(415, "A request's body cannot be compressed.")
    if (request.content_length or 0) > most:
        raise too_large
    try:
        async with asyncio.timeout(MAX_BODY_SECONDS):
            return await request.clone(client_max_size=most).read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except TimeoutError:
        raise Refused(408, f"The request's body did not arrive in {MAX_BODY_SECONDS} seconds.") from None
    except (ConnectionError, web.RequestPayloadError, HttpProcessingError):
        raise Refused(400, "The request's body could not be read.") from None


def check_shape(json: bytes) -> None:
    """Before it is parsed, which can take thirty times its size."""
    plain = json.replace(b"\\\\", b"").replace(b'\\"', b"")
    *pieces, rest = plain.split(b'"', 4 * MAX_BODY_VALUES)  # a value and its key have four quotes
    outside = b"".join([*pieces, rest][::2])
    if b'"' in rest or sum(map(outside.count, (b",", b"[", b"{"))) > MAX_BODY_VALUES:
        raise ConfigError(f"The request's body can have {MAX_BODY_VALUES:,} values.")
    brackets = outside.translate(None, _NOT_BRACKETS)[: 2 * MAX_BODY_VALUES]
    if max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets), default=0) > MAX_BODY_DEPTH:
        raise ConfigError(f"The request's body can be nested {MAX_BODY_DEPTH} levels deep.")
