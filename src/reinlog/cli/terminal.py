"""Writing for people and for programs."""

import os
import re
import shlex
import sys
from enum import IntEnum
from typing import Any, TextIO

import msgspec

from reinlog.events import Call, encode
from reinlog.journal.location import shown
from reinlog.text import one_line

# Escape sequences in a model's or a tool's text must not drive the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_STYLES = {"dim": 2, "bold": 1, "red": 31, "yellow": 33, "cyan": 36}
_json = msgspec.json.Encoder(
    decimal_format="number", enc_hook=lambda model: model.model_dump(mode="json", by_alias=True)
)


class Exit(IntEnum):
    SUCCESS = 0
    FAILED = 1
    WRONG_INPUT = 2
    WAITING = 3
    INTERRUPTED = 130


def printable(text: str) -> str:
    return _CONTROL.sub("\ufffd", text.replace("\r", ""))


def describe_call(call: Call, width: int = 100) -> str:
    return f"{call.name} {one_line(encode(call.input).decode(), width)}"


def command_line(*words: str, store: object) -> str:
    """A command for the user to copy. It names the store unless that is the default one."""
    return shlex.join(["reinlog", *words, *(["--store", shown(store)] if store else [])])


def say(text: str, style: str = "", *, to: TextIO | None = None, end: str = "\n") -> None:
    stream, text = to or sys.stdout, printable(text)
    if style and stream.isatty() and not os.environ.get("NO_COLOR"):
        text = f"\x1b[{_STYLES[style]}m{text}\x1b[0m"
    stream.write(text + end)
    stream.flush()


def as_json(value: Any) -> str:
    return _json.encode(value).decode()


def print_json(value: Any) -> None:
    print(as_json(value), flush=True)
