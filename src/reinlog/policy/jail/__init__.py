"""Code for helper processes. They import this package by itself, so it may use only the standard library."""

import os
import sys


def helper_command(module: str) -> list[str]:
    """Starts one of these modules without site-packages, the environment's Python settings, or reinlog."""
    folder = os.path.dirname(os.path.dirname(__file__))
    return [
        sys.executable,
        "-I",
        "-S",
        "-c",
        f"import sys; sys.path.append({folder!r}); from jail.{module} import main; main()",
    ]
