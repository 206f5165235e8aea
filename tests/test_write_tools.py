import os
import unicodedata
from pathlib import Path

import pytest
from helpers import use_tool


async def test_write_creates_folders_and_keeps_a_files_mode_and_links():
    assert (await use_tool("Write", file_path="a/b/báo cáo.md", content="Xin chào")).status == "ok"
    target = Path("a/b/báo cáo.md")
    target.chmod(0o750)
    Path("link").symlink_to(target)
    with target.open() as reader:
        await use_tool("Write", file_path="link", content="new")
        assert reader.read() == "Xin chào"
    assert (target.read_text(), target.stat().st_mode & 0o777, Path("link").is_symlink()) == ("new", 0o750, True)
    assert os.listdir("a/b") == [target.name]


@pytest.mark.parametrize(
    "path",
    [
        "../outside",
        "out",
        "up/new",
        "dangling",
        ".env",
        "a/.env.local",
        "runs.db-wal",
        ".git/hooks/x",
        "sub/.GIT/config",
        ".",
        "fixed",
    ],
)
async def test_neither_tool_changes_what_it_must_not(path, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    for file in (tmp_path / "outside", site / ".env", site / "fixed"):
        file.write_text("old")
    (site / "fixed").chmod(0o444)
    for name, target in {"out": "../outside", "up": "..", "dangling": "../new"}.items():
        (site / name).symlink_to(target)
    for name, arguments in (("Write", {"content": "new"}), ("Edit", {"old_string": "old", "new_string": "new"})):
        assert (
            await use_tool(name, {"workspace": site, "store": site / "runs.db"}, file_path=path, **arguments)
        ).status == "error"
    assert {file.read_text() for file in (tmp_path / "outside", site / ".env", site / "fixed")} == {"old"}
    assert sorted(os.listdir(tmp_path)) == ["outside", "site"]


async def test_a_write_that_fails_leaves_the_old_file_and_no_draft(monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left on device")

    Path("a").write_text("old")
    monkeypatch.setattr("reinlog.tools.write.os.replace", full)
    made = await use_tool("Write", file_path="a", content="new")
    assert ("No space left" in made.output, Path("a").read_text(), sorted(os.listdir())) == (
        True,
        "old",
        [".reinlog", "a"],
    )


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: b"\xff" + unicodedata.normalize("NFD", text).encode(),
    ],
)
async def test_edit_changes_only_what_was_asked_however_the_file_was_saved(save):
    Path("a").write_bytes(save("một\nhai\nbốn\n"))
    await use_tool("Edit", file_path="a", old_string="một\nhai", new_string="một\nrưỡi\nhai")
    assert Path("a").read_bytes() == save("một\nrưỡi\nhai\nbốn\n")


@pytest.mark.parametrize(
    ("arguments", "words", "after"),
    [
        ({"old_string": "a"}, "2 times", "a a"),
        ({"old_string": "z"}, "not in", "a a"),
        ({"old_string": "a", "replace_all": True}, "Replaced 2", "b b"),
    ],
)
async def test_edit_needs_one_match_unless_told_otherwise(arguments, words, after):
    Path("f").write_text("a a")
    assert words in (await use_tool("Edit", file_path="f", new_string="b", **arguments)).output
    assert Path("f").read_text() == after
