"""Sorting a provider's errors by what the loop can do about them."""

import re
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, Literal

FaultKind = Literal[
    "transient",  # wait and try again
    "stalled",  # likewise, with more patience
    "adapted",  # the model has changed how it asks: try again at once
    "overflow",
    "signature",
    "refused_block",
    "misfire",  # the provider rejected the model's own tool call
    "interrupted",  # by us
    "fatal",
]

_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
    "rate_limit_error": 429,
    "overloaded_error": 529,
}
_OVERFLOW = re.compile(
    r"(prompt|input) is too long|context[ _](length|window|size|limit)|too_many_prompt_tokens|request_too_large"
    r"|maximum number of (input )?tokens|sequence length is greater",
    re.I,
)
# Anthropic answers 400 for an empty balance or a spend limit that the customer has set, and 429 for its own.
_UNPAID = re.compile(r"insufficient_quota|credit balance is too low|reached your [\w ]*API usage limits", re.I)
_WINDOW = re.compile(r"> (\d+) maximum|\d+ \+ \d+ > (\d+)|context (?:length is|size \() ?(\d+)|greater than (\d+)")
_SIGNATURE = re.compile(r"signature|thinking.{0,40}(block|prefix)|block.{0,40}thinking", re.I)
_MESSAGE_INDEX = re.compile(r"messages[.\[](\d+)\]?\.content")
_MEDIA = re.compile(r"\b(images?|image_url|pdf|document|media_type)\b", re.I)


class ModelFault(Exception):
    def __init__(self, kind: FaultKind, message: str, status: int | None = None, *, lost: bool = False) -> None:
        super().__init__(message)
        self.kind = kind
        self.message = message
        self.status = status
        self.lost = lost  # the request was accepted, so it may be billed
        self.retry_after: float | None = None
        self.window = 0
        self.message_index: int | None = None

    @property
    def is_outage(self) -> bool:
        """The provider cannot serve now, or will not until it is paid."""
        is_down = self.kind in ("transient", "stalled") or (self.status or 0) >= 500
        return is_down or self.status in (402, 429) or bool(_UNPAID.search(self.message))


def fault_from_error(error: Any, status: int | None = None, headers: Mapping[str, str] | None = None) -> ModelFault:
    """`error` is an error body or event in any provider's shape. `status` is None for one inside a 200."""
    details = _unwrap(error)
    message = str(details.get("message") or details.get("detail") or details)[:1000]
    labels = " ".join(str(details.get(key) or "") for key in ("type", "code", "param"))
    codes = (status, details.get("status_code"), details.get("code"), _STATUS_OF_TYPE.get(str(details.get("type"))))
    code = next((code for code in codes if isinstance(code, int) and 300 <= code < 600), 500)
    text = f"{message} {labels}"
    fault = ModelFault(_kind(code, text), message, code, lost=status is None)
    if fault.kind == "overflow" and (window := _WINDOW.search(message)):
        fault.window = int(window[window.lastindex or 0])
    if fault.kind == "refused_block":
        index = _MESSAGE_INDEX.search(text)
        fault.message_index = int(index[1]) if index else None
    if headers:
        fault.retry_after = _retry_after(headers)
        if headers.get("x-should-retry") == "false" and fault.kind == "transient":
            fault.kind = "fatal"
        elif headers.get("x-should-retry") == "true" and fault.kind == "fatal":
            fault.kind = "transient"
    return fault


def _unwrap(error: Any) -> dict[str, Any]:
    if isinstance(error, list) and error:
        return _unwrap(error[0])
    if isinstance(error, dict):
        return _unwrap(error["error"]) if error.get("error") else error
    return {"message": str(error) or "no reason given"}


def _kind(status: int, text: str) -> FaultKind:
    if _UNPAID.search(text):
        return "fatal"
    if status in (408, 409, 429) or status >= 500:
        return "transient"
    if status not in (400, 413, 422):
        return "fatal"
    if "tool_use_failed" in text:
        return "misfire"
    if status == 413 or _OVERFLOW.search(text):
        return "overflow"
    if _SIGNATURE.search(text):
        return "signature"
    return "refused_block" if _MESSAGE_INDEX.search(text) or _MEDIA.search(text) else "fatal"


def _retry_after(headers: Mapping[str, str]) -> float | None:
    readers: tuple[Callable[[], float], ...] = (
        lambda: float(headers["retry-after-ms"]) / 1000,
        lambda: float(headers["retry-after"]),
        lambda: parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time(),
    )
    for read in readers:
        with suppress(KeyError, ValueError):
            return max(0.0, read())
    return None
