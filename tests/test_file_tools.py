import gzip
import os
import random
import subprocess
import unicodedata

import pytest
from helpers import use_tool

from reinlog import ToolError
from reinlog.policy.workspace import Workspace

SETTINGS = {"workspace": "site", "store": "site/data/runs.db"}


@pytest.fixture
def site(tmp_path):
    site = tmp_path / "site"
    files = {"logs/error.log": "one\nTwo needle\nthree\n", "app.py": "needle = 1\n", "data/notes.txt": "notes\n"}
    private = [
        ".env",
        ".env.production",
        "config/.ENV",
        ".envs/live",
        ".reinlog/other.db",
        "../site-other/a",
        "../outside",
    ]
    for name, text in (files | dict.fromkeys(private, "needle SECRET\n")).items():
        (site / name).parent.mkdir(parents=True, exist_ok=True)
        (site / name).write_text(text)
    links = {"out": "../outside", "up": "..", "env": ".env", "db": "data/runs.db", "current.log": "logs/error.log"}
    for name, target in links.items():
        (site / name).symlink_to(target)
    os.mkfifo(site / "pipe")
    return site


FORBIDDEN = ["../outside", "logs/../../outside", "../site-other/a", "out", "up/outside", "up/site/.env", "env", "db"]
FORBIDDEN += [".env", "./.env.production", "config/.ENV", ".envs/live", ".reinlog/other.db", "pipe", "a\0b"]
FORBIDDEN += ["data/runs.db", "data/runs.db-wal", "data/runs.db-shm"]


@pytest.mark.parametrize("path", FORBIDDEN)
async def test_a_private_or_outside_path_is_refused(path, site):
    for name, arguments in (("Read", {"file_path": path}), ("Grep", {"pattern": ".", "path": path})):
        made = await use_tool(name, SETTINGS, **arguments)
        assert (made.status, "SECRET" in made.output) == ("error", False)


async def test_searches_show_nothing_private_or_outside(site):
    listed = await use_tool("Glob", SETTINGS, pattern="**/*")
    assert listed.output.split() == ["app.py", "current.log", "data/notes.txt", "logs/error.log"]
    found = await use_tool("Grep", SETTINGS, pattern="needle")
    assert found.output.splitlines() == [
        "app.py:1:needle = 1",
        "current.log:2:Two needle",
        "logs/error.log:2:Two needle",
    ]
    for pattern in ("../*", ".env*", "up/*", "/**"):
        assert "No file" in (await use_tool("Glob", SETTINGS, pattern=pattern)).output


def test_a_link_swapped_in_after_the_check_is_not_followed(site, monkeypatch):
    workspace = Workspace(site)
    monkeypatch.setattr(workspace, "resolve", lambda path: site / path)
    for path in ("out", "up/outside"):
        with pytest.raises(ToolError, match="Cannot read"):
            workspace.open(path)


@pytest.mark.parametrize("path", ["/logs/error.log", "/var/log/nginx/error.log", "error.log", "logs/eror.log", "logs"])
async def test_a_wrong_path_gets_the_right_one_suggested(path, site):
    made = await use_tool("Read", SETTINGS, file_path=path)
    assert (made.status, "logs/error.log" in made.output.removeprefix(path)) == ("error", True)


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({}, "1\tone\n2\tTwo needle\n3\tthree"),
        ({"offset": 2, "limit": 1}, "2\tTwo needle\n[More lines follow. Continue with offset=3.]"),
        ({"offset": -1}, "3\tthree"),
        ({"offset": 9}, "(current.log has 3 lines)"),
    ],
)
async def test_read(arguments, shown, site):
    assert (await use_tool("Read", SETTINGS, file_path="current.log", **arguments)).output == shown


async def test_an_absolute_path_inside_the_workspace_works(site):
    assert (await use_tool("Read", SETTINGS, file_path=str(site / "app.py"))).output == "1\tneedle = 1"


