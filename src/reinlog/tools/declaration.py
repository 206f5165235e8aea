"""A tool's name and schema in the form that providers accept. One that they refuse would fail every request."""

import re
from hashlib import sha256

from reinlog.events import Json, encode
from reinlog.tools.schemas import COMBINATIONS, applied_with

LEGAL_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_LEGAL_PARAMETER = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_ILLEGAL = re.compile(r"[^A-Za-z0-9_-]")


def legal_name(name: str) -> str:
    """It depends on nothing but the name, so it stays the same when other tools come and go."""
    if LEGAL_NAME.fullmatch(name):
        return name
    return f"{_ILLEGAL.sub('_', name)[:55]}_{sha256(name.encode()).hexdigest()[:8]}"


def without_combinations(schema: Json) -> Json:
    """Claude takes no allOf, anyOf or oneOf at the top, so they are told in words. Calls must still fit them."""
    if not (combined := {key: schema[key] for key in COMBINATIONS if key in schema}):
        return schema
    branches = applied_with(combined, schema)
    branches += [inner for branch in branches for inner in applied_with(branch, schema)]
    properties = {name: {} for branch in branches for name in branch.get("properties", ())} | schema.get(
        "properties", {}
    )
    note = f"{schema.get('description', '')} The arguments must also fit this: {encode(combined).decode()}".lstrip()
    return {key: schema[key] for key in schema if key not in combined} | {"properties": properties, "description": note}


def aliases_in(schema: Json) -> dict[str, str]:
    """For each parameter with a name such as $top or filter[id], which Claude refuses, the one that it is given."""
    return {name: legal_name(name) for name in schema.get("properties", ()) if not _LEGAL_PARAMETER.fullmatch(name)}


def with_aliases(schema: Json, aliases: dict[str, str]) -> Json:
    if not aliases:
        return schema
    properties = {}
    for name, inner in schema["properties"].items():
        if name in aliases and isinstance(inner, dict):
            inner = inner | {"description": f"{name}: {inner.get('description', '')}".removesuffix(": ")}
        properties[aliases.get(name, name)] = inner
    return schema | {"properties": properties, "required": [aliases.get(n, n) for n in schema.get("required", ())]}
