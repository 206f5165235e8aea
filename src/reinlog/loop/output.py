"""Structured output. It is asked for in the system prompt and checked here, which works on every model."""

import json
import re
from collections.abc import Iterator
from typing import Any

from reinlog.errors import ConfigError
from reinlog.events import encode
from reinlog.loop import notices
from reinlog.models.frames import loads
from reinlog.tools.schemas import Invalid, is_model, shape_of_model, shape_of_schema

_OPENING = re.compile(r"[{\[]")
_MOST_CANDIDATES = 200


class Output:
    def __init__(self, setting: Any) -> None:
        if not is_model(setting) and not isinstance(setting, dict):
            raise ConfigError("output must be a Pydantic model class or a JSON Schema.")
        self._shape = shape_of_model(setting) if is_model(setting) else shape_of_schema(setting, "output")
        self.instruction = notices.OUTPUT_SYSTEM.format(schema=encode(self._shape.schema).decode())

    def parse(self, text: str) -> Any:
        """The validated value. Raises Invalid."""
        try:
            values = [loads(text)]
        except (ValueError, RecursionError):
            values = list(_embedded_values(text))
        # In prose, a model's last word is its answer. "[1]" is more likely a footnote than a wrong answer.
        expected = {"object": dict, "array": list}.get(str(self._shape.schema.get("type")), object)
        values = [value for value in values if isinstance(value, expected)] or values
        if not values:
            raise Invalid([((), "it holds no valid JSON")])
        return self._shape.validate(values[-1])


def _embedded_values(text: str) -> Iterator[Any]:
    """The JSON in a reply with a code fence or words around it."""
    decoder, position = json.JSONDecoder(), 0
    for _ in range(_MOST_CANDIDATES):
        if not (opening := _OPENING.search(text, position)):
            return
        try:
            _, position = decoder.raw_decode(text, opening.start())
            yield loads(text[opening.start() : position])
        except ValueError as error:
            if text[opening.end() : opening.end() + 200].lstrip().startswith(('"', "{")):
                # Broken JSON, not a bracket in a sentence. A part of it must not pass for the whole.
                raise Invalid([((), f"it is not valid JSON ({error})")]) from None
            position = opening.end()
        except RecursionError:
            return
