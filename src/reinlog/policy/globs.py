"""Path patterns, for the model's searches and the user's rules."""

import unicodedata
from collections.abc import Callable


def compile_glob(pattern: str, *, ignore_case: bool = False) -> Callable[[str], bool]:
    """A pattern without a slash matches a file's name at any depth."""
    from wcmatch import glob

    flags = glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB | glob.MATCHBASE | glob.NEGATE | glob.NEGATEALL
    flags |= glob.IGNORECASE if ignore_case else 0
    matcher = glob.compile(unicodedata.normalize("NFC", pattern.removeprefix("./")), flags=flags)
    return lambda path: matcher.match(unicodedata.normalize("NFC", path))
