"""Permission rules, such as `Bash(git log *)`."""

import os
import re
from collections.abc import Collection
from decimal import Decimal
from enum import Enum
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, NamedTuple

from msgspec import Struct

from reinlog.errors import ConfigError, ToolError
from reinlog.events import Json
from reinlog.policy.globs import LONGEST_PATH, PathPattern, any_of, wildcard
from reinlog.policy.shell_guess import UNKNOWN, started_by
from reinlog.policy.workspace import Workspace
from reinlog.text import composed, did_you_mean

_RULE = re.compile(r"([\w*.-]+)(?:\((.*)\))?", re.S)
# A rule on a path covers every tool that reads it, or every tool that changes it.
_READERS, _WRITERS = ("Read", "Grep", "Glob"), ("Write", "Edit")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_FETCHERS = ("Http", "WebFetch")
_NAMED_ARGUMENT = re.compile(r"(command|file_path|path) ?:(?!\*$)")
_URL = re.compile(r"domain:|https?://|\*")


class Permissions(Struct, forbid_unknown_fields=True):
    allow: list[str] = []
    ask: list[str] = []
    deny: list[str] = []


class Verdict(NamedTuple):
    decision: Literal["allow", "ask", "deny"]
    reason: str
    is_blanket: bool = False  # the rule covers a whole tool, so a hook's allow can make an exception


class Rule:
    def __init__(self, text: str, workspace: Workspace, *, forbids: bool) -> None:
        if not (parts := _RULE.fullmatch(text.strip())) or (parts[2] is not None and not parts[2].strip()):
            raise ConfigError(f"permissions: cannot read {text!r:.200}. Write Tool or Tool(pattern).")
        self.text, self.tool, self.pattern = text, parts[1], composed(parts[2] or "*").strip()
        self.pattern = "" if self.pattern == "*" else self.pattern
        self._forbids = forbids
        self.parameter: str | None = None
        self.matches_path: PathPattern | None = None
        if self.tool in ("Bash", *_READERS, *_WRITERS) and (named := _NAMED_ARGUMENT.match(self.pattern)):
            raise ConfigError(f"permissions: in {text!r}, leave out {named[0]!r}.")
        if self.tool == "Bash":
            self.pattern = " ".join(re.sub(r":\*$", " *", self.pattern).split())
        elif self.pattern and self.tool in _READERS + _WRITERS:
            try:
                self.matches_path = PathPattern(self.pattern, str(workspace.root), forbids=forbids)
            except (ToolError, ValueError) as error:
                raise ConfigError(f"permissions: in {text!r:.200}: {error}") from None
        elif self.pattern and not (self.tool in _FETCHERS and _URL.match(self.pattern)):
            self.parameter, _, self.pattern = (part.strip() for part in self.pattern.partition(":"))
            if not self.parameter or not self.pattern:
                raise ConfigError(f"permissions: for this tool, write {self.tool}(parameter:pattern), not {text!r}.")
            if (self.tool, self.parameter) == ("Http", "method"):
                self.pattern = self.pattern.upper()
        self._start, self._without_arguments = self.pattern.partition("*")[0], self.pattern.removesuffix(" *")

    @cached_property
    def _wildcard(self) -> re.Pattern[str]:
        return wildcard(self.pattern)

    def names(self, tool: str) -> bool:
        if self.matches_path:
            changes_what_it_reads = self._forbids and self.tool == "Read" and tool in _WRITERS
            return tool in (_READERS if self.tool in _READERS else _WRITERS) or changes_what_it_reads
        return fnmatchcase(tool, self.tool) or (self.tool.startswith("mcp__") and tool.startswith(f"{self.tool}__"))

    def matches(self, arguments: Json, paths: set[str]) -> bool:
        """For any tool but Bash. A rule that forbids needs one spelling to match, and one that allows needs all."""
        if not self.pattern:
            return True
        if self.matches_path:
            return (any if self._forbids else all)(map(self.matches_path, paths)) if paths else self._forbids
        if self.parameter is None:
            return self._matches_url(str(arguments.get("url", "")))
        return self._matches_value(arguments.get(self.parameter))

    def _matches_value(self, value: object) -> bool:
        if isinstance(value, list | tuple | set | frozenset) and value:
            return (any if self._forbids else all)(map(self._matches_value, value))
        if isinstance(value, int | float | Decimal) and not isinstance(value, bool) and _NUMBER.fullmatch(self.pattern):
            return Decimal(str(value)) == Decimal(self.pattern)
        return bool(self._wildcard.fullmatch(composed(_as_text(value))))

    def _matches_url(self, text: str) -> bool:
        from yarl import URL

        try:
            url = URL(text.strip()).with_fragment(None)
            names = [(name or "").rstrip(".") for name in (url.host, url.raw_host)]
        except ValueError:
            return self._forbids
        if self.pattern.startswith("domain:"):
            pattern = self.pattern.removeprefix("domain:").strip().lower().rstrip(".")
            return any(fnmatchcase(name + port, pattern) for name in names for port in ("", f":{url.port}"))
        spellings = [str(url), url.human_repr()]
        if self._forbids:  # the same server may be named in several ways, and many read // in a path as /
            origins = [f"{url.scheme}://{name}:{url.port}" for name in names]
            origins += [f"{url.scheme}://{name}" for name in names if url.is_default_port()]
            paths = [url.raw_path_qs, url.path_qs]
            paths += [re.sub("//+", "/", path) for path in paths]
            spellings += [origin + path for origin in origins for path in paths]
        return any(map(self._wildcard.fullmatch, spellings))

    def matches_command(self, text: str) -> bool:
        start = self._start
        if text.startswith(start) and self._wildcard.fullmatch(text):
            return True
        if UNKNOWN not in text:
            return text == self._without_arguments
        # An unknown word could be anything, so it matches if what comes before it could. It could also be no word.
        known = text.partition(UNKNOWN)[0]
        return f"{start} ".startswith(known) or (start != self.pattern and known.startswith(start))

    def is_exception_to(self, other: "Rule") -> bool:
        """Whether this rule covers only a part of what the other covers."""
        if (self.tool, self.parameter, self.pattern) == (other.tool, other.parameter, other.pattern):
            return False
        if not other.pattern:
            return bool(self.pattern) or other.names(self.tool)
        return self.parameter == other.parameter and bool(self.pattern and other._wildcard.fullmatch(self.pattern))


