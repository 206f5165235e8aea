"""One request to a provider, with every way that it can fail told as a ModelFault."""

from contextlib import suppress
from typing import Protocol, TypeVar

import aiohttp

from reinlog.models.endpoint import Endpoint
from reinlog.models.faults import ModelFault, fault_from_error
from reinlog.models.frames import UNREADABLE, loads
from reinlog.models.transport import Transport

T = TypeVar("T", covariant=True)


class Reader(Protocol[T]):
    closed: bool  # the reply is whole, whatever becomes of the connection

    def feed(self, chunk: bytes) -> None: ...

    def finish(self) -> T: ...


class Exchange:
    def __init__(self, model: str, endpoint: Endpoint, transport: Transport) -> None:
        self._model, self._endpoint, self._transport = model, endpoint, transport

    async def ask(self, body: bytes, reader: Reader[T], idle_seconds: float) -> T:
        where = self._endpoint.shown_url
        try:
            async with await self._transport.post(self._transport.url, body, idle_seconds) as response:
                if response.status >= 300 or response.content_type == "text/html":
                    raise await self._refusal(response)
                try:
                    while chunk := await response.content.readany():
                        reader.feed(chunk)
                except (aiohttp.ClientError, TimeoutError):
                    if not reader.closed:
                        raise
            return reader.finish()
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise ModelFault("fatal", f"Cannot connect to {where}: {error}") from error
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError) as error:
            reason = getattr(error, "strerror", None) or type(error).__name__
            advice = f"Check {self._endpoint.url_source}."
            raise ModelFault("transient", f"Cannot connect to {where}: {reason}. {advice}") from error
        except TimeoutError as error:
            raise ModelFault("stalled", f"{where} sent nothing for {idle_seconds:g} seconds.", lost=True) from error
        except (aiohttp.ClientError, OSError) as error:
            raise ModelFault(
                "transient", f"Lost the connection to {where} ({type(error).__name__}).", lost=True
            ) from error
        except UNREADABLE as error:
            raise ModelFault("transient", f"Cannot read the reply from {where}: {error!r:.200}", lost=True) from error

    async def _refusal(self, response: aiohttp.ClientResponse) -> ModelFault:
        endpoint, status = self._endpoint, response.status
        if status < 400:
            answer = "a web page" if status < 300 else f"a redirect ({status})"
            return ModelFault(
                "fatal", f"{endpoint.shown_url} answered with {answer}. Check {endpoint.url_source}.", status
            )
        body = b""
        with suppress(aiohttp.ClientError, TimeoutError):
            while len(body) < 1 << 20 and (chunk := await response.content.readany()):
                body += chunk
        try:
            error = loads(body)
        except UNREADABLE:
            error = response.reason if body.lstrip().startswith(b"<") else body.decode(errors="replace").strip()
        fault = fault_from_error(error, status, response.headers)
        fault.message = f"HTTP {status} from {endpoint.shown_url}: {fault.message.rstrip('.')}."
        if status in (401, 403):
            fault.message += f" Check the key in {endpoint.key_source}."
        elif status in (404, 405):
            fault.message += f" Check the model name {self._model!r} and {endpoint.url_source}."
        return fault
