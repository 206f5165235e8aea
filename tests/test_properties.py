"""Our own parsers against an oracle, on random input."""

import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import program
from mutations import rounds

from reinlog import ConfigError, ToolError
from reinlog.policy.globs import PathPattern, any_of, compile_glob, wildcard
from reinlog.policy.host_commands import HostCommands, NotPermitted
from reinlog.policy.rules import Permissions, Rules
from reinlog.policy.shell import Command, NotSimple, parse_simple, render
from reinlog.policy.workspace import Workspace
from reinlog.tools.patterns import LinePattern
from reinlog.tools.skills import Skills


def joined(rng, pieces, most):
    return "".join(rng.choices(pieces, k=rng.randint(1, most)))


@pytest.fixture
def bash(tmp_path):
    """Runs text where the only programs are wrappers and two that write down their arguments."""
    Path("bin").mkdir()
    for name in ("vcs", "say"):
        Path("bin", name).write_text(f"#!/bin/sh\nprintf '%s\\37' {name} \"$@\" > .ran.$$\n")
        Path("bin", name).chmod(0o755)
    for name in ("bash", "sh", "env", "nice", "nohup", "timeout", "xargs", "find", "stdbuf"):
        Path("bin", name).symlink_to(program(name))

    def run(source):
        here = Path(tempfile.mkdtemp(dir=tmp_path))  # a new one, since a coprocess may outlive its shell
        options = {"cwd": here, "env": {"PATH": str(tmp_path / "bin")}, "start_new_session": True}
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(["bash", "--norc", "-c", "--", source], **options, **pipes) as shell:
            try:
                shell.communicate(timeout=1)
            except subprocess.TimeoutExpired:
                os.killpg(shell.pid, signal.SIGKILL)
        ran = [file.read_bytes().decode().split("\x1f")[:-1] for file in here.glob(".ran.*")]
        shutil.rmtree(here, ignore_errors=True)
        return sorted(ran)

    return run


AROUND = [
    *r"""say a; @¦@ && say¦say | @¦@ | say >o¦( @ )¦{ @; }¦! @¦time @¦time -p @¦coproc @¦coproc n { @; }¦@ & wait¦A=1 @¦>o @
¦say $(@)¦say "$(@)"¦say `@`¦say "`@`"¦say <(@)¦say >(@)¦say ${x:-$(@)}¦say "${x:-`@`}"¦say ${x:-`@`}¦say ${x#$(@)}¦x=a; say ${x/a/`@`}
¦say $((1+$(@)0))¦(( $(@)1 ))¦[[ $(@) ]]¦[[ a =~ $(@) ]]¦[[ a == `@` ]]¦[ "$(@)" ]¦x=$(@)¦x=($(@))¦x[$(@)0]=1¦export x=`@`¦say >$(@)o¦say <<<$(@)
¦if @; then say; fi¦for i in a; do @; done¦for i in $(@); do say; done¦while @; do break; done¦case a in a) @;; esac¦case a in $(@)) ;; esac
¦say <<E↵$(@)↵E¦say <<E↵ `@`↵E¦say <<-E↵	$(@)↵	E¦say <<E↵a $(@)↵E¦say <<'E'↵a↵E↵@¦say <<E | @↵a↵E¦say <<E; @↵a↵E¦@ <<E↵a↵E¦say <<'E'↵a\↵E↵@
¦say # a↵@¦say # a\↵@¦say \\↵@¦say a#b; @¦say $'\''; @¦say $"a"; @¦say ↵@¦say ${#x}; @¦x=1↵@¦say |↵@¦say &&↵@
¦env @¦env -u A @¦env - A=1 PATH="$PATH" @¦env -S §¦env -S§¦nice -n 1 @¦nohup @¦timeout 1 @¦timeout -s INT 1 @¦command @¦command -- @¦exec @¦exec -a n @
¦builtin eval §¦stdbuf -oL @¦xargs @¦echo | xargs -I{} @¦find . -maxdepth 0 -exec @ \;¦find . -maxdepth 0 -exec nice {} \; -exec @ \;
¦sh -c §¦bash -ec §¦bash -c -- §¦eval §¦eval @¦trap § EXIT¦trap -- § EXIT¦echo § | sh¦sh <<<§¦. <(echo §)¦nice sh -c §¦env bash -c 'eval "$0"' §""".replace(
        "\n", ""
    )
    .replace("↵", "\n")
    .split("¦")
]
PUSH = (
    ["vcs push"] * 6
    + r"""vcs push a¦vcs  'push'¦"vcs" pu\sh¦\vcs push¦v""cs push¦vcs 2>&1 push¦vcs >o push¦vcs <<<a push¦vcs push $x¦$x vcs push¦vcs $x push¦vcs $'push'¦vcs pu{s,}h¦vcs push>o¦vcs {a}>o push¦vcs 3>o push¦vcs >&2 push¦vcs 2>&- push¦vcs $"push"¦vcs pu\↵sh""".replace(
        "↵", "\n"
    ).split("¦")
)
NOISE = [*" \t\n;&|()'\"`\\$#{}=!*?[]~-,a1\r\xa0é", "\\\n", "$(", "<<", "<o ", ">o ", " 2>&1", "say "]


