"""CSV and JSON: a passage for each row or record, with every value beside its name."""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

from reinlog.memory.documents.passages import PASSAGE_BYTES, Passage, in_section, labelled, passages
from reinlog.memory.json_values import normalised
from reinlog.text import one_line

_SAMPLE_ROWS = 200
_LINE = re.compile(r".*\n|.+")
_STATED_DELIMITER = re.compile(r'\A"?sep=(.)"?\n')


def read_csv(text: str) -> Iterator[Passage]:
    stated = _STATED_DELIMITER.match(text)
    text = _STATED_DELIMITER.sub("", text)
    delimiter = stated[1] if stated else max("\t;,|", key=lambda candidate: _evenness(text, candidate))
    rows = _rows(text, delimiter, strict=True)
    sample = list(islice(rows, _SAMPLE_ROWS))
    header, *first_rows = sample[_header_row(sample) :] or [[]]
    for number, row in enumerate((row for row in chain(first_rows, rows) if row != header), 1):
        yield from _record(list(zip(chain(header, repeat("")), row, strict=False)), {"record": number})


def _rows(text: str, delimiter: str, *, strict: bool = False) -> Iterator[list[str]]:
    lines = (line[0] for line in _LINE.finditer(text))  # a StringIO would copy it all, at four bytes a character
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        yield from filter(any, ([cell.strip() for cell in row] for row in reader))
    except csv.Error as error:
        if strict:
            raise ValueError(f"line {reader.line_num}: {error}. Check its quotation marks") from None


def _evenness(text: str, delimiter: str) -> tuple[int, int]:
    """How many rows agree on a number of cells. csv.Sniffer is misled by a title, and by decimal commas."""
    widths = Counter(len(row) for row in islice(_rows(text[: 1 << 20], delimiter), _SAMPLE_ROWS))
    return max(((rows, width > 2) for width, rows in widths.items() if width > 1), default=(0, 0))


def _header_row(rows: list[list[str]]) -> int:
    """The first that is about as full as the table gets. What stands above it is a title."""
    filled = [sum(map(bool, row)) + (not row[0] and all(row[1:])) for row in rows]  # row labels have no heading
    widest = max(filled, default=0)
    return next((place for place, count in enumerate(filled) if count * 4 >= widest * 3), 0)


def _record(pairs: list[tuple[str, str]], place: dict[str, Any]) -> Iterator[Passage]:
    """The parts of a long one each start with its first fields, which mostly name it."""
    text = labelled(pairs)
    return passages(text, place, one_line(labelled(pairs[:2]), 100) if len(text.encode()) > PASSAGE_BYTES else "")


def _parse(text: str) -> Any:
    return normalised(json.loads(text, parse_float=str, parse_int=str), "it")  # numbers stay as they were written


def read_json(text: str) -> Iterator[Passage]:
    try:
        return _walk(_parse(text), "")
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON: {error}") from None


def read_json_lines(text: str) -> Iterator[Passage]:
    records = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            records += [_parse(line)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number}: {error.msg}") from None
    return _walk(records, "")


def _walk(value: Any, path: str) -> Iterator[Passage]:
    place = in_section(path)
    if _is_table(value):
        for number, record in enumerate(value, 1):
            yield from _record(list(_fields(record, "")), place | {"record": number})
    elif isinstance(value, dict):
        some = islice((pair for pair in _fields(value, "") if pair[1]), PASSAGE_BYTES)
        is_large = len(labelled(some).encode()) > PASSAGE_BYTES
        apart = {
            key: inner for key, inner in value.items() if _is_table(inner) or (is_large and isinstance(inner, dict))
        }
        yield from _record(list(_fields({key: value[key] for key in value if key not in apart}, path)), place)
        for key, inner in apart.items():
            yield from _walk(inner, _join(path, key))
    else:
        yield from _record(list(_fields(value, path)), place)


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(inner, (dict, list)) for inner in value)


def _join(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def _fields(value: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _fields(inner, _join(path, key))
    elif _is_table(value):
        for inner in value:
            yield from _fields(inner, path)
    else:
        values = value if isinstance(value, list) else [value]
        yield path, ", ".join(one if isinstance(one, str) else json.dumps(one) for one in values if one is not None)
