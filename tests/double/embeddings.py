"""An /embeddings route with OpenAI's limits and price. Texts are alike by the words that they share."""

import asyncio
import random
import re
from decimal import Decimal

from aiohttp import web

SYNONYMS = {"puppy": "dog", "automobile": "car"}


def vector_of(text, model="", size=64):
    total = [0.0] * size
    for word in re.findall(r"\w+", text.lower()) or [""]:
        rng = random.Random(model + SYNONYMS.get(word, word))
        total = [value + rng.gauss() for value in total]
    return total


class Embeddings:
    def __init__(self, meter):
        self._meter = meter
        self.requests = []
        self.faults = []  # for the next requests: a status, "drop", "stall", or a body to answer with
        self.reports_usage = True

    @property
    def texts(self):
        return [text for request in self.requests for text in request["input"]]

    async def handle(self, request):
        body, fault = await request.json(), self.faults.pop(0) if self.faults else None
        counts = [self._meter.tokens(text) for text in body["input"]]
        if not all(counts) or max(counts) > 8192 or sum(counts) > 300_000 or len(counts) > 2048:
            fault = 400
        if isinstance(fault, int):
            return web.json_response(
                {"error": {"message": f"refused {request.headers['authorization']}"}}, status=fault
            )
        self.requests.append(body)
        self._meter.bill += sum(counts) * Decimal("0.02") / 10**6
        if fault == "drop":
            request.transport.close()
        await asyncio.sleep(60 * (fault == "stall"))
        data = [{"index": n, "embedding": vector_of(text, body["model"])} for n, text in enumerate(body["input"])]
        usage = {"usage": {"prompt_tokens": sum(counts)}} if self.reports_usage else {}
        return web.json_response(fault if isinstance(fault, dict) else {"data": data[::-1], **usage})
