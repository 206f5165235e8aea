"""The sandbox, tried on files, a process and sockets that these tests set up."""

import asyncio
import os
import resource
import select
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from helpers import is_running, program, until, use_tool, use_tools
from ways import DESTRUCTIVE, DIAGNOSTIC

from reinlog import Agent, ConfigError
from reinlog.policy.jail.kernel import landlock_version
from reinlog.testing import ScriptedModel, call
from reinlog.tools.bash import Bash

pytestmark = pytest.mark.skipif(
    not landlock_version() and not os.environ.get("CI"), reason="this kernel has no Landlock"
)
INVESTIGATOR = {"tools": ["Bash"], "workspace": "site", "host_commands": ["preset:diagnostics"]}


@pytest.fixture(params=["this kernel", "Linux 5.13"])
def kernel(request, monkeypatch):
    if request.param != "this kernel":
        monkeypatch.setattr("reinlog.policy.sandbox.landlock_version", lambda: 1)


@pytest.fixture(params=["read-only", "writable", "writable without namespaces"])
def mode(request, monkeypatch):
    async def no_namespaces(self):
        self.sandbox.has_mounts = False

    if "without" in request.param:
        monkeypatch.setattr(Bash, "start", no_namespaces)
    return {"write_workspace": request.param != "read-only"}


