"""The model's regular expressions."""

import unicodedata
from typing import Any

import re2

from reinlog.errors import ToolError


def compile_regex(pattern: str, *, ignore_case: bool) -> Any:
    """An RE2 pattern for UTF-8 bytes: it takes linear time whatever the model wrote, and frees the GIL."""
    options = re2.Options()
    options.log_errors = False
    options.never_nl = options.never_capture = True
    options.case_sensitive = not ignore_case
    # Vietnamese is saved both composed and decomposed. A class such as [ăâ] cannot be decomposed.
    forms = ("NFC",) if "[" in pattern else ("NFC", "NFD")
    spellings = dict.fromkeys([pattern, *(unicodedata.normalize(form, pattern) for form in forms)])  # type: ignore[arg-type]
    try:
        re2.compile(pattern.encode(), options)
        return re2.compile("|".join(f"(?m:{spelling})" for spelling in spellings).encode(), options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace")
        raise ToolError(
            f"Invalid regular expression ({reason}). Lookaround and backreferences are not supported."
        ) from None
