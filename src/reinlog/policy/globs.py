"""Patterns for paths and for plain text, in the model's searches and the user's rules. None can hang."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from functools import cached_property

from reinlog.errors import ToolError

PathTest = Callable[[str], bool]

LONGEST_PATH = 4096  # as for the kernel; also for a glob
_MOST_ALTERNATIVES = 1000
_SPECIAL, _INTRICATE = re.compile(r"[*?\[{\\]"), re.compile(r"[\[{\\]")


def wildcard(pattern: str) -> re.Pattern[str]:
    """For `fullmatch`. * is any text, and nothing else is special."""
    # Atomic groups, so that matching takes linear time whatever the model wrote.
    first, *middle = map(re.escape, pattern.split("*"))
    last = f".*{middle.pop()}" if middle else ""
    return re.compile(first + "".join(f"(?>.*?{part})" for part in middle) + last, re.S)


def compile_glob(pattern: str, *, ignore_case: bool = False) -> PathTest:
    """A pattern without a slash matches a file's name at any depth. Raises ToolError."""
    from wcmatch import glob

    if len(pattern) > LONGEST_PATH:
        raise ToolError(f"A glob can have {LONGEST_PATH:,} characters.")
    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.MATCHBASE | glob.NEGATE | glob.NEGATEALL
    flags |= glob.IGNORECASE if ignore_case else 0
    try:
        matcher = glob.compile(_composed(pattern.removeprefix("./")), flags=flags, limit=_MOST_ALTERNATIVES)
    except Exception as error:  # wcmatch exports no class for passing its limit
        raise ToolError(f"This glob cannot be used: {error}.") from None
    return lambda path: matcher.match(_composed(path))


def _composed(path: str) -> str:
    return unicodedata.normalize("NFC", path)  # unlike text.composed, this keeps bytes that are not UTF-8


class PathPattern:
    """A rule's path, with everything under it. One that forbids is read in every way that it could be meant."""

    def __init__(self, pattern: str, root: str, *, forbids: bool) -> None:
        self._forbids = forbids
        pattern = os.path.expanduser(pattern).rstrip("/") or "/"
        if "/" not in pattern and pattern not in (".", ".."):
            # Such a name is forbidden outside the workspace too.
            self._places = {("/" if forbids else root, f"**/{pattern}"), _split(root, pattern)}
        else:
            # "/x" may mean either the workspace's or the machine's; "//x" is the machine's.
            tops = ["/"] if pattern.startswith("//") else [root, "/"] if pattern.startswith("/") else [root]
            self._places = {_split(top, pattern) for top in tops}
        if forbids:
            if _SPECIAL.search(pattern):  # as in app/[id]/secrets
                self._places |= {(os.path.join(top, rest), "") for top, rest in self._places if "*" not in rest}
            # Searches and the sandbox see only where a link leads.
            self._places |= {(os.path.realpath(top), rest) for top, rest in self._places}
        self.clues = {_clue(top, rest) for top, rest in self._places}  # every match holds one, once folded
        if _INTRICATE.search(pattern) or len(root + pattern) > LONGEST_PATH // 4:
            _ = self._globs  # compiling is slow enough to put off, but not where it may fail

    @cached_property
    def _globs(self) -> list[PathTest]:
        from wcmatch.glob import escape

        patterns = (os.path.join(escape(top), rest).rstrip("/") for top, rest in self._places)
        return [
            compile_glob(pattern + below or "/", ignore_case=self._forbids)
            for pattern in patterns
            for below in ("", "/**")
        ]

    def __call__(self, path: str) -> bool:
        return any(map(_folded(path).__contains__, self.clues)) and any(matches(path) for matches in self._globs)


def _split(top: str, pattern: str) -> tuple[str, str]:
    """The absolute path that a pattern starts with, and the glob that follows it."""
    parts = os.path.normpath(pattern.lstrip("/")).removesuffix("/**").split("/")
    plain = next((index for index, part in enumerate(parts) if _SPECIAL.search(part)), len(parts))
    return os.path.normpath(os.path.join(top, *parts[:plain])), "/".join(parts[plain:])


def _clue(top: str, rest: str) -> str:
    texts = re.split(r"[*?/]", _INTRICATE.split(rest)[0])
    return _folded(max(texts, key=len) or top)


def _folded(path: str) -> str:
    return _composed(path).casefold()


def any_of(patterns: Sequence[PathPattern]) -> PathTest:
    """For every file of a search, so it takes about as long with a thousand patterns as with one."""
    import re2

    options = re2.Options()
    options.encoding, options.max_mem = re2.Options.Encoding.LATIN1, 64 << 20
    clues = re2.Set.SearchSet(options)
    owners = {clues.Add(re2.escape(_as_bytes(clue))): one for one in patterns for clue in one.clues}
    clues.Compile()
    return lambda path: any(owners[index](path) for index in clues.Match(_as_bytes(_folded(path))) or ())


def _as_bytes(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
