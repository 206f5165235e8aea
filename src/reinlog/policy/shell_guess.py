"""What any shell text may run, for rules that forbid. What cannot be read counts as anything."""

import os
import re
from collections.abc import Iterator

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from reinlog.policy.shell import WORD, unquote

_BASH = Language(tree_sitter_bash.language())
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "eval", "trap", "source", ".")
# These take only options, settings and durations before their command.
_PLAIN_WRAPPERS = {"sudo", "doas", "env", "command", "builtin", "exec", "nohup", "nice", "ionice", "time", "timeout"}
_PLAIN_WRAPPERS |= {"xargs", "stdbuf", "setsid", "busybox"}
_WRAPPERS = _PLAIN_WRAPPERS | {"watch", "find", "flock", "chroot", "su", "ssh"}
_MAY_TAKE_A_VALUE = re.compile(r"-[\w-]+")
_PROGRAM = re.compile(r"(?!inf)[A-Za-z_/][^=]*")
_MOST_WORDS = 50
_DEEPEST = 3
UNKNOWN = "\0"  # stands for words that are known only when the command runs


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def possible_commands(source: str, depth: int = _DEEPEST) -> Iterator[list[str]]:
    root = Parser(_BASH).parse(source.replace("\\\n", "").encode()).root_node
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
            yield from unwrapped(words, depth)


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
    text = _text(node)
    return text if text == "-I{}" else unquote(text) if WORD.fullmatch(text) else UNKNOWN


def unwrapped(words: list[str], depth: int = _DEEPEST) -> Iterator[list[str]]:
    """A command, and those that it may start in its turn."""
    if not words:
        return
    name = os.path.basename(words[0])
    yield [name, *words[1:]]
    if name != words[0]:
        yield words
    if name not in _WRAPPERS:
        yield from _run_by_shell(name, words[1:], depth)
    elif words[:2] not in (["command", "-v"], ["command", "-V"]):
        yield from _wrapped(name, words, depth)


def _wrapped(wrapper: str, words: list[str], depth: int) -> Iterator[list[str]]:
    """Any later word may be the command, until one surely is. find's is the one after -exec."""
    is_plain, adds_words = wrapper in _PLAIN_WRAPPERS, wrapper in ("xargs", "find")
    for start in range(1, min(len(words), _MOST_WORDS)):
        before, word, name = words[start - 1], words[start], os.path.basename(words[start])
        if wrapper != "find" or before.startswith(("-exec", "-ok")):
            rest = words[start:] + [UNKNOWN] * adds_words
            yield from possible_commands(word, depth - 1) if " " in word else _unwrapped_once(rest, depth)
            wrapper = name if wrapper == "find" and name in _WRAPPERS else wrapper
        if name in _WRAPPERS:
            is_plain, adds_words = is_plain and name in _PLAIN_WRAPPERS, adds_words or name in ("xargs", "find")
        elif is_plain and _PROGRAM.fullmatch(word) and not _MAY_TAKE_A_VALUE.fullmatch(before):
            return
    if len(words) > _MOST_WORDS:
        yield [UNKNOWN]


def _unwrapped_once(words: list[str], depth: int) -> Iterator[list[str]]:
    name = os.path.basename(words[0])
    yield [name, *words[1:]]
    yield from _run_by_shell(name, words[1:], depth)


def _run_by_shell(name: str, arguments: list[str], depth: int) -> Iterator[list[str]]:
    if name in _SHELLS:
        inline = name in ("eval", "trap") or any(re.fullmatch(r"-\w*c\w*", word) for word in arguments)
        scripts = [" ".join(arguments)] if name == "eval" else [word for word in arguments if not word.startswith("-")]
        if not inline or UNKNOWN in arguments:
            yield [UNKNOWN]  # a file, or standard input
        else:
            for script in scripts:
                yield from possible_commands(script, depth - 1)
