"""A plan's wall time beside its critical path, on a scripted model whose every reply takes a fixed time."""

import asyncio
import tempfile
import time
from statistics import median

from reinlog import Agent, tool
from reinlog.testing import ScriptedModel, call

REPLY_SECONDS, TOOL_SECONDS = 0.05, 0.5


class SlowModel(ScriptedModel):
    async def complete(self, attempt):
        await asyncio.sleep(REPLY_SECONDS)
        return await super().complete(attempt)


@tool(read_only=True)
async def slow() -> str:
    await asyncio.sleep(TOOL_SECONDS)
    return "found"


async def measure(dependencies, depth):
    step = {"description": "Look.", "success": "It has looked.", "tools": ["slow"]}
    steps = [step | {"id": str(n), "depends_on": list(map(str, after))} for n, after in enumerate(dependencies)]

    def script(request):
        tools = [spec["name"] for spec in request.get("tools", ())]
        if not tools:
            return '{"reason": "It has.", "passed": true}'
        if len(request["messages"]) > 1:
            return "Done."
        return call("Plan", steps=steps) if "Plan" in tools else call("slow")

    model, times = SlowModel(script, priced_as="claude-sonnet-5-6"), []
    settings = {"planning": {"max_steps": len(steps)}, "max_turns": None, "max_budget_usd": 100}
    with tempfile.TemporaryDirectory() as folder:
        async with Agent(model, tools=[slow], store=folder, **settings) as agent:
            for _ in range(5):
                started = time.perf_counter()
                result = await agent.run("Look at everything.")
                times.append(time.perf_counter() - started)
                assert result.subtype == "success", result.errors
    # The plan and the answer; then for each step two replies, its tool and its critic.
    return median(times), 2 * REPLY_SECONDS + depth * (3 * REPLY_SECONDS + TOOL_SECONDS)


if __name__ == "__main__":
    print("| plan | wall time | critical path | ratio |\n|---|---|---|---|")
    for name, dependencies, depth in (
        ("8 independent steps", [()] * 8, 1),
        ("one step, then 6, then one", [(), *[(0,)] * 6, range(1, 7)], 3),
        ("80 independent steps", [()] * 80, 1),
    ):
        took, path = asyncio.run(measure(dependencies, depth))
        print(f"| {name} | {took:.3f} s | {path:.3f} s | {took / path:.2f} |")
