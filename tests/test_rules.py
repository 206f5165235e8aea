import os
import pty
from pathlib import Path

import pytest
from double import use
from helpers import last_message, lookup, use_tools
from pydantic import BaseModel

from reinlog import Agent, ConfigError, tool
from reinlog.policy.rules import Permissions, Rules
from reinlog.policy.workspace import Workspace
from reinlog.testing import call


def decide(name, arguments, **permissions):
    verdict = Rules(Permissions(**permissions), Workspace(".")).decide(name, name, arguments)
    return verdict and verdict.decision


PUSHES = (
    """git push
git  push origin main
/usr/bin/git push
"git" 'pu'sh
ls && git push
ls; git push &
ls | git push
(cd a; git push)
echo $(git push)
echo `git push`
cat <(git push)
for r in a b; do git push $r; done
A=1 git push
sudo -u www git push
timeout 5 env A=1 git push
echo push | xargs git
find . -exec git push ;
bash -c 'git push'
sudo sh -lc "ls; git push"
eval git push
trap 'git push' EXIT
sudo -Eu www nice -n 5 git push
nohup flock lock git push
timeout inf git push
find . -exec sudo git push ;
echo git push | sh
g=git; $g push
git $verb
git pu*
git {push,}
git 2>&1 push
ls | git >/dev/null push
coproc git push
! while git push; do break; done
git 2>&- push
env -S'git push'
echo ${x:-`git push`}
time if git push; then ls; fi
git push )""".splitlines()
    + ["git pu\\\nsh", "ls\ngit push", "cat <<E\n`git push`\nE", "cat <<E\n$(git push)\nE"]
    + [
        "ls # a\\\ngit push",
        "ls \\\\\ngit push",
        "ls # a\n\\git push",
        "cat <<-E\n\t$(git push)\n\tE",
        "git \\\n  push",
    ]
)


@pytest.mark.parametrize("command", PUSHES)
def test_a_rule_that_forbids_sees_a_command_however_it_is_written(command):
    assert decide("Bash", {"command": command}, deny=["Bash(git push *)"], allow=["Bash"]) == "deny"
    assert decide("Bash", {"command": command}, ask=["Bash(git push:*)"], allow=["Bash(ls *)"]) == "ask"


@pytest.mark.parametrize(
    "command",
    ["git log $x", "git pushy", "echo git push", "grep 'git push' *.log", "find . -name git", "du -sh $HOME/* | sort"]
    + [
        "time wc -l *.log",
        "timeout 5 grep a *.log",
        "xargs -I{} wc -l {}",
        "env A=C sort $PWD/a",
        "command -v git push",
        "git log \\\n  --oneline \\\n  -5 |\n  sort > $TMPDIR/a\n\n# done\nls",
        "cat > a.md <<'E'\nRun `git push` or $(git push).\nE",
        "cat > a.md <<E\nOn $(date), \\`ls\\` cost \\$(5).\nE",
        "python3 -c \"\nimport os\nprint(os.getcwd())\n\" 2>&1 | awk '{print $(NF)}'",
        'for f in *.log; do\n  n=$(wc -l < "$f")\n  echo "${f%.log}: $((n + 1)) `date`"\ndone',
        "find . -name '*.log' -exec wc -l {} \\;",
    ],
)
def test_it_leaves_other_commands_alone(command):
    assert decide("Bash", {"command": command}, deny=["Bash(git push *)"]) is None


@pytest.mark.parametrize(
    ("command", "decision"),
    [
        ("git log", "allow"),
        ("git log HEAD~3 --format='%h %s' 2>&1 | head -5", "allow"),
        ("git logs", "ask"),
        ("git log; rm x", "ask"),
        ("git log\nrm x", "ask"),
        ("git log $(rm x)", "ask"),
        ("git log > x", "ask"),
        ("PAGER=evil git log", "ask"),
        ("./git log", "ask"),
        ("git log --output=x", "ask"),
    ],
)
def test_allow_skips_approval_only_for_literal_commands_that_it_covers(command, decision):
    rules = {"ask": ["Bash", "Bash(* --output*)"], "allow": ["Bash(git log *)", "Bash(head *)"]}
    assert decide("Bash", {"command": command}, **rules) == decision


