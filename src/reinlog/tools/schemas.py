"""JSON Schemas with their validators, from Pydantic models or as given. Heavy imports wait for first use."""

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from reinlog.errors import ConfigError
from reinlog.events import Json, encode

if TYPE_CHECKING:
    from pydantic import BaseModel

_MOST_PROBLEMS = 10
_NAMED_SCHEMAS = ("properties", "$defs", "patternProperties")
_LITERAL_VALUES = ("default", "const", "enum", "examples")


class Invalid(Exception):
    """A value does not fit its schema. The message is written for the model."""

    def __init__(self, problems: Iterable[tuple[Sequence[object], str]]) -> None:
        lines = [f"{'.'.join(map(str, path))}: {message}" if path else message for path, message in problems]
        super().__init__("; ".join(line[:300] for line in lines[:_MOST_PROBLEMS]))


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
        validator = jsonschema_rs.validator_for(schema, retriever=refuse, validate_formats=True)
    except (ValueError, jsonschema_rs.ReferencingError) as error:
        raise ConfigError(f"{owner}: this is not a usable JSON Schema: {str(error).splitlines()[0]}") from None

    def validate(value: Any) -> Any:
        if not validator.is_valid(value):
            raise Invalid((problem.instance_path, problem.message) for problem in validator.iter_errors(value))
        return value

    return Shape(schema, validate)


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
