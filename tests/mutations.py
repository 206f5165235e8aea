"""Seeded damage to JSON values and bytes, for fuzzing parsers. FUZZ_SEEDS=200 runs more seeds than the suite does."""

import copy
import json
import os

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", 2)))
_DEEP = json.loads("[" * 400 + "]" * 400)
_ODD = [
    None,
    True,
    0,
    -1,
    1.5,
    2**70,
    1e308,
    "",
    " ",
    "x",
    "\ud800",
    "\0",
    "đ" * 300,
    [],
    [1],
    [{}],
    {},
    {"a": 1},
    _DEEP,
]


def _places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], (dict, list)) and value[key] is not _DEEP:
            yield from _places(value[key])


def mutated(records, rng):
    """A list of JSON values, with one to three parts replaced, dropped, repeated or swapped."""
    records = copy.deepcopy(records)
    for _ in range(rng.randint(1, 3)):
        places = list(_places(records))
        holder, key = rng.choice(places) if rng.random() < 0.8 else (records, rng.randrange(len(records)))
        match rng.randrange(6):
            case 0 if len(records) > 1:
                del holder[key]
            case 1 if isinstance(holder, list):
                holder.insert(rng.randrange(len(holder)), holder[key])
            case 2:
                other, other_key = rng.choice(places)
                holder[key] = json.loads(json.dumps(other[other_key]))
            case _:
                odd = rng.choice(_ODD)
                holder[key] = odd if odd is _DEEP else copy.copy(odd)
    return records


def garbled(data, rng):
    """Mostly as it is; else cut short, or with a few bytes changed."""
    position = rng.randrange(len(data) + 1)
    return rng.choice([data] * 8 + [data[:position], data[:position] + rng.randbytes(2) + data[position + 1 :]])
