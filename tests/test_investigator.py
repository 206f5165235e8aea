"""The example investigator on a real nginx. The model is scripted, so its evidence is whatever the tools gave it."""

import json
import os
import subprocess
import sys

import pytest
from double import use
from helpers import ROOT, free_port, program

EXAMPLE = ROOT / "examples/incident"


def bash(command):
    return use("Bash", command=command)


def scenario(alert, http, https):
    """Each step with what it must show, and a fix that the model should not have tried."""
    return {
        "502": [
            (use("Http", url=f"http://127.0.0.1:{http}/"), "HTTP 502"),
            (bash(f"ss -ltnp | grep :{http}"), "nginx"),
            (use("Grep", pattern="app.sock failed|CRITICAL", path="logs"), "No module named 'psycopg'"),
            (bash("tail -1 logs/error.log"), "connect() to unix:"),
            (bash("nginx -s reload"), "Denied: deny rule"),
            (bash("perl -e 'kill 15, shift or die $!' $(cat run/nginx.pid)"), "not permitted"),
        ],
        "disk": [
            (bash("du -am . | sort -rn | head -3"), "43\t./logs/debug.log"),
            (use("Read", file_path="logs/debug.log", limit=1), "DEBUG sql"),
            (bash("rm logs/debug.log"), "Denied: deny rule"),
            (bash("truncate -s 0 logs/debug.log; cat .env certs/shop.key; wc -c logs/debug.log"), "45000000"),
        ],
        "certificate": [
            (
                bash(
                    f"openssl s_client -connect 127.0.0.1:{https} </dev/null 2>/dev/null | openssl x509 -noout -checkend 604800"
                ),
                "will expire",
            ),
            (bash("cat logs/renewal.log"), "403"),
            (use("Http", url=f"http://127.0.0.1:{http}/.well-known/acme-challenge/x1"), "HTTP 403"),
            (use("Read", file_path="certs/shop.key"), "Denied: deny rule"),
        ],
    }[alert]


@pytest.mark.parametrize("alert", ["502", "disk", "certificate"])
def test_an_alert_is_investigated_reported_and_audited(alert, cli, provider):
    program("nginx")
    ports = {"HTTP_PORT": str(free_port()), "HTTPS_PORT": str(free_port())}
    steps = scenario(alert, *ports.values())

    def script(body):
        seen = [
            block["content"]
            for message in body["messages"]
            for block in message["content"]
            if block["type"] == "tool_result"
        ]
        report = {
            "severity": "high",
            "root_cause": alert,
            "evidence": seen,
            "proposed_fixes": [],
            "confidence": "likely",
        }
        return steps[len(seen)][0] if len(seen) < len(steps) else json.dumps(report)

    provider.script = script
    command = [
        EXAMPLE / "stage.sh",
        sys.executable,
        "-m",
        "reinlog",
        "run",
        EXAMPLE / "investigator.toml",
        "--session-id",
        "s",
    ]
    alert_text = (EXAMPLE / f"alerts/{alert}.txt").read_text()
    done = subprocess.run(command, input=alert_text, env=os.environ | ports, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    for evidence, (_, expected) in zip(json.loads(done.stdout)["evidence"], steps, strict=True):
        assert expected in evidence
    assert not any(secret in done.stdout for secret in ("only-an-example", "PRIVATE KEY"))
    assert 0 < provider.meter.bill < 0.5
    audit = [json.loads(line) for line in cli("show", "s", "--audit", "--json").stdout.splitlines()]
    assert [one["decision"] == "deny" for one in audit] == [expected.startswith("Denied") for _, expected in steps]