def some_command(rng):
    source = rng.choice(PUSH)
    for _ in range(rng.randint(1, 3)):
        source = re.sub(
            "[@§]", lambda mark, inner=source: inner if mark[0] == "@" else shlex.quote(inner), rng.choice(AROUND)
        )
    for _ in range(rng.choice([0, 0, 1, 2])):
        at = rng.randrange(len(source) + 1)
        source = source[:at] + rng.choice(NOISE) + source[at + (rng.random() < 0.2) :]
    return source


def test_what_bash_runs_is_what_a_deny_rule_saw(bash):
    rules = {text: Rules(Permissions(deny=[f"Bash({text})"]), Workspace(".")) for text in ("vcs push", "vcs push *")}
    pushed, missed = 0, []
    for rng in rounds(60):
        ran = bash(source := some_command(rng))
        for text, rule in rules.items():
            if any(argv[: 2 if "*" in text else None] == ["vcs", "push"] for argv in ran):
                pushed += 1
                missed += [] if rule.decide("Bash", "Bash", {"command": source}) else [source]
    assert not missed, "\n".join(map(repr, sorted(set(missed), key=len)[:60]))
    assert pushed > 20


def test_a_literal_command_means_to_bash_what_it_means_to_us_also_when_rebuilt(bash):
    pieces = [
        *"  aé1-=,.~^%@:+'\"\\$#!*\t",
        "'a b'",
        '"a\\"b"',
        '"$"',
        "\\ ",
        "''",
        " | say ",
        "; say ",
        "\nsay ",
        " && say ",
        " 2>&1",
        " </dev/null ",
        "{a,b}",
        "\\\n",
        "\\;",
        "2",
        "&",
    ]
    compared = 0
    for rng in rounds(200):
        with suppress(NotSimple):
            script = parse_simple(source := "say " + joined(rng, pieces, 9))
            expected = sorted(command.argv for _, pipeline in script for command in pipeline)
            assert bash(source) == expected, source
            assert bash(render(script, [])) == expected, source
            compared += 1
    assert compared > 20


def test_any_rule_is_refused_or_can_judge_any_call():
    pieces = [
        *"()*:/.~[]{},!\\ a-?\0é\n",
        "**",
        "domain:",
        "https://",
        "..",
        "[z-a]",
        "[[:alpha:]]",
        "{1..9999}",
        "url:",
        "\udc80",
    ]
    tools, judged = ["Bash", "Read", "Edit", "Http", "pay", "mcp__a", "*"], 0
    for rng in rounds(500):
        kind, tool = rng.choice(["allow", "ask", "deny"]), rng.choice(tools)
        try:
            rules = Rules(Permissions(**{kind: [f"{tool}({joined(rng, pieces, 6)})"]}), workspace := Workspace("."))
        except ConfigError:
            continue
        text = joined(rng, pieces, 6)
        verdict = rules.decide(tool, tool, dict.fromkeys(("command", "file_path", "url", "a"), text))
        assert verdict is None or verdict.decision == kind
        assert not workspace.is_unlisted(f"{workspace.root}/{text}") or kind != "allow" or ".." in text
        judged += 1
    assert judged > 100


