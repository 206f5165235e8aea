"""Reading a function's signature and docstring as a tool's parameters and description."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple, get_origin, get_type_hints

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.tools.context import ToolContext
from reinlog.tools.schemas import Shape, is_model, shape_of_model, shape_of_schema


class Signature(NamedTuple):
    description: str
    shape: Shape  # validates to the function's keyword arguments
    context_name: str | None


def underlying(function: Callable[..., Any]) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def read_signature(function: Callable[..., Any], name: str, schema: Any) -> Signature:
    plain = underlying(function)
    try:
        hints = get_type_hints(plain if inspect.isroutine(plain) else type(plain).__call__, include_extras=True)
    except NameError as error:
        raise ConfigError(f"Tool {name}: cannot resolve a type annotation: {error}.") from None
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = {key: value for key, value in inspect.signature(function).parameters.items() if key not in bound}
    context_name = next((key for key in parameters if _is_context(hints.get(key))), None)
    parameters.pop(context_name or "", None)
    description, notes = _read_docstring(inspect.getdoc(plain) or "")

    only = next(iter(parameters.values())) if len(parameters) == 1 else None
    if schema is None and only and is_model(hints.get(only.name)):
        schema = hints[only.name]
    if schema is None:
        shape = _shape_of_parameters(name, parameters, hints, notes)
    else:
        shape = _shape_of_given(name, schema, only, hints)
        description = description or shape.schema.get("description", "")
    return Signature(description, shape, context_name)


def _is_context(hint: Any) -> bool:
    return (get_origin(hint) or hint) is ToolContext


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    if "\n" not in docstring:
        return docstring, {}
    import docstring_parser

    parsed = docstring_parser.parse(docstring)
    notes = {note.arg_name: note.description for note in parsed.params if note.description}
    # Sections other than the parameters may matter to the model, so such a docstring is sent whole.
    return docstring if len(parsed.meta) > len(notes) else (parsed.description or "").strip(), notes


def _shape_of_given(name: str, schema: Any, only: inspect.Parameter | None, hints: Json) -> Shape:
    given = shape_of_model(schema) if is_model(schema) else shape_of_schema(schema, f"Tool {name}")
    if given.schema.get("type") != "object":
        raise ConfigError(f'Tool {name}: its schema must have "type": "object".')
    takes_whole = only is not None and only.kind is not only.VAR_KEYWORD
    if only and takes_whole and (hints.get(only.name) is schema or only.name not in given.schema.get("properties", ())):
        return Shape(given.schema, lambda value: {only.name: given.validate(value)})
    return Shape(given.schema, lambda value: dict(given.validate(value)))


def _shape_of_parameters(
    name: str, parameters: dict[str, inspect.Parameter], hints: Json, notes: dict[str, str]
) -> Shape:
    from pydantic import ConfigDict, Field, PydanticUserError, create_model

    # Under neutral names, because a parameter may be called `schema`, `json` or `_id`.
    fields: dict[str, Any] = {}
    for key, parameter in parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ConfigError(f"Tool {name}: parameter {key!r} must be an ordinary named one, or pass schema=.")
        described: Json = {"description": notes[key]} if key in notes else {}
        hint: Any = Annotated[hints.get(key, Any), Field(alias=key, **described)]
        fields[f"field{len(fields)}"] = (hint, ... if parameter.default is parameter.empty else parameter.default)
    try:
        config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
        model = shape_of_model(create_model(name, __config__=config, **fields))
    except PydanticUserError as error:
        raise ConfigError(
            f"Tool {name}: a parameter's type cannot be written as JSON. Reach the application's own objects "
            f"through ToolContext.deps. ({error.message.partition('. ')[0]})"
        ) from None
    names = list(parameters)
    return Shape(model.schema, lambda value: dict(zip(names, vars(model.validate(value)).values(), strict=True)))
