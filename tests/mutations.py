"""Seeded damage to JSON values and bytes, for fuzzing parsers."""

import json
import os
import random
import time

_SCALARS = [None, True, 0, -1, 1.5, 2**63, 10**400, 1e308, float("nan")]
_TEXTS = ["", " ", "a", "\ud800", "\0", "\n\u0303", "đ" * 3000, "NaN", "1e30"]
_TIMES = ["0001-01-01T00:00:00", "9999-12-31T23:59:59-23:00"]
_NESTED = [[], {}, [[]], [None], [{}], {"type": "text"}, json.loads("[" * 150 + "]" * 150)]
_SPLINTERS = [b"", b"\xff", b"[" * 2000, b"1e999", b"\n#", b"\xef\xbb\xbf", *(bytes([c]) for c in b'\n\r"{\\,|<;')]


def rounds(count):
    """Random generators: this many fixed ones; and then, with FUZZ_SECONDS=60, new ones for that long."""
    yield from map(random.Random, range(count))
    end = time.monotonic() + float(os.environ.get("FUZZ_SECONDS", 0))
    while time.monotonic() < end:
        count += 1
        yield random.Random()
    print(count, "rounds")


def _copy(value):
    return json.loads(json.dumps(value))


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from _places(value[key])


def altered(value, rng):
    """A list or dictionary with one to three parts replaced, dropped or repeated."""
    value = _copy(value)
    for _ in range(rng.randint(1, 3)):
        if found := list(_places(value)):
            (inside, key), (other, other_key) = rng.choices(found, k=2)
            match rng.randrange(8):
                case 0:
                    del inside[key]
                case 1 if isinstance(inside, list):
                    inside.insert(rng.randrange(len(inside)), _copy(inside[key]))
                case 2:
                    inside[key] = _copy(other[other_key])
                case _:
                    inside[key] = _copy(rng.choice([*_SCALARS, *_TEXTS, *_TIMES, *_NESTED]))
    return value


def damaged(data, rng):
    """Often as it is; else with some bytes changed, or cut short."""
    for _ in range(rng.choice([0, 0, 0, 1, 4])):
        start = rng.randrange(len(data) + 1)
        data = data[:start] + rng.choice(_SPLINTERS) + data[start + rng.choice([0, 1, 20, 20, len(data)]) :]
    return data


def damaged_lines(records, rng):
    return damaged("\n".join(map(json.dumps, altered(records, rng))).encode(), rng)
