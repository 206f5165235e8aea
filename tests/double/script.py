"""What a test can tell the provider to do with a request."""

from dataclasses import dataclass, field


def use(name, /, **arguments):
    return {"name": name, "input": arguments}


@dataclass
class Say:
    text: str = ""
    calls: list = field(default_factory=list)
    stop: str | None = None
    think: bool = True
    tokens: int | None = None  # output to bill; beyond max_tokens the reply is cut off
    fault: str | None = None  # drop, stall, error_event or unfinished, halfway through; or hang_up before it
    usage: bool = True
    blocks: list = field(default_factory=list)
    pause: float = 0  # seconds, halfway through


@dataclass
class Refuse(Exception):
    status: int
    message: str = "refused"
    headers: dict = field(default_factory=dict)


@dataclass
class Raw:
    body: str | bytes
    status: int = 200
    content_type: str = "text/event-stream"


def as_step(entry):
    if isinstance(entry, str):
        return Say(entry)
    if isinstance(entry, dict | list):
        return Say(calls=entry if isinstance(entry, list) else [entry])
    return entry
