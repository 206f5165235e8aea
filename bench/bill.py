"""The bill for 100 steps of 4 KB results on Sonnet 5.6, as the tests' provider double counts it."""

import itertools
import sys
import tempfile
from hashlib import shake_128
from pathlib import Path

from reinlog import Agent, tool

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from double import Provider, Say, use
from double.billing import SONNET, Meter

STEPS = 100


@tool(read_only=True)
async def lookup(key: str) -> str:
    """Look up a key."""
    return shake_128(key.encode()).hexdigest(2048)


def main():
    provider = Provider().start()
    provider.meter.bytes_per_token = 3.5
    provider.script = [*(Say(calls=[use("lookup", key=f"k{n}")], think=False) for n in range(STEPS)), "done"]
    with tempfile.TemporaryDirectory() as folder:
        agent = Agent("claude-sonnet-5-6", base_url=provider.url, api_key="dummy", tools=[lookup], store=f"{folder}/")
        result = agent.run_sync("Look up 100 keys.")
    provider.stop()
    assert (result.subtype, result.total_cost_usd) == ("success", float(provider.meter.bill)), result.errors

    # The floor has only the user's tool, writes each token to the cache once and reads it ever after.
    own_tools = [Meter().tokens(spec) for spec in provider.requests[0]["tools"] if spec["name"] != "lookup"]
    prompts = [sum(usage.values()) - usage["output"] - sum(own_tools) for usage in provider.usages]
    output = sum(usage["output"] for usage in provider.usages) * SONNET["output"]
    reads = sum(earlier for earlier, _ in itertools.pairwise(prompts))
    floor = (reads * SONNET["cache_read"] + prompts[-1] * SONNET["cache_write"] + output) / 1e6
    uncached = (sum(prompts) * SONNET["input"] + output) / 1e6
    print(f"reinlog ${result.total_cost_usd:.4f}, ideal caching ${floor:.4f}, no caching ${uncached:.2f}")
    print(f"{result.total_cost_usd / floor - 1:.1%} over the floor")


if __name__ == "__main__":
    main()
