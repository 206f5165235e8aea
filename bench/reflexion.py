"""Success and tokens on real local models, with and without reflexion and the cascade. Needs the `local` extra.

    python bench/reflexion.py        # about a quarter of an hour, and 8 GB of memory

Each task has a verifier that says what is wrong with an answer, but never the answer. The same verifier scores it.
"""

import asyncio
import json
import re
import sys
import tempfile
from collections import Counter

from reinlog import Agent

SMALL, LARGE = (f"local:HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "1.7B"))
SYSTEM = "Give only the answer, with no explanation."


def last_number(expected):
    def verify(answer):
        found = re.findall(r"\d+", answer.replace(",", ""))
        return bool(found and int(found[-1]) == expected) or "That is not the right number. Work it out again."

    return verify


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


def sentence(word, most):
    def verify(answer):
        if word not in (words := words_of(answer)):
            return f"It does not contain the word {word}."
        return 3 <= len(words) <= most or f"It has {len(words)} words, and must have 3 to {most}."

    return f"Write one sentence of 3 to {most} words that contains the word {word}.", verify


def sorting(*numbers):
    def verify(answer):
        given = [int(number) for number in re.findall(r"\d+", answer)][-len(numbers) :]
        if Counter(given) != Counter(numbers):
            return "Those are not the same numbers."
        return given == sorted(numbers, reverse=True) or "They are not in order from largest to smallest."

    return f"Sort from largest to smallest: {', '.join(map(str, numbers))}", verify


def extraction(text, **fields):
    def verify(answer):
        try:
            given = json.loads(answer[answer.index("{") : answer.rindex("}") + 1])
        except ValueError:
            return "That is not a JSON object."
        wrong = [key for key, value in fields.items() if str(given.get(key)).lower() != str(value).lower()]
        return not wrong or f"These fields are missing or wrong: {', '.join(wrong)}."

    return f"Write a JSON object with the keys {' and '.join(fields)} for this text: {text}", verify


def order(count, price, fee):
    task = f"A shirt costs {price} dollars and delivery costs {fee} dollars. What do {count} shirts cost with delivery?"
    return task, last_number(count * price + fee)


def counting(*codes):
    errors = sum(code >= 500 for code in codes)
    return f"How many of these status codes are 500 or more? {' '.join(map(str, codes))}", last_number(errors)


TASKS = [
    *(
        order(*numbers)
        for numbers in [(2, 10, 5), (3, 12, 4), (4, 15, 6), (5, 8, 3), (6, 21, 7), (2, 45, 9), (7, 13, 2)]
    ),
    *(
        sentence(*rule)
        for rule in [("rain", 8), ("invoice", 6), ("server", 7), ("tea", 5), ("late", 6), ("disk", 8), ("refund", 5)]
    ),
    *(
        sorting(*numbers)
        for numbers in [
            (3, 9, 1),
            (12, 7, 30),
            (5, 8, 2, 6),
            (40, 4, 14, 41),
            (19, 91, 9, 11),
            (7, 3, 8, 1, 5),
            (100, 25, 250),
        ]
    ),
    *(
        counting(*codes)
        for codes in [
            (200, 502, 404),
            (500, 503, 200),
            (200, 301, 404),
            (502, 502, 504, 200),
            (200, 200, 500, 404),
            (503, 401, 500, 302),
            (504, 200),
        ]
    ),
    extraction("Order 4417 goes to Hue.", order=4417, city="Hue"),
    extraction("The disk of web7 is 93 percent full.", host="web7", percent=93),
    extraction("Invoice 88 from Lotus comes to 450 dollars.", supplier="Lotus", total=450),
    extraction("She wanted size M, then changed it to L, in blue.", size="L", colour="blue"),
    extraction("nginx on port 8080 returned 502.", port=8080, status=502),
    extraction("Two of the five boxes were damaged.", damaged=2, boxes=5),
    extraction("The certificate of shop.example expires in 12 days.", domain="shop.example", days=12),
]


def verified(attempt):
    return attempt.deps(attempt.answer)


CONDITIONS = {
    "360M": {"model": SMALL},
    "360M, reflexion": {"model": SMALL, "check": verified},
    "1.7B": {"model": LARGE},
    "1.7B, reflexion": {"model": LARGE, "check": verified},
    "1.7B, reflexion with itself as critic": {"model": LARGE, "check": True},
    "cascade, no check": {"model": SMALL, "escalate_to": LARGE},
    "cascade, reflexion": {"model": SMALL, "escalate_to": LARGE, "check": verified},
}


async def measure(settings):
    solved, tokens = 0, Counter()
    with tempfile.TemporaryDirectory() as folder:
        async with Agent(**settings, system=SYSTEM, max_tokens=96, max_turns=8, store=folder) as agent:
            for task, verify in TASKS:
                model = settings["model"]
                async for event in agent.stream(task, deps=verify):
                    while event.type == "from_child":
                        event = event.event
                    model = event.model if event.type == "routed" else model
                    tokens[model] += event.usage.prompt + event.usage.output if event.type == "model_replied" else 0
                solved += verify(event.result or "") is True
    return f"{solved} | {tokens[SMALL]:,} | {tokens[LARGE]:,}"


if __name__ == "__main__":
    print(f"| | right of {len(TASKS)} | tokens on 360M | tokens on 1.7B |\n|---|---|---|---|")
    for name, settings in CONDITIONS.items():
        if name in sys.argv or len(sys.argv) == 1:
            print(f"| {name} | {asyncio.run(measure(settings))} |", flush=True)
