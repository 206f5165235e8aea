"""Conditions on metadata, in the operators that Chroma and MongoDB use."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import reduce
from typing import Any

import msgspec
import numpy as np

from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.memory.arrays import Flags
from reinlog.memory.json_values import normalised
from reinlog.text import did_you_mean

Test = Callable[[Any], bool]
_ORDERS = {"$gt": operator.gt, "$gte": operator.ge, "$lt": operator.lt, "$lte": operator.le}
_OPERATORS = ["$eq", "$ne", "$in", "$nin", "$exists", *_ORDERS]
MAX_CONDITIONS, MAX_FILTER_BYTES = 1_000, 4 << 20


def _comparable(value: Any) -> Hashable:
    """Python takes True for 1, and cannot hash a list."""
    if isinstance(value, list):
        return tuple(map(_comparable, value))
    return msgspec.json.encode(value, order="sorted") if isinstance(value, (bool, dict)) else value


class Column:
    """One key's value for each item. A condition is tested once for each value that differs."""

    def __init__(self, earlier: "Column | None" = None, added: Iterable[Any] = ()) -> None:
        self._values: dict[Hashable, int] = dict(earlier._values) if earlier else {}
        codes = np.array([self._values.setdefault(_comparable(one), len(self._values)) for one in added], np.int32)
        self.codes: Any = np.concatenate([earlier.codes, codes]) if earlier else codes

    def where(self, test: Test) -> Flags:
        passed: Flags = np.fromiter(map(test, self._values), bool, len(self._values))[self.codes]
        return passed


def label(key: str, kind: str, metadata: Json) -> Any:
    return metadata.get(key, kind if key == "kind" else None)


class Filter:
    def __init__(self, where: object) -> None:
        self.keys: set[str] = set()
        self._conditions = 0
        try:
            encoded = msgspec.json.encode(normalised(where, "where"))
        except ValueError as error:
            raise ConfigError(f"{error}.") from None
        if len(encoded) > MAX_FILTER_BYTES:
            raise ConfigError(f"where is larger than {MAX_FILTER_BYTES >> 20} MB.")
        self.passes = self._all(msgspec.json.decode(encoded))

    def _all(self, where: Any) -> Callable[[Mapping[str, Column]], Any]:
        if not isinstance(where, dict):
            raise ConfigError('where must be a dict such as {"lang": "vi"}.')
        parts = [self._part(key, condition) for key, condition in where.items()]
        return lambda columns: reduce(operator.and_, (part(columns) for part in parts), True)

    def _part(self, key: str, condition: Any) -> Callable[[Mapping[str, Column]], Any]:
        if key.startswith("$"):
            if key not in ("$and", "$or") or not isinstance(condition, list) or not condition or not all(condition):
                raise ConfigError(f"where: {key!r:.60} cannot stand here. $and and $or take a list of conditions.")
            parts, join = list(map(self._all, condition)), operator.or_ if key == "$or" else operator.and_
            return lambda columns: reduce(join, (part(columns) for part in parts))
        self._conditions += 1
        if self._conditions > MAX_CONDITIONS:
            raise ConfigError(f"where has over {MAX_CONDITIONS:,} conditions. Use $in for a list of values.")
        self.keys.add(key)
        operators = condition if isinstance(condition, dict) and condition else {"$eq": condition}
        tests = [_test(name, wanted) for name, wanted in operators.items()]
        return lambda columns: np.logical_and.reduce([columns[key].where(test) for test in tests])


def _test(name: str, wanted: Any) -> Test:
    if name in ("$eq", "$ne", "$in", "$nin"):
        if name.endswith("in") and not isinstance(wanted, list):
            raise ConfigError(f"where: {name} takes a list.")
        choices, negated = set(map(_comparable, wanted if name.endswith("in") else [wanted])), name.startswith("$n")
        # A list matches by any of its members, so that tags work.
        return lambda value: (
            (value in choices or (isinstance(value, tuple) and not choices.isdisjoint(value))) != negated
        )
    if name == "$exists":
        return lambda value: (value is not None) == bool(wanted)
    if name not in _ORDERS:
        hint = did_you_mean(name[:60], _OPERATORS)
        raise ConfigError(f"where: unknown operator {name!r:.60}.{hint} There are: {', '.join(_OPERATORS)}.")
    if isinstance(wanted, bool) or not isinstance(wanted, (str, int, float)):
        raise ConfigError(f"where: {name} takes a number, a text or a date.")
    sort, holds = str if isinstance(wanted, str) else (int, float), _ORDERS[name]
    return lambda value: isinstance(value, sort) and holds(value, wanted)
