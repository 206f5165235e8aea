"""Which commands may run outside the sandbox."""

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from reinlog.errors import ConfigError
from reinlog.policy.diagnostics import PRESET, NotHarmless, Reading, read_command
from reinlog.policy.globs import PathTest, wildcard
from reinlog.policy.shell import Command
from reinlog.policy.workspace import has_private_name

DIAGNOSTICS = "preset:diagnostics"
_LOOPBACK = ("localhost", "127.0.0.1", "[::1]")
_HOST_NAME = re.compile(r"(\w[\w.-]*@)?\w[\w.-]*")
# What is piped to s_client is sent to the server, where it could do anything.
_SAYS_NOTHING = (["echo"], ["echo", "Q"], ["echo", "-n"], ["echo", ""])


class Permit(NamedTuple):
    entry: str
    needs_host: bool
    read_only: bool


class NotPermitted(Exception):
    pass


def is_named_host(host: str, patterns: Sequence[str]) -> bool:
    return bool(_HOST_NAME.fullmatch(host)) and any(
        ("@" in host) == ("@" in pattern) and fnmatchcase(host.lower(), pattern.lower()) for pattern in patterns
    )


class HostCommands:
    def __init__(self, entries: Sequence[str], named_hosts: Sequence[str]) -> None:
        self._has_preset = DIAGNOSTICS in entries
        self._entries = {entry: _split(entry) for entry in entries if entry != DIAGNOSTICS}
        self._named_hosts = [host.rpartition("@")[2] for host in named_hosts]
        self.summary = ", ".join([*self._entries, *([*PRESET, "ps"] if self._has_preset else ())])
        self.programs = {words[0] for words in self._entries.values()}
        self.programs |= {name.split()[0] for name, known in PRESET.items() if known.needs_host and self._has_preset}

    def permit(self, command: Command, fed_by: Command | None, can_read: PathTest, is_hidden: PathTest) -> Permit:
        """Raises NotPermitted. The preset shows only what `can_read`, and no wildcard matches what `is_hidden`."""
        argv, reading, reason = command.argv, None, ""
        try:
            reading = read_command(argv)
        except NotHarmless as error:
            reason = str(error)
        for entry, words in self._entries.items():
            if _matches(words, argv, is_hidden, options_are_harmless=reading is not None):
                return Permit(entry, True, reading is not None and not _speaks(reading, fed_by))
        if not self._has_preset:
            raise NotPermitted(f"{shlex.join(argv)[:100]} matches none of them")
        if reading is None:
            raise NotPermitted(reason)
        for file in reading.files:
            if not can_read(file):
                raise NotPermitted(f"{file} is not among the readable paths")
        if reading.connects_to is not None:
            host = re.sub(r":\d+$", "", reading.connects_to)
            if host not in _LOOPBACK and not is_named_host(host, self._named_hosts):
                raise NotPermitted(f"{host} is neither localhost nor a named host")
        if _speaks(reading, fed_by):
            raise NotPermitted("openssl s_client may not be given input")
        return Permit(DIAGNOSTICS, reading.needs_host, True)


def _speaks(reading: Reading, fed_by: Command | None) -> bool:
    return reading.connects_to is not None and fed_by is not None and fed_by.argv not in _SAYS_NOTHING


def _split(entry: str) -> list[str]:
    try:
        words = shlex.split(entry)
    except ValueError as error:
        raise ConfigError(f"host_commands: cannot read {entry!r}: {error}.") from None
    if not words or "*" in words[0] or words[0].startswith("preset:") or {"|", "&&", ";"} & set(words):
        raise ConfigError(
            f"host_commands: {entry!r} must be one command that starts with its name, or {DIAGNOSTICS!r}."
        )
    return words


def _matches(words: list[str], argv: list[str], is_hidden: PathTest, *, options_are_harmless: bool) -> bool:
    """Argument by argument. A last lone * stands for any number of arguments."""
    if words[-1] == "*":
        words = words[:-1] + ["*"] * (len(argv) - len(words) + 1)
    if len(words) != len(argv):
        return False
    for word, argument in zip(words, argv, strict=True):
        if "*" not in word:
            if word != argument:
                return False
        elif (
            not wildcard(word).fullmatch(argument)
            or "\n" in argument
            # A wildcard must not smuggle in an option, climb out of a folder or name a private file.
            or (argument.startswith("-") and not word.startswith("-") and not options_are_harmless)
            or ".." in re.split("[/=]", argument)
            or has_private_name(argument.replace("=", "/"))
            or any(map(is_hidden, {argument, argument.partition("=")[2] or argument}))
        ):
            return False
    return True