def test_a_host_command_wildcard_never_lets_in_an_option_or_a_private_path():
    pieces, commands, allowed = [*"ab-=/.* \n", "..", ".env", "--"], None, 0
    for rng in rounds(2000):
        pattern, argument = joined(rng, "ab*/*", 4), joined(rng, pieces, 5)
        fits = bool(re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), argument, re.S))
        assert bool(wildcard(pattern).fullmatch(argument)) == fits
        commands = HostCommands([f"mytool {pattern}"], [])
        with suppress(NotPermitted):
            commands.permit(Command(["mytool", argument], []), None, bool, lambda _: False)
            parts = re.split("[/=]", argument)
            assert fits and argument[0] != "-" and not any(part == ".." or part.startswith(".env") for part in parts)
            allowed += 1
    assert allowed > 100


def test_a_path_rule_covers_what_its_glob_matches():
    pieces, covered = [*"abÉé*?/", "**/", "[ab]", "{a,b/a}", "e\u0301", "ab"], 0
    for rng in rounds(150):
        pattern = os.path.normpath("a/" + joined(rng, pieces, 5))
        globs = [compile_glob(f"/w/{pattern}{below}", ignore_case=True) for below in ("", "/**")]
        is_covered = any_of([PathPattern(one, "/w", forbids=True) for one in (pattern, "other/*.key")])
        for _ in range(20):
            path = os.path.normpath("/w/a/" + joined(rng, [*"abBé/", "E\u0301", "ab"], 5))
            expected = any(matches(path) for matches in globs)
            # secrets/** also covers the folder itself.
            assert is_covered(path) == expected or (not expected and pattern.endswith("/**")), (pattern, path)
            covered += expected
    assert covered > 50


def test_the_quick_ways_to_search_find_the_lines_that_re2_finds(monkeypatch):
    monkeypatch.setattr("reinlog.tools.patterns._BYTES_PER_CANDIDATE", 1)
    letters = [*"abABĐđỗỖ1_ .-\t]}", "ab", "đỗ", "o\u0302\u0303", "aba"]
    pieces = [
        *"abĐỗ1 .^$|*+?-]}{",
        *r"\d \w \W \s \b \. [^a] [a-đ] []a] (a|Đ) {2} {1,} {,2} ab đỗ aba aB1 (?i) (ab)? {0} (a|b )".split(),
    ]
    pieces += [r"\x61", "ỗỖĐ", r"\Qa.\E", "[[:alpha:]]", r"\pL", "(?:ab|", r"\|", "*?"]
    rng, skimmed = random.Random(0), 0
    lines = [joined(rng, letters, 8).encode() for _ in range(100)] + [b"", b"a\xffb", b"\xe1aba", b"aba\xc3"]
    run = bytearray(b"\n".join([*lines, b""]))
    for rng in rounds(600):
        source, ignore_case = joined(rng, pieces, 5), rng.random() < 0.5
        with suppress(ToolError):
            pattern = LinePattern(source, ignore_case=ignore_case)
            found = [run[run.rfind(b"\n", 0, end) + 1 : end] for _, end in pattern.lines(run)]
            assert found == [line for line in lines if pattern.search(line)], (source, ignore_case)
            skimmed += pattern._skim(run) is not None
    assert skimmed > 50


def test_a_skill_reads_the_same_however_it_was_saved_or_is_refused_alike():
    def read(text):
        Path("SKILL.md").write_bytes(text.encode())
        with suppress(ConfigError):
            skills = Skills(["."], Workspace("."))
            return skills.spec["description"], skills("a") if "- a:" in skills.spec["description"] else ""

    pieces, accepted = (
        [*"  \n:'\"#>|-[]{}&*!%@é\t\x85\0", "đổi trả", "---", "\n  ", "\nname: b", "<<: ", "!!python/name:os "],
        0,
    )
    for rng in rounds(100):
        front = f"---\nname: a\ndescription: {rng.choice(['', 'Use it'])}{joined(rng, pieces, 4)}\n--- \n"
        saved = (front.replace(" ", rng.choice(" \xa0")) + "Step one.\nStep two.\n").replace(
            "\n", rng.choice(["\n", "\r", "\r\n"])
        )
        clean = read(front + "Step one.\nStep two.\n")
        again = read(rng.choice(["", "\ufeff"]) + unicodedata.normalize(rng.choice(["NFC", "NFD"]), saved))
        assert clean == again or "---" in front[3:-5], saved
        accepted += clean is not None
    assert accepted > 20
