"""kill -9 at 200 seeded points: half at a random line of reinlog's own code, half at a random moment."""

import json
import random
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest
from double import Say, use
from helpers import of_type, result_count

from reinlog import SessionError

SHARDS, KILLS_EACH = 4, 50


def script(body):
    done = result_count(body)
    if done >= 10:
        return "All done."
    names = [["look"] * 3, ["pay", "look", "put"]][done // 3 % 2]
    return Say("Working.", [use(name, key=done + n) for n, name in enumerate(names)])


def calls_made(session):
    lines = Path("calls.log").read_text().splitlines() if Path("calls.log").exists() else []
    return [tuple(entry[1:]) for entry in map(json.loads, lines) if entry[0] == session]


@pytest.mark.parametrize("shard", range(SHARDS))
async def test_a_killed_run_resumes_and_repeats_nothing_that_finished(shard, make_agent, provider):
    rng, operator, kills, seen = random.Random(shard), make_agent(script), 0, Counter()
    command = [sys.executable, Path(__file__).with_name("crash_worker.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:

        def run(**job):
            print(
                json.dumps({"url": provider.url, "session": session, "model": model} | job),
                file=worker.stdin,
                flush=True,
            )
            return json.loads(worker.stdout.readline())

        while kills < KILLS_EACH:
            session, model = f"s{seen['sessions']}", rng.choice(["claude-sonnet-5-6", "openai:gpt-4o"])
            provider.meter.bill, prompt, finished_with = 0, "go", {}
            seen["sessions"] += 1
            while True:
                point = rng.choice([{"line": rng.randrange(1, 12_000)}, {"seconds": rng.uniform(0.01, 0.12)}])
                outcome = run(prompt=prompt, **point if kills < KILLS_EACH else {})
                assert outcome["subtype"] in ("killed", "success", "requires_action"), outcome
                events = []
                with suppress(SessionError):
                    events = await operator.history(session)
                runs = Counter(call_id for _, call_id, _ in calls_made(session))
                for result in of_type(events, "tool_finished"):
                    assert finished_with.setdefault(result.call_id, runs[result.call_id]) == runs[result.call_id]
                if outcome["subtype"] == "success":
                    break
                kills += outcome["subtype"] == "killed"
                seen[outcome["subtype"]] += 1
                if outcome["subtype"] == "requires_action":
                    await rng.choice([operator.approve, operator.approve, operator.deny])(session)
                prompt = "go on" if not of_type(events, "user_message") or rng.random() < 0.15 else None

            made = calls_made(session)
            assert all(runs[call_id] == 1 for kind, call_id, _ in made if kind == "pay")
            assert len({(call_id, key) for _, call_id, key in made}) == len(runs) == len({key for *_, key in made})
            assert set(runs) <= {started.call_id for started in of_type(events, "tool_started")}
            assert [event.seq for event in events] == list(range(1, len(events) + 1))
            if model.startswith("claude"):
                settled = of_type(events, "model_replied") + of_type(events, "model_failed")
                assert provider.meter.bill <= sum(event.cost_usd + event.unconfirmed_usd for event in settled)
            seen["lost replies"] += len(of_type(events, "model_failed"))
            seen["cut calls"] += len(of_type(events, "tool_started")) - len(runs)
        worker.stdin.close()
    print(dict(seen))
    assert seen["lost replies"]
    assert seen["cut calls"]
