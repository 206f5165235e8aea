"""Reading a shell command, in two ways: exactly if it is simple, and as far as possible if it is not."""

import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

_BASH = Language(tree_sitter_bash.language())
# tree-sitter disagrees with bash silently, about heredocs, line continuations and words after a redirect. So its
# tree only proposes the pieces; each piece, and the space between them, must also have one of these exact forms.
_CONTAINERS = ("program", "list", "pipeline", "redirected_statement", "command")
_WORD_NODES = ("command_name", "word", "number", "string", "raw_string", "concatenation")
_WORD = re.compile(r"""(?:[\w@%+=:,./^-]|(?<=\w)~|\\[ -~]|'[^']*'|"(?:[^"$`\\]|\\[^$`]|\$(?="))*")+""")
_REDIRECT = re.compile(r"(0?<|[12]?>) ?/dev/null|2>&1")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]|\\\n")
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "eval", "source", ".")
_WRAPPERS = {"sudo", "doas", "env", "command", "builtin", "exec", "nohup", "nice", "ionice", "time", "timeout"}
_WRAPPERS |= {"xargs", "stdbuf", "setsid", "watch", "find", "flock", "chroot", "busybox", "su", "ssh"}
UNKNOWN = "\0"  # stands for words that are known only when the command runs


class Command(NamedTuple):
    argv: list[str]
    redirects: list[str]


Script = list[tuple[str, list[Command]]]  # pipelines, each with the operator before it


class NotSimple(Exception):
    pass


@lru_cache(maxsize=64)
def _parse(source: str) -> Node:
    return Parser(_BASH).parse(source.encode()).root_node


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def _pieces(root: Node) -> Iterator[Node]:
    stack = [root]
    while stack:
        node = stack.pop()
        if node.type in _CONTAINERS:
            stack += reversed(node.children)
        else:
            yield node


def parse_simple(source: str) -> Script:
    """Literal commands joined by |, &&, || or ;. Raises NotSimple, with the reason, for anything else."""
    source = source.strip(" \t\n")
    if not source or _CONTROL.search(source) or (root := _parse(source)).has_error:
        raise NotSimple("it is not plain, complete shell text")
    data, position = source.encode(), 0
    script: Script = [(";", [Command([], [])])]
    for piece in _pieces(root):
        gap, text, command = data[position : piece.start_byte], _text(piece), script[-1][1][-1]
        position = piece.end_byte
        if gap.strip(b" \t\n"):
            raise NotSimple(f"it holds {gap.decode()!r}")
        if b"\n" in gap and command.argv:
            script.append((";", [command := Command([], [])]))
        if piece.type == "|" and command.argv:
            script[-1][1].append(Command([], []))
        elif piece.type in ("&&", "||", ";") and command.argv:
            script.append((piece.type, [Command([], [])]))
        elif piece.type == "file_redirect" and gap and command.argv and _REDIRECT.fullmatch(text):
            command.redirects.append(text if text[0].isdigit() else f"{'<>'.index(text[0])}{text}")
        elif (
            piece.type in _WORD_NODES and _WORD.fullmatch(text) and (gap or not command.argv) and not command.redirects
        ):
            command.argv.append(shlex.split(text)[0] if re.search(r"""['"\\]""", text) else text)
        else:
            raise NotSimple(f"{text[:60]!r} is not a literal word, an operator (| && || ;) or a redirect to /dev/null")
    if source.endswith(";") and not script[-1][1][0].argv:
        script.pop()
    if position != len(data) or not all(command.argv for _, pipeline in script for command in pipeline):
        raise NotSimple("it is not plain, complete shell text")
    return script


def render(script: Script, prefix: list[str]) -> str:
    """Shell text with exactly this meaning, and with `prefix` before each command."""
    pipelines = (
        f"{operator} " + " | ".join(" ".join([shlex.join(prefix + c.argv), *c.redirects]) for c in pipeline)
        for operator, pipeline in script
    )
    return " ".join(pipelines).removeprefix("; ")


def possible_commands(source: str, depth: int = 3) -> Iterator[list[str]]:
    """Every command that the text may start, for rules that forbid. What cannot be read counts as anything."""
    root = _parse(source.replace("\\\n", ""))
    if root.has_error or not depth:
        yield [UNKNOWN]
    stack = [root]
    while stack and depth:
        node = stack.pop()
        stack += node.children
        if node.type == "heredoc_body" and "`" in _text(node):
            yield [UNKNOWN]
        elif node.type == "command":
            words = [
                _literal(child) for child in node.children if child.type not in ("variable_assignment", "file_redirect")
            ]
            if node.parent and node.parent.type in ("redirected_statement", "pipeline", "list"):
                words += _words_after_redirects(node)
            yield from _unwrapped(words, depth)


def _words_after_redirects(command: Node) -> list[str]:
    """In `git 2>&1 push`, tree-sitter takes `push` for a second target of the redirect."""
    statement = command
    while statement.parent and statement.end_byte == command.end_byte:
        statement = statement.parent
    if statement.type != "redirected_statement":
        return []
    redirects = statement.children_by_field_name("redirect")
    extra = (r.children_by_field_name("destination")[1:] + r.children_by_field_name("argument") for r in redirects)
    return [_literal(word) for words in extra for word in words]


def _literal(node: Node) -> str:
    return shlex.split(text)[0] if _WORD.fullmatch(text := _text(node)) else UNKNOWN


def _unwrapped(words: list[str], depth: int) -> Iterator[list[str]]:
    if not words:
        return
    name = os.path.basename(words[0])
    yield [name, *words[1:]]
    if name != words[0]:
        yield words
    if name in _WRAPPERS:
        # Any later word may be the command; find's is the one after -exec.
        for start in range(1, min(len(words), 50)):
            if name != "find" or words[start - 1].startswith(("-exec", "-ok")):
                rest = words[start:] + [UNKNOWN] * (name in ("xargs", "find"))
                yield from possible_commands(rest[0], depth - 1) if " " in rest[0] else _unwrapped_once(rest, depth)
    else:
        yield from _run_by_shell(name, words[1:], depth)


def _unwrapped_once(words: list[str], depth: int) -> Iterator[list[str]]:
    name = os.path.basename(words[0])
    yield [name, *words[1:]]
    yield from _run_by_shell(name, words[1:], depth)


def _run_by_shell(name: str, arguments: list[str], depth: int) -> Iterator[list[str]]:
    if name in _SHELLS:
        inline = name == "eval" or any(re.fullmatch(r"-\w*c\w*", word) for word in arguments)
        scripts = [" ".join(arguments)] if name == "eval" else [word for word in arguments if not word.startswith("-")]
        if not inline or UNKNOWN in arguments:
            yield [UNKNOWN]  # a file, or standard input
        else:
            for script in scripts:
                yield from possible_commands(script, depth - 1)
