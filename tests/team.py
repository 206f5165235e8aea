"""A script for a provider that serves a planner, its steps, critics and subagents at once."""

import json
from collections import defaultdict

from double import use


def step(name, *after, tools=(), **more):
    return {
        "id": name,
        "description": f"do {name}",
        "success": "it is done",
        "depends_on": [*after],
        "tools": [*tools],
    } | more


def plan(*steps):
    return use("Plan", steps=list(steps))


def verdict(passed, reason="as asked", lesson=None):
    return json.dumps({"passed": passed, "reason": reason, "lesson": lesson})


def first_words(body):
    content = next(message for message in body["messages"] if message["role"] == "user")["content"]
    return content if isinstance(content, str) else next(block["text"] for block in content if "text" in block)


def turn_of(body):
    return sum(message["role"] == "assistant" for message in body["messages"])


class Team:
    """Each part has its turns, or a function of the request. A task "do NAME" is NAME's; any other is the root's.

    A turn is picked by the replies that the request holds, so a request that is sent again gets the same one.
    """

    def __init__(self, root=(), critic=None, **parts):
        self.parts = parts | {"root": root, "critic": critic or [verdict(True)]}
        self.seen = defaultdict(list)

    def __call__(self, body):
        words = first_words(body)
        name = "critic" if words.startswith("{") else words.split()[1] if words.startswith("do ") else "root"
        self.seen[name].append(body)
        turns = self.parts.get(name, [f"result of {name}"])
        return turns(body) if callable(turns) else turns[min(turn_of(body), len(turns) - 1)]

    def told(self, name, request=-1):
        return json.dumps(self.seen[name][request]["messages"], ensure_ascii=False)
