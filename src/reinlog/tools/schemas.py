"""JSON Schemas with their validators, from Pydantic models or as given. Heavy imports wait for first use."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import unquote

from reinlog.checks import is_shallow
from reinlog.errors import ConfigError
from reinlog.events import Json, encode

if TYPE_CHECKING:
    from pydantic import BaseModel

_DEEPEST = 100
_MOST_PROBLEMS = 10
_MOST_SCHEMA_BYTES, _MOST_BRANCHES = 2 << 20, 50_000
COMBINATIONS = ("allOf", "anyOf", "oneOf")
_NAMED_SCHEMAS = ("properties", "$defs", "patternProperties")
_LITERAL_VALUES = ("default", "const", "enum", "examples")


class Invalid(Exception):
    """A value does not fit its schema. The message is written for the model."""

    def __init__(self, problems: Iterable[tuple[Sequence[object], str]]) -> None:
        first = islice(problems, _MOST_PROBLEMS)
        lines = (f"{'.'.join(map(str, path))}: {message}" if path else message for path, message in first)
        super().__init__("; ".join(line[:300] for line in lines))


class Shape(NamedTuple):
    schema: Json
    validate: Callable[[Any], Any]  # returns the typed value, or raises Invalid


def is_model(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "model_validate_json")


def shape_of_model(model: "type[BaseModel]") -> Shape:
    from pydantic import ValidationError

    def validate(value: Any) -> Any:
        try:
            # As JSON, where even a strict model accepts a date or an enum written as a string.
            return model.model_validate_json(encode(value))
        except ValidationError as error:
            raise Invalid((problem["loc"], problem["msg"]) for problem in error.errors()) from None
        except Exception as error:  # the user's own validators can raise anything
            raise Invalid([((), repr(error))]) from error

    schema = _without_titles(model.model_json_schema())
    if reference := schema.pop("$ref", None):  # a recursive model; providers want the object itself on top
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    return Shape(schema, validate)


def shape_of_schema(schema: Json, owner: str) -> Shape:
    import jsonschema_rs

    def refuse(uri: str) -> Any:
        raise ValueError(f"it refers to {uri}, and schemas are never fetched")

    try:
        _check_size(schema)
        validator = jsonschema_rs.validator_for(schema, retriever=refuse, validate_formats=True)
    except RecursionError:
        raise ConfigError(f"{owner}: this is not a usable JSON Schema: it nests too deeply.") from None
    except (ValueError, TypeError, jsonschema_rs.ReferencingError) as error:
        raise ConfigError(f"{owner}: this is not a usable JSON Schema: {str(error).splitlines()[0]}") from None

    def validate(value: Any) -> Any:
        if not validator.is_valid(value):
            raise Invalid((problem.instance_path, problem.message) for problem in validator.iter_errors(value))
        return value

    return Shape(schema, validate)


def _check_size(schema: Json) -> None:
    """The validator cannot be interrupted, and ends the process when it runs out of memory."""
    if not is_shallow([schema], _DEEPEST):
        raise RecursionError
    if len(encode(schema)) > _MOST_SCHEMA_BYTES:
        raise ValueError(f"it has over {_MOST_SCHEMA_BYTES >> 20} MB.")
    counts: dict[int, int] = {}

    def branches(part: Json) -> int:
        """How many schemas one value is checked against. References can double that at each step."""
        if id(part) not in counts:
            counts[id(part)] = 1  # in a cycle
            counts[id(part)] = 1 + sum(map(branches, applied_with(part, schema)))
        return counts[id(part)]

    waiting: list[Any] = [schema]
    while waiting:
        if isinstance(part := waiting.pop(), dict):
            if branches(part) > _MOST_BRANCHES:
                raise ValueError(f"it checks one value against over {_MOST_BRANCHES:,} schemas.")
            waiting += part.values()
        elif isinstance(part, list):
            waiting += part


def applied_with(part: Json, whole: Json) -> list[Json]:
    """The schemas that apply to the same value as `part` does."""
    found = [part.get(key) for key in ("not", "if", "then", "else")]
    found += [inner for key in COMBINATIONS if isinstance(part.get(key), list) for inner in part[key]]
    if isinstance(reference := part.get("$ref"), str) and reference.startswith("#/"):
        target: Any = whole
        with suppress(LookupError, TypeError, ValueError):
            for step in unquote(reference).split("/")[1:]:
                target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
            found.append(target)
    return [inner for inner in found if isinstance(inner, dict)]


def _without_titles(schema: Any) -> Any:
    """Pydantic repeats every name as a title, which every request would pay for."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    slim = {}
    for key, value in schema.items():
        if key in _NAMED_SCHEMAS:
            slim[key] = {name: _without_titles(inner) for name, inner in value.items()}
        elif key != "title":
            slim[key] = value if key in _LITERAL_VALUES else _without_titles(value)
    return slim
