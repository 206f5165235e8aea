"""What any shell text may run, for rules that forbid. What cannot be read counts as anything."""

import os
import re
from collections.abc import Iterator
from itertools import filterfalse, islice, pairwise, takewhile

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from reinlog.policy.shell import LONGEST_COMMAND, WORD, NotSimple, parse_simple, unquote

_BASH = Language(tree_sitter_bash.language())
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "eval", "trap", "source", ".")
# These take only options, settings and durations before their command.
_PLAIN_WRAPPERS = {"sudo", "doas", "env", "command", "builtin", "exec", "nohup", "nice", "ionice", "time", "timeout"}
_PLAIN_WRAPPERS |= {"xargs", "stdbuf", "setsid", "busybox"}
# After `!` or `time`, tree-sitter takes keywords for commands.
_PLAIN_WRAPPERS |= {"if", "then", "elif", "else", "while", "until", "do"}
_WRAPPERS = _PLAIN_WRAPPERS | {"watch", "find", "flock", "chroot", "su", "ssh", "coproc", "taskset", "chrt", "strace"}
_OPTION = re.compile(r"-[\w-]+")
_PROGRAM = re.compile(r"(?!inf)[A-Za-z_/][^=]*")
_SUBSTITUTION = re.compile(r"\$\(|`")
_SPLIT_OPERATOR = re.compile(r"[$<>]\\\n")
_ESCAPE = re.compile(r"\\.", re.S)
_SPLITS_A_STRING = re.compile(r"-\w*S|--s")
_MOST_WORDS, _MOST_COMMANDS, _DEEPEST = 50, 2_000, 3
UNKNOWN = "\0"  # stands for words that are known only when the command runs


def started_by(source: str) -> list[tuple[str, set[str]]]:
    """Each literal command with those that it may start. For any other text, "" with whatever that may start."""
    if len(source) > LONGEST_COMMAND:
        return [("", {UNKNOWN})]
    try:
        literal = [command.argv for _, pipeline in parse_simple(source) for command in pipeline]
        parts = [(" ".join(argv), unwrapped(argv, _DEEPEST)) for argv in literal]
    except NotSimple:
        parts = [("", possible_commands(source, _DEEPEST))]
    found, room = [], _MOST_COMMANDS
    for own, commands in parts:
        started = [" ".join(words) for words in islice(commands, room + 1)]
        found.append((own, set(started)))
        if (room := room - len(started)) < 0:
            return [*found, ("", {UNKNOWN})]
    return found


def _text(node: Node) -> str:
    return (node.text or b"").decode()


def possible_commands(source: str, depth: int) -> Iterator[list[str]]:
    root = Parser(_BASH).parse(source.encode()).root_node
    if root.has_error or not depth or _SPLIT_OPERATOR.search(source):
        yield [UNKNOWN]
    stack = [root]
    trailing: dict[int, list[str]] = {}  # by where their command ends
    while stack and depth:
        node = stack.pop()
        if _is_quoted(node):
            continue
        stack += node.children
        if _is_misread(node):
            yield [UNKNOWN]
        if node.type == "redirected_statement":
            trailing[node.children[0].end_byte] = _words_after_redirects(node)
        elif node.type == "command":
            words = [
                _literal(child)
                for child in node.children
                if child.type not in ("variable_assignment", "file_redirect", "herestring_redirect")
            ]
            yield from unwrapped(words + trailing.get(node.end_byte, []), depth)


def _is_quoted(node: Node) -> bool:
    if node.type == "heredoc_body" and node.parent:
        return any(
            child.type == "heredoc_start" and re.search("['\"\\\\]", _text(child)) for child in node.parent.children
        )
    return node.type in ("raw_string", "ansi_c_string", "comment")


def _is_misread(node: Node) -> bool:
    """Where tree-sitter-bash takes for plain text what bash would run, and reports no error."""
    if node.type == "heredoc_body" and node.children:
        text = _ESCAPE.sub("", _text(node))
        return "`" in text or text.count("$(") > sum(
            _text(child).count("$(") for child in node.children if child.type != "heredoc_content"
        )
    if node.type == "command_substitution":  # there, bash first takes away one level of backslashes
        return node.children[0].type == "`" and "\\" in _text(node)
    if node.type in ("command", "file_redirect", "redirected_statement"):
        return any(
            one.end_point.row != next_one.start_point.row and not _is_continued(node, one, next_one)
            for one, next_one in pairwise(node.children)
        )
    if node.child_count or not node.is_named:
        return False
    return bool(_SUBSTITUTION.search(_ESCAPE.sub("", text := _text(node)))) or (node.type == "word" and "\n" in text)


def _is_continued(node: Node, one: Node, following: Node) -> bool:
    gap = (node.text or b"")[one.end_byte - node.start_byte : following.start_byte - node.start_byte]
    return bool((rest := gap.replace(b"\\\n", b"")) and b"\n" not in rest)


def _words_after_redirects(statement: Node) -> list[str]:
    """In `git 2>&1 push`, tree-sitter takes `push` for a second target of the redirect."""
    words = []
    for redirect in statement.children_by_field_name("redirect"):
        has_target = not any(child.type in (">&-", "<&-") for child in redirect.children)
        words += redirect.children_by_field_name("destination")[has_target:] + redirect.children_by_field_name(
            "argument"
        )
    return [_literal(word) for word in words]


def _literal(node: Node) -> str:
    text = _text(node)
    return text if text == "-I{}" else unquote(text) if WORD.fullmatch(text) and "\\\n" not in text else UNKNOWN


def unwrapped(words: list[str], depth: int) -> Iterator[list[str]]:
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
    names: set[str] = set()
    for start in range(1, min(len(words), _MOST_WORDS)):
        before, word, name = words[start - 1], words[start], os.path.basename(words[start])
        names.add(os.path.basename(before))
        if _SPLITS_A_STRING.match(word) and "env" in names:
            yield [UNKNOWN]
        if wrapper != "find" or before.startswith(("-exec", "-ok")):
            rest = [*takewhile(";".__ne__, words[start:])] if "find" in names else words[start:]
            rest += [UNKNOWN] * (adds_words or not rest)
            yield from possible_commands(word, depth - 1) if " " in word else _unwrapped_once(rest, depth)
            wrapper = name if wrapper == "find" and name in _WRAPPERS else wrapper
        if name in _WRAPPERS:
            is_plain, adds_words = is_plain and name in _PLAIN_WRAPPERS, adds_words or name in ("xargs", "find")
        elif is_plain and _PROGRAM.fullmatch(word) and not _OPTION.fullmatch(before):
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
        scripts = [" ".join(arguments)] if name == "eval" else list(filterfalse(_OPTION.fullmatch, arguments))
        if not inline or UNKNOWN in arguments:
            yield [UNKNOWN]  # a file, or standard input
        else:
            for script in scripts:
                yield from possible_commands(script, depth - 1)