@pytest.mark.parametrize(
    ("ask", "allow", "decision"),
    [
        ("Bash(git *)", "Bash(git log *)", "allow"),
        ("Bash(git log *)", "Bash", "ask"),
        ("Bash", "Bash", "ask"),
        ("*", "Bash", "allow"),
    ],
)
def test_allow_beats_ask_only_as_an_exception_to_it(ask, allow, decision):
    assert decide("Bash", {"command": "git log"}, ask=[ask], allow=[allow]) == decision


@pytest.mark.parametrize(
    "rule",
    [
        "Read(secrets/**)",
        "Read(./secrets)",
        "Read(/secrets/*)",
        "Read(*.pem)",
        "Read(secrets/)",
        "Read(/{}/secrets/**)",
    ],
)
async def test_a_denied_path_is_kept_from_every_tool(rule, tmp_path):
    Path("secrets").mkdir()
    Path("secrets/key.pem").write_text("SECRET")
    Path("link").symlink_to("secrets/key.pem")
    Path("open.txt").write_text("PUBLIC")
    reads = [
        call("Read", file_path=path)
        for path in ("secrets/key.pem", "x/../secrets//key.pem", "link", f"{tmp_path}/secrets/key.pem")
    ]
    others = [
        call("Grep", pattern="."),
        call("Bash", command="cat link secrets/* open.txt"),
        call("Edit", file_path="link", old_string="S", new_string="T"),
    ]
    tools = ["Read", "Grep", "Bash", "Edit"]
    result = await use_tools([reads + others], tools=tools, permissions={"deny": [rule.format(tmp_path)]})
    assert [made.status for made in result.tool_calls] == ["denied"] * 4 + ["ok", "error", "denied"]
    assert [("SECRET" in made.output, "PUBLIC" in made.output) for made in result.tool_calls[4:6]] == [
        (False, True)
    ] * 2


def test_other_kinds_of_rule():
    writes = {"ask": ["Write"], "allow": ["Edit(reports/**)"]}
    assert [decide("Write", {"file_path": path}, **writes) for path in ("reports/a/b.md", "reports/../x")] == [
        "allow",
        "ask",
    ]
    assert decide("Http", {"url": "HTTPS://API.Shop.example./x"}, deny=["Http(domain:*.shop.example)"]) == "deny"
    assert (
        decide("Http", {"url": "https://a.example/x/../%61dmin/1"}, deny=["Http(https://a.example/admin*)"]) == "deny"
    )
    assert decide("Http", {"url": "https://a.example", "method": "POST"}, ask=["Http(method:POST)"]) == "ask"
    assert [decide(name, {}, deny=["mcp__git"]) for name in ("mcp__git__push", "mcp__github__push")] == ["deny", None]


@pytest.mark.parametrize(
    ("permissions", "words"),
    [
        ({"deny": ["bash"]}, "Did you mean 'Bash'"),
        ({"deny": ["Bash(rm *"]}, "cannot read"),
        ({"deny": ["Bash(command:rm *)"]}, "leave out 'command:'"),
        ({"deny": ["Read({1..9999})"]}, "limit of 1000"),
        ({"deny": ["lookup(a*)"]}, r"lookup\(parameter:pattern\)"),
        ({"deny": ["lookup(kye:a)"]}, "Did you mean 'key'"),
        ({"denied": ["lookup"]}, "unknown field denied"),
        ({"deny": "lookup"}, "permissions"),
    ],
)
def test_a_rule_that_could_never_apply_is_refused(permissions, words):
    with pytest.raises(ConfigError, match=words):
        Agent(tools=[lookup], permissions=permissions)


async def test_an_approval_is_for_one_call_and_a_later_deny_rule_still_wins(make_agent):
    sent = []
    send = tool(lambda to: sent.append(to), name="send")
    agent = make_agent([use("send", to="a"), use("send", to="b")], "done", tools=[send], permissions={"ask": ["send"]})
    await agent.approve("s", (await agent.run("go", session_id="s")).pending[0].call_id)
    assert ((await agent.run(session_id="s")).pending[0].input, sent) == ({"to": "b"}, ["a"])
    await agent.approve("s")
    result = await make_agent(tools=[send], permissions={"deny": ["send"]}).run(session_id="s")
    assert (result.tool_calls[1].status, sent) == ("denied", ["a"])


