"""Tokens, the prompt cache and dollars, as a provider counts them."""

import json
import math
from decimal import Decimal

from double.rules import prefix_blocks, prefix_hashes, unmarked

SONNET = {"input": 2, "output": 10, "cache_read": 0.1, "cache_write": 2.5}


class Meter:
    def __init__(self):
        self.prices = SONNET
        self.prices_by_model = {}
        self.bytes_per_token = 3.5  # 1 is the worst that a tokenizer can do
        self.hidden_tokens = 500
        self.caches = True
        self.bill = Decimal(0)
        self._cache = set()

    def tokens(self, value):
        if isinstance(value, dict) and value.get("type") in ("image", "image_url", "document", "file"):
            return 200
        if isinstance(value, dict) and isinstance(value.get("content"), list):
            return sum(map(self.tokens, value["content"])) + 10
        text = (
            json.dumps(unmarked(value), ensure_ascii=False, separators=(",", ":")) if isinstance(value, dict) else value
        )
        if isinstance(value, dict) and value.get("type") == "text":
            text = value["text"]
        return math.ceil(len(text.encode()) / self.bytes_per_token)

    def count(self, body):
        return self.hidden_tokens + sum(self.tokens(block) for _, block in prefix_blocks(body))

    def prompt_usage(self, body):
        """Reads find an entry at most 20 blocks before a mark. Writes reach to the last mark."""
        pairs, upto = list(prefix_blocks(body)), [self.hidden_tokens]
        for _, block in pairs:
            upto.append(upto[-1] + self.tokens(block))
        choice = str(body.get("tool_choice"))
        roles = [None, *(role for role, _ in pairs)]
        keys = [
            key + choice * (role not in ("tool", "system"))
            for key, role in zip(prefix_hashes(body), roles, strict=True)
        ]
        marks = [i + 1 for i, (_, block) in enumerate(pairs) if "cache_control" in block and upto[i + 1] >= 1024]
        marks = marks if self.caches else []
        hits = [upto[i] for mark in marks for i in range(max(1, mark - 20), mark + 1) if keys[i] in self._cache]
        read = max(hits, default=0)
        written = upto[marks[-1]] - read if marks else 0
        self._cache.update(keys[mark] for mark in marks)
        return {"input": upto[-1] - read - written, "cache_read": read, "cache_write": written}

    def charge(self, usage, model=None):
        prices = self.prices_by_model.get(model, self.prices)
        self.bill += sum(Decimal(str(prices[kind])) * tokens for kind, tokens in usage.items()) / 1_000_000
