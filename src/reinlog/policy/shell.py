"""The small part of the shell language that may run outside the sandbox: literal commands, joined.

It has a grammar of its own, because tree-sitter-bash disagrees with bash silently: about backticks in heredocs, line
continuations and words after a redirect. Whatever is not written here is refused.
"""

import re
import shlex
from functools import lru_cache
from typing import NamedTuple

LONGEST_COMMAND = 30_000  # at four bytes each, within the 128 KiB that Linux takes in one argument
WORD = re.compile(r"""(?:[\w@%+=:,./^-]|(?<=\w)~|\\[ -~]|'[^']*'|"(?:[^"$`\\]|\\[^$`]|\$(?="))*")++""")
_QUOTED = re.compile(r"""\\(.)|'([^']*)'|"((?:[^"\\]|\\.)*)\"""", re.S)
_ESCAPED = re.compile(r'\\(["\\])')
_END = r"(?=[ \t\n|;]|&&|\Z)"
_TOKEN = re.compile(
    rf"[ \t]*(?:(?P<redirect>(?:(?:0?<|[12]?>) ?/dev/null|2>&1){_END})|(?P<word>{WORD.pattern}){_END}"
    r"|(?P<operator>&&|\|\||[|;\n])[ \t\n]*|(?P<other>\S+|.))"
)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f]|\\\n")
# To the shell, these are not the names of programs.
_NOT_A_PROGRAM = re.compile(
    r"\w+\+?=.*|case|coproc|do|done|elif|else|esac|fi|for|function|if|in|select|then|until|while", re.S
)


class Command(NamedTuple):
    argv: list[str]
    redirects: list[str]


Script = list[tuple[str, list[Command]]]  # pipelines, each with the operator before it


class NotSimple(Exception):
    pass


def parse_simple(source: str) -> Script:
    """Literal commands joined by |, &&, || or ;. Raises NotSimple, with the reason, for anything else."""
    if isinstance(found := _simple_or_why_not(source), str):
        raise NotSimple(found)
    return found


@lru_cache(maxsize=64)  # rules, routing and the run itself each ask
def _simple_or_why_not(source: str) -> Script | str:
    try:
        return _read_simple(source)
    except NotSimple as reason:
        return str(reason)


def unquote(word: str) -> str:
    return _QUOTED.sub(lambda part: part[1] or part[2] or _ESCAPED.sub(r"\1", part[3] or ""), word)


def _read_simple(source: str) -> Script:
    if _CONTROL.search(source):
        raise NotSimple("it holds a control character or a line continuation")
    script: Script = [(";", [command := Command([], [])])]
    for token in _TOKEN.finditer(source.lstrip(" \t\n") + "\n"):
        kind = token.lastgroup or "other"
        text = token[kind]
        if kind == "word" and not command.redirects and (command.argv or not _NOT_A_PROGRAM.fullmatch(text)):
            command.argv.append(unquote(text))
        elif kind == "redirect" and command.argv:
            command.redirects.append(text if text[0].isdigit() else f"{'<>'.index(text[0])}{text}")
        elif kind == "operator" and command.argv:
            command = Command([], [])
            if text == "|":
                script[-1][1].append(command)
            else:
                script.append((text.replace("\n", ";"), [command]))
        else:
            raise NotSimple(f"{text[:60]!r} is not a literal word, an operator (| && || ;) or a redirect to /dev/null")
    if script.pop() != (";", [Command([], [])]):
        raise NotSimple("it is incomplete")
    return script


def render(script: Script, prefix: list[str]) -> str:
    """Shell text with exactly this meaning, and with `prefix` before each command."""
    pipelines = (
        f"{operator} " + " | ".join(" ".join([shlex.join(prefix + c.argv), *c.redirects]) for c in pipeline)
        for operator, pipeline in script
    )
    return " ".join(pipelines).removeprefix("; ")