async def test_reads_beside_a_waiting_one_run_and_several_can_wait(make_agent):
    reads = [use("lookup", key=key) for key in ("secret1", "open", "secret2")]
    agent = make_agent(reads, "done", tools=[lookup], permissions={"ask": ["lookup(key:secret*)"]})
    first = await agent.run("go", session_id="s")
    assert ([made.input["key"] for made in first.tool_calls], len(first.pending)) == (["open"], 2)
    await agent.approve("s", first.pending[1].call_id)
    assert (await agent.run(session_id="s")).pending == first.pending[:1]
    await agent.deny("s")
    assert [made.status for made in (await agent.run(session_id="s")).tool_calls] == ["denied", "ok", "ok"]


def test_in_a_terminal_the_person_is_asked(cli, provider):
    Path("a.toml").write_text('tools = ["Write"]\npermissions.ask = ["Write"]')
    provider.script = [use("Write", file_path="yes", content="x"), use("Write", file_path="no", content="x"), "done"]
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\nnot that one\n")
    with cli.start("run", "a.toml", "-p", "go", stdin=terminal, stderr=terminal) as process:
        assert (process.stdout.read(), process.wait()) == ("done\n", 0)
    assert b'Run Write {"file_path":"no"' in os.read(keyboard, 10_000)
    os.close(keyboard)
    os.close(terminal)
    assert (Path("yes").exists(), Path("no").exists(), "not that one" in last_message(provider)) == (True, False, True)


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        ("pay(amount:100)", {"amount": 100.0}),
        ("pay(to:bob)", {"to": ["al", "bob"]}),
        ("pay(to:Nguyễn)", {"to": "Nguye\u0302\u0303n"}),
        ("Bash(git push)", {"command": "git push $nothing"}),
        ("Http(https://a.example/admin*)", {"url": "https://a.example./admin"}),
        ("Http(https://a.example:443/admin*)", {"url": "https://a.example/admin"}),
        ("Http(domain:xn--bcher-kva.example)", {"url": "https://bücher.example/"}),
        ("WebFetch(domain:a.example)", {"url": "https://a.example/"}),
        ("Read(.)", {"file_path": "a"}),
        ("Read(~)", {"file_path": "a"}),
        ("Read(app/[id])", {"file_path": "app/[id]/page.tsx"}),
        ("Http(method:post)", {"method": "POST"}),
        ("Http(domain:a.example:8080)", {"url": "http://a.example:8080/"}),
        ("Http(http://a.example/admin*)", {"url": "http://a.example//admin"}),
    ],
)
def test_a_rule_matches_a_value_however_it_is_spelt(rule, arguments):
    assert decide(rule.partition("(")[0], arguments, deny=[rule]) == "deny"


async def test_a_rule_sees_the_defaults_of_a_tool_that_takes_a_model():
    class Refund(BaseModel):
        amount: int
        currency: str = "USD"

    def refund(request: Refund) -> str:
        return "paid"

    turns = [call("refund", amount=1), call("refund", amount=1, currency="VND")]
    result = await use_tools(turns, tools=[refund], permissions={"deny": ["refund(currency:USD)"]})
    assert [made.status for made in result.tool_calls] == ["denied", "ok"]


@pytest.mark.parametrize("rule", ["Read(current/keys/**)", "Read(current/*/a.pem)", "Read(current)"])
async def test_a_denied_path_that_goes_through_a_link_is_denied_where_the_link_leads(rule):
    Path("releases/7/keys").mkdir(parents=True)
    Path("releases/7/keys/a.pem").write_text("SECRET")
    Path("current").symlink_to("releases/7")
    turn = [call("Read", file_path="releases/7/keys/a.pem"), call("Grep", pattern=".")]
    result = await use_tools([turn], tools=["Read", "Grep"], permissions={"deny": [rule]})
    assert [made.output for made in result.tool_calls] == [f"Denied: deny rule {rule}", "No line matches .."]


@pytest.mark.parametrize(
    "command",
    ["$(" * 7000 + "a" + ")" * 7000, "a&&" * 9000 + "b", ("watch " + "eval su " * 24 + "a;") * 140, "a" * 30_001],
    ids=["deep", "many", "wrapped", "long"],
)
def test_a_command_that_is_too_much_to_read_counts_as_anything(command):
    assert decide("Bash", {"command": command}, deny=["Bash(git push *)"]) == "deny"


def test_a_path_that_is_too_long_to_match_is_denied():
    assert decide("Read", {"file_path": "a/b/" * 200_000}, deny=["Read(**/a/**/*.key)"]) == "deny"