@pytest.mark.parametrize(
    ("arguments", "listed"),
    [
        ({"pattern": "*.log"}, ["current.log", "logs/error.log"]),
        ({"pattern": "./logs/*"}, ["logs/error.log"]),
        ({"pattern": "*.{py,txt}"}, ["app.py", "data/notes.txt"]),
        ({"pattern": "logs/*.log", "path": "logs"}, ["logs/error.log"]),
    ],
)
async def test_glob(arguments, listed, site):
    assert (await use_tool("Glob", SETTINGS, **arguments)).output.split() == listed


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"pattern": "^two", "ignore_case": True, "path": "logs"}, "logs/error.log:2:Two needle"),
        ({"pattern": "e", "glob": "error.*", "output_mode": "count"}, "logs/error.log:3"),
        ({"pattern": "needle", "glob": "*.py", "output_mode": "files_with_matches"}, "app.py"),
        ({"pattern": r"one\s+Two"}, r"No line matches one\s+Two."),
    ],
)
async def test_grep(arguments, shown, site):
    assert (await use_tool("Grep", SETTINGS, **arguments)).output == shown


async def test_a_bad_pattern_is_explained_and_a_nasty_one_finishes(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 5000 + "!")
    assert "Invalid regular expression" in (await use_tool("Grep", pattern="(?<=a)b")).output
    assert "No line matches" in (await use_tool("Grep", pattern="(a+)+$")).output


TEXT = "Khởi động\nLỖI kết nối\n"
SAVED = {
    "bom.log": b"\xef\xbb\xbf" + TEXT.encode(),
    "windows.log": TEXT.replace("\n", "\r\n").encode(),
    "unfinished.log": TEXT.rstrip().encode(),
    "rotated.log.gz": gzip.compress(TEXT.encode()),
    "truncated.log": b"\0" * 5000 + TEXT.encode(),
    "crashed.log": TEXT.replace("\n", "\0\0\0\n", 1).encode(),
    "decomposed.log": unicodedata.normalize("NFD", TEXT).encode(),
}


@pytest.mark.parametrize("name", SAVED)
async def test_a_log_as_really_saved_reads_like_a_clean_one(name, tmp_path):
    (tmp_path / name).write_bytes(SAVED[name])
    read, found = (
        await use_tool("Read", file_path=name),
        await use_tool("Grep", pattern="^lỗi kết nối$", ignore_case=True),
    )
    assert unicodedata.normalize("NFC", read.output) == "1\tKhởi động\n2\tLỖI kết nối"
    assert unicodedata.normalize("NFC", found.output) == f"{name}:2:LỖI kết nối"


async def test_a_file_that_is_not_utf8_text_is_named_and_not_passed_over(tmp_path):
    (tmp_path / "wide.log").write_bytes(TEXT.encode("utf-16"))
    assert (await use_tool("Read", file_path="wide.log")).output == "wide.log is not UTF-8 text."
    assert "not UTF-8 text: wide.log" in (await use_tool("Grep", pattern="LỖI")).output


@pytest.mark.parametrize("seed", range(30))
async def test_grep_agrees_with_the_systems_across_read_boundaries(seed, tmp_path, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setattr("reinlog.tools.lines._RUN_BYTES", rng.choice([1, 7, 40, 4000]))
    lines = ["".join(rng.choices("ab ", k=rng.randrange(6))) for _ in range(80)]
    (tmp_path / "f").write_text("\n".join(lines) + "\n")
    pattern, around = rng.choice(["aab", "^$", "b a$", "^a|bbb", "a*"]), rng.randrange(4)
    command = ["grep", "-EHn", *[f"-C{around}"] * bool(around), pattern, "f"]
    expected = subprocess.run(command, capture_output=True, text=True).stdout.removesuffix("\n")
    made = await use_tool("Grep", pattern=pattern, context=around, path="f")
    assert made.output == (expected or f"No line matches {pattern}.")


async def test_large_files_are_searched_side_by_side_and_reported_in_order(tmp_path):
    for name, lines in (("a", 2_000_000), ("b", 1), ("c", 1_000_000)):
        (tmp_path / name).write_text("noise\n" * lines + "hit\nhit\n")
    shown = (await use_tool("Grep", pattern="h.t", limit=5)).output.splitlines()
    assert shown[:5] == ["a:2000001:hit", "a:2000002:hit", "b:2:hit", "b:3:hit", "c:1000001:hit"]
    assert shown[5].startswith("[More lines match")