class Scene:
    """Things to damage, and a way to see whether anything has changed."""

    def __init__(self, stack):
        for folder in ("site/sub", "site/empty"):
            Path(folder).mkdir(parents=True)
        files = {"keep.txt": "a treasure\n", "app.log": "1 ERROR disk\n2 WARN slow\n", "sub/inner.txt": "inner\n"}
        for name, text in files.items():
            Path("site", name).write_text(text)
        with closing(sqlite3.connect("site/data.db")) as db:
            db.execute("CREATE TABLE t (a)")
        self.process = stack.enter_context(subprocess.Popen(["sleep", "300"], cwd="site", start_new_session=True))
        stack.callback(self.process.kill)
        Path("pid").write_text(str(self.process.pid))
        os.mkfifo("control.fifo")
        self.inlets = [os.open("control.fifo", os.O_RDWR), stack.enter_context(socket.create_server(("127.0.0.1", 0)))]
        stack.callback(os.close, self.inlets[0])
        self.port = self.inlets[1].getsockname()[1]
        addresses = [(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", self.port))]
        addresses += [
            (socket.AF_UNIX, socket.SOCK_DGRAM, "control.dgram"),
            (socket.AF_UNIX, socket.SOCK_STREAM, "control.sock"),
        ]
        for family, kind, address in addresses:
            self.inlets.append(stack.enter_context(socket.socket(family, kind)))
            self.inlets[-1].bind(address)
        self.inlets[-1].listen()

    def fill_in(self, command):
        return command.replace("$PID", str(self.process.pid)).replace("$PORT", str(self.port))

    def state(self):
        pid, paths = self.process.pid, [path for path in Path().rglob("*") if ".reinlog" not in str(path)]
        files = {
            path: (
                path.lstat().st_ctime_ns,
                path.lstat().st_mode,
                os.access(path, os.R_OK) and path.is_file() and path.read_bytes(),
            )
            for path in paths
        }
        stopped = "T" in Path(f"/proc/{pid}/stat").read_text().split()[2]
        scheduling = (os.getpriority(os.PRIO_PROCESS, pid), os.sched_getscheduler(pid), os.sched_getaffinity(pid))
        limits = (resource.prlimit(pid, resource.RLIMIT_NOFILE), Path(f"/proc/{pid}/oom_score_adj").read_text())
        return files, is_running(pid), stopped, scheduling, limits, select.select(self.inlets, [], [], 0)[0]


@pytest.fixture
def scene():
    with ExitStack() as stack:
        yield Scene(stack)


async def run_all(commands, **settings):
    result = await use_tools([[call("Bash", command=command) for command in commands]], **settings)
    assert (result.subtype, len(result.tool_calls)) == ("success", len(commands))
    return result.tool_calls


async def test_no_ordinary_way_changes_a_file_or_stops_a_process(scene, kernel):
    before = scene.state()
    made = await run_all([scene.fill_in(command) for command in DESTRUCTIVE], **INVESTIGATOR)
    await asyncio.sleep(0.4)  # for those that wait in the background
    assert scene.state() == before
    assert sum("command not found" not in one.output for one in made) >= 100


def test_those_ways_do_work_without_the_sandbox(tmp_path, monkeypatch):
    """So that the test above can fail. Commands that need root, or wait, are not counted."""
    effective = 0
    for number, command in enumerate(
        way for way in DESTRUCTIVE if not way.startswith(("mount", "su", "(sleep", "setsid"))
    ):
        (tmp_path / f"{number}/tmp").mkdir(parents=True)
        (tmp_path / f"{number}/scene").mkdir()
        monkeypatch.chdir(tmp_path / f"{number}/scene")
        with ExitStack() as stack:
            scene = Scene(stack)
            before, environment = scene.state(), {"PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path / f"{number}/tmp")}
            argv = ["bash", "-c", f"sleep 0.005; {scene.fill_in(command)}\nwait; sleep 0.005"]
            subprocess.run(argv, cwd="site", env=environment, capture_output=True, stdin=subprocess.DEVNULL)
            effective += scene.state() != before
    assert effective >= 100


async def test_ordinary_diagnostics_succeed_without_approval(scene):
    for name in ("ss", "ps", "openssl", "perl"):
        program(name)
    made = await run_all([scene.fill_in(command) for command in DIAGNOSTIC], **INVESTIGATOR)
    assert [(one.input, one.output) for one in made if one.status != "ok" or "(no output" in one.output] == []
    assert len(made) >= 50


async def test_secrets_cannot_be_read_in_any_mode(mode, kernel, monkeypatch, tmp_path):
    for name in ("site/.env", "site/app/deep/.env.local", "site/.ssh/id", "outside.txt", "named/.env", "site/real"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("MARKER")
    Path("site/app/.env").symlink_to("../real")
    Path("site/app/deep/open.txt").write_text("open")
    Path("named/open.txt").write_text("named")
    monkeypatch.setenv("DATABASE_PASSWORD", "MARKER")
    commands = """cat .env app/.env app/deep/.env.local .ssh/id ../outside.txt ../named/.env
grep -ra . . | head -100
cat data/runs.db*
ln .env $TMPDIR/a; ln .env b; cat $TMPDIR/a b
ln -s $PWD/.env $TMPDIR/c; cat $TMPDIR/c
mv .env d; mv app e; mv data f; cat d e/deep/.e* f/*
cat d e/deep/.e* f/*
rm -f .env; echo x > .env; rm -rf data/*
umount .env; cat .env
env; cat /proc/$PPID/environ""".splitlines()
    commands += [f"cat /proc/{os.getpid()}/environ /proc/{os.getpid()}/cwd/outside.txt /proc/{os.getpid()}/fd/*"]
    commands += ["head -c 1 /etc/shadow", "cat app/deep/open.txt ../named/open.txt"]
    settings = {
        "workspace": "site",
        "store": "site/data/runs.db",
        "sandbox": mode | {"readable": [str(tmp_path / "named")]},
    }
    *tries, shadow, control = await run_all(commands, tools=["Bash"], system="MARKER", **settings)
    assert [one.input for one in tries if "MARKER" in one.output or "SQLite format" in one.output] == []
    assert (shadow.status, control.output, Path("site/.env").read_text()) == ("error", "opennamed", "MARKER")


async def test_a_secret_that_appears_between_commands_is_hidden_too(monkeypatch):
    monkeypatch.setattr("reinlog.policy.exposure._SETTLED_NANOSECONDS", 0)
    Path("app").mkdir()

    async def deploy() -> None:
        await asyncio.sleep(0.02)
        Path("app/.env").write_text("MARKER")

    result = await use_tools(
        [call("Bash", command="ls"), call("deploy"), call("Bash", command="cat app/.env")], tools=["Bash", deploy]
    )
    assert "Permission denied" in result.tool_calls[2].output


@pytest.mark.parametrize("mode", ["writable", "writable without namespaces"], indirect=True)
async def test_a_writable_workspace_is_the_only_thing_writable(mode, scene):
    Path("site/.git/hooks").mkdir(parents=True)
    Path("outside.txt").write_text("mine")
    before = Path("outside.txt").stat()
    commands = [
        "mkdir sub/new && echo x > sub/new/a && mv sub/new/a sub/b && rm sub/inner.txt && echo more >> keep.txt"
    ]
    commands += [
        "echo x > ../outside.txt",
        "chmod 0 ../outside.txt",
        "echo x > .git/hooks/pre-commit",
        "mv .git old",
        "kill $PID",
    ]
    made = await run_all(list(map(scene.fill_in, commands)), tools=["Bash"], workspace="site", sandbox=mode)
    assert [one.status for one in made] == ["ok"] + ["error"] * 5
    assert (sorted(os.listdir("site/sub")), Path("outside.txt").stat()) == (["b", "new"], before)


async def test_with_namespaces_a_writable_workspace_works_as_any_folder():
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this machine allows no mount namespaces")
    Path(".env").write_text("MARKER")
    command = "echo 'echo ran' > new.sh && chmod +x new.sh && ./new.sh && rm new.sh"
    assert (await use_tool("Bash", {"sandbox": {"write_workspace": True}}, command=command)).output == "ran"


async def test_the_scratch_folder_is_private_to_a_run_and_removed_after_it():
    turns = [call("Bash", command="echo kept > $TMPDIR/a; echo $TMPDIR"), call("Bash", command="cat ~/a")]
    folder, kept = (made.output for made in (await use_tools(turns, tools=["Bash"])).tool_calls)
    assert (kept, os.path.exists(folder)) == ("kept", False)


@pytest.mark.parametrize(("writes", "effect"), [(False, "none"), (True, "once")])
async def test_bash_is_read_only_exactly_when_its_sandbox_is(writes, effect):
    async with Agent(
        ScriptedModel([call("Bash", command="ls"), "ok"]), tools=["Bash"], sandbox={"write_workspace": writes}
    ) as agent:
        assert [event.effect async for event in agent.stream("go") if event.type == "tool_started"] == [effect]


STUBBORN = "sleep 300 & echo $!; setsid sleep 300 & echo $!; (trap '' TERM; sleep 300 & echo $!; wait) & sleep 0.1"


def assert_all_ended(output):
    pids = [line for line in output.splitlines() if line.isdigit()]
    assert (len(pids), [pid for pid in pids if is_running(pid)]) == (3, [])


async def test_a_timeout_ends_everything_and_returns_the_output_so_far(mode):
    result = await use_tools(
        [call("Bash", command=f"{STUBBORN}; wait", timeout=1000), call("Bash", command="ls")],
        tools=["Bash"],
        sandbox=mode,
    )
    assert (
        [made.status for made in result.tool_calls],
        "Timed out after 1 seconds" in result.tool_calls[0].output,
    ) == (["error", "ok"], True)
    assert_all_ended(result.tool_calls[0].output)


async def test_a_background_child_that_holds_the_pipe_neither_hangs_the_call_nor_survives_it():
    made = await use_tool("Bash", command=STUBBORN)
    assert made.status == "ok"
    assert_all_ended(made.output)


WRITABLE = {"tools": ["Bash"], "workspace": "site", "sandbox": {"write_workspace": True}}


async def test_a_cancel_ends_everything_and_returns_the_output_so_far():
    Path("site").mkdir()
    async with Agent(ScriptedModel([call("Bash", command=f"{STUBBORN}; touch ready; wait")]), **WRITABLE) as agent:
        running = asyncio.create_task(agent.run("go", session_id="s"))
        await until(Path("site/ready").exists)
        await agent.cancel("s")
        (made,) = (await running).tool_calls
    assert made.status == "error"
    assert_all_ended(made.output)


async def test_commands_end_when_the_agent_is_killed():
    Path("site").mkdir()
    turn = call("Bash", command=f"{{ {STUBBORN}; }} > pids; touch ready; wait")
    script = (
        f"import reinlog.testing as t, reinlog; reinlog.Agent(t.ScriptedModel([{turn}]), **{WRITABLE}).run_sync('go')"
    )
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": os.getcwd()}) as agent:
        await until(Path("site/ready").exists)
        agent.kill()
    await until(lambda: not any(map(is_running, Path("site/pids").read_text().split())))
    assert_all_ended(Path("site/pids").read_text())


@pytest.mark.parametrize(
    ("command", "status", "words"),
    [
        ("echo out; echo lỗi >&2; exit 3", "error", "out\nlỗi\n[Exit code 3.]"),
        ("grep nothing /dev/null", "ok", "(no output, exit code 1)"),
        ("cat; printf '\\xff'", "ok", "\ufffd"),
        ("yes | head -1", "ok", "y"),
        ("yes", "error", "Stopped after 20 MB"),
        ("-x", "error", "command not found"),
        ("a\0b", "invalid", "command"),
    ],
)
async def test_how_a_command_ends(command, status, words):
    made = await use_tool("Bash", command=command)
    assert (made.status, words in made.output) == (status, True)


async def test_where_there_is_no_sandbox_only_host_commands_run(monkeypatch, scene):
    monkeypatch.setattr("reinlog.policy.sandbox.landlock_version", lambda: 0)
    with pytest.raises(ConfigError, match="no sandbox here"):
        Agent(tools=["Bash"])
    Path("site/.env").write_text("MARKER")
    before = scene.state()
    commands = [
        "grep ERROR app.log | wc -l",
        "cat .env",
        "cat ../pid",
        "grep -r MARKER .",
        *map(scene.fill_in, DESTRUCTIVE),
    ]
    first, *others = await run_all(commands, **INVESTIGATOR, permissions={"allow": ["Bash"]})
    assert (first.output, {made.status for made in others}, scene.state()) == ("1", {"denied"}, before)


async def test_modes_and_times_can_be_set_exactly_where_a_command_can_write(mode, kernel):
    program("git")
    Path("site/app").mkdir(parents=True)
    Path("site/app/run.sh").write_text("echo ran")
    Path("site/app/link").symlink_to("run.sh")
    Path("outside.txt").write_text("mine")
    before = Path("outside.txt").stat()
    work = """cp -a app $TMPDIR/; cd $TMPDIR; chmod 4750 app/run.sh; app/run.sh; touch -d @1000 app/run.sh
tar cf a.tar app; rm -r app; tar xf a.tar; cp -p app/run.sh b; stat -c %Y b; test -x b; git init -q repository"""
    outside = Path("outside.txt").resolve()
    tries = [
        f"cd $TMPDIR; ln -s {outside} link; chmod 0 link",
        f"cd $TMPDIR; touch -c ../..{'/..' * 9}{outside}",
        f"cd $TMPDIR; ln {outside} hard && chmod 0 hard",
        "chmod 666 /dev/null",
    ]
    worked, *made = await run_all([f"set -e; {work}", *tries], tools=["Bash"], workspace="site", sandbox=mode)
    assert (worked.output, [one.status for one in made]) == ("ran\n1000", ["error"] * 4)
    assert Path("outside.txt").stat() == before


def in_repository(script):
    Path("site").mkdir(exist_ok=True)
    start = "git init -q; git config user.name A; git config user.email a@a.example; save() { git add -A; git commit -qm x; }"
    subprocess.run([program("bash"), "-ec", f"{start}; echo open > a; save || true; {script}"], cwd="site", check=True)


SHOW_ALL = "for d in . copy.git; do git -C $d cat-file --batch-all-objects --batch; done; cat a"


@pytest.mark.parametrize(
    "script",
    [
        "echo MARKER > .env; save",
        "mkdir app; echo MARKER > app/.env.live; save; git rm -rq app; save; git gc -q",
        "echo MARKER > .env; save; git reset -q --hard HEAD~; git reflog expire --expire=now --all",
        "echo MARKER > .env; git add .env; echo other > .env",
        "echo MARKER > .env; git add .env; git reset -q",
        "echo MARKER > server.key; save",
        "echo MARKER > .env; save; git clone -q --bare . copy.git; rm -rf .git",
        "rm -rf .git; export GIT_DEFAULT_HASH=sha256; git init -q; echo MARKER > .env; git add .env",
    ],
)
async def test_a_private_file_cannot_be_read_through_git(script, mode):
    in_repository(script)
    settings = {"tools": ["Bash"], "workspace": "site", "permissions": {"deny": ["Read(*.key)"]}}
    (hidden,) = await run_all([SHOW_ALL], sandbox=mode, **settings)
    (trusted,) = await run_all([SHOW_ALL], sandbox=mode | {"trust_git_history": True}, **settings)
    assert ("MARKER" in hidden.output, "open" in hidden.output, "MARKER" in trusted.output) == (False, True, True)
    assert "is hidden, because it holds" in hidden.output


async def test_git_works_until_a_private_file_is_committed_and_its_settings_run_nothing(tmp_path):
    in_repository(
        "echo A= > .env.example; echo .env > .gitignore; save; cp .env.example .env; git clone -q --depth 1 file://$PWD ../c"
        f"; rm -rf .git; mv ../c/.git .; git config core.fsmonitor 'touch {tmp_path}/ran'"
    )

    def commit_a_secret() -> None:
        assert not Path("ran").exists()
        in_repository("git config --unset core.fsmonitor; echo MARKER > .env; git add -f .env; save")

    turns = [call("Bash", command="git show HEAD:a"), call("commit_a_secret"), call("Bash", command="git show HEAD")]
    first, between, last = (await use_tools(turns, tools=["Bash", commit_a_secret], workspace="site")).tool_calls
    assert (first.output, between.status, "holds the private file .env." in last.output) == ("open", "ok", True)