def _as_text(value: object) -> str:
    """A validated argument as a rule would spell it."""
    value = value.value if isinstance(value, Enum) else value
    return value if isinstance(value, str) else str(value).lower() if isinstance(value, bool) else str(value)


def _path_in(arguments: Json, workspace: Workspace) -> str:
    return os.path.join(workspace.root, str(arguments.get("file_path") or arguments.get("path") or "."))


def _spellings(path: str) -> set[str]:
    """As written, and with its links followed. Empty for what cannot be a path."""
    return set() if len(path) > LONGEST_PATH or "\0" in path else {os.path.normpath(path), os.path.realpath(path)}


class Rules:
    def __init__(self, permissions: Permissions, workspace: Workspace, parent: "Rules | None" = None) -> None:
        self._workspace, self._parent = workspace, parent
        self._allow = [Rule(text, workspace, forbids=False) for text in permissions.allow]
        self._ask = [Rule(text, workspace, forbids=True) for text in permissions.ask]
        self._deny = [Rule(text, workspace, forbids=True) for text in permissions.deny]
        self._by_tool: dict[str, tuple[list[Rule], ...]] = {}
        # A search or a sandboxed command would otherwise show what a rule keeps from Read.
        if kept := [r.matches_path for r in self._ask + self._deny if r.matches_path and r.tool in _READERS]:
            workspace.unlisted.append(any_of(kept))

    def check_names(self, schemas: dict[str, Json], other_names: Collection[str]) -> None:
        """A misspelt rule would forbid nothing, in silence."""
        names = [*schemas, *other_names]
        for rule in self._allow + self._ask + self._deny:
            if "*" not in rule.tool and not any(map(rule.names, names)):
                raise ConfigError(f"permissions: {rule.text!r} names no tool.{did_you_mean(rule.tool, names)}")
            parameters = schemas.get(rule.tool, {}).get("properties")
            if rule.parameter and parameters is not None and rule.parameter not in parameters:
                hint = did_you_mean(rule.parameter, parameters) or f" It has: {', '.join(parameters) or 'none'}."
                raise ConfigError(f"permissions: in {rule.text!r}, the tool has no such parameter.{hint}")

    def decide(self, tool: str, real_name: str, arguments: Json) -> Verdict | None:
        """None if no rule applies. A subagent's own rules and hooks make no exception to its parent's."""
        own = self._decide(tool, real_name, arguments)
        if self._parent is None or (own and own.decision == "deny"):
            return own
        if tool in _READERS + _WRITERS:  # the parent may have another workspace
            arguments = {"file_path": _path_in(arguments, self._workspace)}
        above = self._parent.decide(tool, real_name, arguments)
        return above._replace(is_blanket=False) if above and above.decision != "allow" else own

    def _decide(self, tool: str, real_name: str, arguments: Json) -> Verdict | None:
        if tool not in self._by_tool:
            self._by_tool[tool] = tuple(
                [r for r in rules if r.names(tool) or r.names(real_name)]
                for rules in (self._deny, self._ask, self._allow)
            )
        deny, ask, allow = self._by_tool[tool]
        if not (deny or ask or allow):
            return None
        if tool == "Bash":
            return _decide_command(str(arguments.get("command", "")), deny, ask, allow)
        paths = _spellings(_path_in(arguments, self._workspace)) if tool in _READERS + _WRITERS else set()
        matching = ([rule for rule in rules if rule.matches(arguments, paths)] for rules in (deny, ask, allow))
        return _weigh(*matching)


def _weigh(deny: list[Rule], ask: list[Rule], allow: list[Rule]) -> Verdict | None:
    if deny:
        return Verdict("deny", f"deny rule {deny[0].text}")
    standing = [rule for rule in ask if not any(other.is_exception_to(rule) for other in allow)]
    if standing:
        rule = max(standing, key=lambda rule: bool(rule.pattern))
        return Verdict("ask", f"ask rule {rule.text}", not rule.pattern)
    return Verdict("allow", f"allow rule {allow[0].text}") if allow else None


def _decide_command(source: str, deny: list[Rule], ask: list[Rule], allow: list[Rule]) -> Verdict | None:
    def matching(rules: list[Rule], commands: Collection[str]) -> list[Rule]:
        return [rule for rule in rules if not rule.pattern or any(map(rule.matches_command, commands))]

    parts = started_by(composed(source))
    possible = {command for _, started in parts for command in started}
    if denying := matching(deny, possible):
        certain = matching(denying, [command for command in possible if UNKNOWN not in command])
        doubt = "" if certain else ", which may apply: write the command out in literal words"
        return Verdict("deny", f"deny rule {(certain or denying)[0].text}{doubt}")
    # Approval is skipped only if each command that needs it is allowed, in literal words.
    verdicts = [_weigh([], matching(ask, started), matching(allow, [own] if own else [])) for own, started in parts]
    return min(filter(None, verdicts), key=lambda v: (v.decision != "ask", v.is_blanket), default=None)
