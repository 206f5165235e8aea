"""The model's regular expressions."""

import re
from collections.abc import Iterator
from itertools import product

import re2
import stringzilla

from reinlog.errors import ToolError
from reinlog.text import normalized

_BYTES_PER_CANDIDATE = 1_500  # asking RE2 about one line takes as long as letting it read this much
_LONGEST_PATTERN = 50_000
_SHORTEST_CLUE, _MOST_CLUES = 3, 24
_TOKEN = re.compile(
    r"""(?P<other>\\[dDwWsSbBt]|\[\^?(?:[^][\\]|\\.)+\]|[.^$])
    | (?P<repeat>[*+?]|\{\d+(?:,\d*)?\})
    | (?P<open>\(\?:|\((?!\?)) | (?P<close>\)) | (?P<or>\|)
    | \\(?P<escaped>[!-/:-@\[-`{-~]) | (?P<letter>[^\\(\[{\n]) | (?P<unknown>.)""",
    re.X | re.S,
)
_LOWER_CASE = bytes(range(256)).lower()


class LinePattern:
    """A pattern for UTF-8 lines. RE2 decides what matches: it takes linear time whatever the model wrote.

    Most patterns hold some literal text. Looking for that first is some fifty times as fast as RE2.
    """

    def __init__(self, pattern: str, *, ignore_case: bool) -> None:
        if len(pattern) > _LONGEST_PATTERN:
            raise ToolError(f"A regular expression can have {_LONGEST_PATTERN:,} characters.")
        # Vietnamese is saved both composed and decomposed. A class such as [ăâ] cannot be decomposed.
        decomposed = pattern if "[" in pattern else normalized("NFD", pattern)
        spellings = dict.fromkeys([pattern, normalized("NFC", pattern), decomposed])
        options = re2.Options()
        options.log_errors = False
        options.never_nl = options.never_capture = True
        options.case_sensitive = not ignore_case
        try:
            re2.compile(pattern.encode(), options)
            self.search = re2.compile("|".join(f"(?m:{one})" for one in spellings).encode(), options).search
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
            raise ToolError(
                f"Invalid regular expression ({reason}). Lookaround and backreferences are not supported."
            ) from None
        self._ignore_case = ignore_case
        self._clues = _clues("|".join(spellings), ignore_case)
        self._is_literal = not ignore_case and not re.search(r"[\\.^$*+?{\[(]", pattern)

    def lines(self, run: bytearray) -> Iterator[tuple[int, int]]:
        """For each line that matches, where a match starts and where the line ends."""
        if (candidates := self._skim(run)) is None:
            position, last = 0, len(run) - 1
            while position <= last and (match := self.search(run, position, last)):
                position = run.index(b"\n", match.start()) + 1
                yield match.start(), position - 1
            return
        for end, clue in sorted(candidates.items()):
            if self._is_literal:
                yield clue, end
            elif match := self.search(run, run.rfind(b"\n", 0, clue) + 1, end):
                yield match.start(), end

    def _skim(self, run: bytearray) -> dict[int, int] | None:
        """Where a clue is in each line that has one, by the line's end; or None if RE2 is better off alone."""
        if not self._clues:
            return None
        text = stringzilla.translate(run, _LOWER_CASE) if self._ignore_case else run
        most = len(run) if self._is_literal else len(run) // _BYTES_PER_CANDIDATE
        found: dict[int, int] = {}
        for clue in self._clues:
            end = 0
            while (start := stringzilla.find(text, clue, end)) >= 0:
                found[end := run.index(b"\n", start)] = start
                if len(found) > most:
                    return None
        return found


def _clues(pattern: str, ignore_case: bool) -> set[bytes]:
    """Texts of which every match holds one. Empty if there are none, or the syntax is beyond this reading."""
    branches, depth = [[""]], 0
    for token in _TOKEN.finditer(pattern):
        kind, texts = token.lastgroup, branches[-1]
        depth += (kind == "open") - (kind == "close")
        if kind == "unknown":
            return set()
        if kind == "or" and not depth:
            branches.append([""])
        elif kind in ("letter", "escaped") and not depth:
            texts[-1] += token[kind]
        else:
            texts[-1:] = [texts[-1][:-1] if kind == "repeat" else texts[-1], ""]
    clues: set[bytes] = set()
    for texts in branches:
        best = max(
            (piece for text in texts for piece in _pieces(text, ignore_case)), key=lambda piece: len(piece.encode())
        )
        if len(best.encode()) < _SHORTEST_CLUE:
            return set()
        cases = ({c, c.lower(), c.upper()} if ignore_case else {c} for c in best)
        forms = product(*({c.encode().lower() if ignore_case else c.encode() for c in case} for case in cases))
        clues.update(map(b"".join, forms))
    return clues if len(clues) <= _MOST_CLUES else set()


def _pieces(text: str, ignore_case: bool) -> list[str]:
    """Only ASCII is lowered before the search, so each other letter doubles the clues. A piece has at most one."""
    cased = [i for i, c in enumerate(text) if ignore_case and not c.isascii() and c.lower() != c.upper()]
    edges = [-1, *cased, len(text)]
    return [text[before + 1 : after] for before, after in zip(edges, edges[2:], strict=False)] or [text]
