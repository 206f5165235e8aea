"""A user's JSON value, such as metadata or a filter, in the form in which it is stored and compared."""

from typing import Any

import msgspec

from reinlog.text import composed

MAX_DEPTH = 100


def normalised(value: object, name: str) -> Any:
    """Raises ValueError."""
    try:
        return _composed(msgspec.to_builtins(value, str_keys=True), MAX_DEPTH)
    except RecursionError:
        raise ValueError(f"{name} is nested more than {MAX_DEPTH} deep") from None
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name} must hold only JSON values: {error}") from None


def _composed(value: Any, depth: int) -> Any:
    """String by string: in encoded JSON, a tone mark after a line break would join the n of its escape."""
    if isinstance(value, str):
        return composed(value)
    if not isinstance(value, (dict, list, tuple)):
        return value
    if not depth:
        raise RecursionError
    if isinstance(value, dict):
        return {composed(key): _composed(inner, depth - 1) for key, inner in value.items()}
    return [_composed(inner, depth - 1) for inner in value]
