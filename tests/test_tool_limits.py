"""Inputs that are too large or too deep are refused in words, and those just inside a limit fit in memory."""

import gzip
import io
import itertools
import os
import sqlite3
import subprocess
import zlib
from contextlib import closing
from pathlib import Path

import pypdf
import pytest
from helpers import refusal_under_memory_cap, use_tool, use_tools
from PIL import Image
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from reinlog import Agent, Attachment, ConfigError, HookMatcher, tool
from reinlog.policy.workspace import Workspace
from reinlog.testing import ScriptedModel, call
from reinlog.tools.attachments import prepare
from reinlog.tools.context import Scratch


def nested(depth, key="a"):
    value = {}
    for _ in range(depth):
        value = {key: value}
    return value


def output_under_cap(name, settings=None, /, megabytes=400, **arguments):
    """The start of what a built-in tool answers, in a process with little memory."""
    code = f"""
    from reinlog.testing import ScriptedModel, call
    model = ScriptedModel([call({name!r}, **{arguments!r}), "done"])
    result = await reinlog.Agent(model, tools=[{name!r}], **{settings or {}!r}).run("go")
    raise reinlog.ToolError(result.tool_calls[0].output[-200:])
    """
    return refusal_under_memory_cap(code, megabytes)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("Glob", {"pattern": "{a,b}" * 30}, "limit of 1000"),
        ("Glob", {"pattern": "[a" * 3000}, "4,096 characters"),
        ("Glob", {"pattern": "*a" * 20 + "*b"}, "No file matches"),
        ("Grep", {"pattern": "a" * 50_001}, "50,000 characters"),
        ("Grep", {"pattern": "((a{1000}){1000}){1000}"}, "Invalid regular expression"),
        ("Read", {"file_path": "a/" * 3000}, "4,096 characters"),
    ],
)
async def test_patterns_and_paths(name, arguments, words):
    Path("a" * 200).touch()
    assert words in (await use_tool(name, **arguments)).output


def test_an_edit_cannot_grow_a_file_without_end():
    Path("a").write_text("a" * 10**6)
    output = output_under_cap("Edit", file_path="a", old_string="a", new_string="b" * 10_000, replace_all=True)
    assert "larger than 128 MB" in output


def test_grep_keeps_only_the_start_of_long_lines_as_context():
    Path("a.gz").write_bytes(gzip.compress(b"a" * 8_000_000 + b"\n", 1) * 40 + gzip.compress(b"hit\n"))
    assert output_under_cap("Grep", megabytes=250, pattern="hit", context=50).endswith("a.gz:41:hit\n")


async def test_greps_result_is_limited_in_size_too(monkeypatch):
    monkeypatch.setattr("reinlog.tools.grep._MOST_CHARACTERS", 20)
    Path("a").write_text("a long line\n" * 9)
    shown = (await use_tool("Grep", pattern="line")).output.splitlines()
    assert (shown[:2], shown[2][:11], len(shown)) == (["a:1:a long line", "a:2:a long line"], "[More lines", 3)


async def test_a_tree_that_is_deeper_than_pythons_stack():
    scratch = Scratch()
    workspace, path = Workspace(scratch.path), "d/" * 1200 + "a.txt"
    before = workspace.fingerprint("none")
    subprocess.run(["install", "-D", os.devnull, path], cwd=scratch.path, check=True)
    assert (await use_tool("Glob", {"workspace": scratch.path}, pattern="*.txt")).output == path
    assert workspace.fingerprint("none") != before
    await scratch.remove()
    assert not os.path.exists(scratch.path)


def test_a_query_cannot_make_a_row_of_gigabytes():
    with closing(sqlite3.connect("a.db")) as db:
        db.execute("CREATE TABLE t (a)")
    query = "SELECT " + ",".join(f"hex(zeroblob(4000000 + {n}))" for n in range(500))
    assert "too big" in output_under_cap("Sql", {"databases": {"a": "a.db"}}, query=query)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ("{'properties': {str(n): {'type': 'string'} for n in range(10**5)}}", "over 2 MB"),
        ("__import__('functools').reduce(lambda a, _: {'items': a}, range(5000), {})", "nests too deeply"),
        (
            "{'$ref': '#/$defs/40', '$defs': {'0': {'required': ['a']}}"
            " | {str(n + 1): {'allOf': [{'$ref': f'#/$defs/{n}'}] * 2} for n in range(40)}}",
            "over 50,000 schemas",
        ),
    ],
)
def test_schemas(schema, words):
    code = f"reinlog.tool(lambda **_: 1, name='t', schema={{'type': 'object'}} | {schema}).validate({{}})"
    assert words in refusal_under_memory_cap(code)


async def test_what_a_python_tool_returns(monkeypatch):
    monkeypatch.setattr("reinlog.tools.outcome._MOST_YIELDED", 3)
    monkeypatch.setattr("reinlog.tools.outcome._MOST_FILES", 1)
    values = {"endless": itertools.count(), "deep": nested(50_000), "files": [Attachment(b"text")] * 3}
    tools = [tool(lambda: values.pop(next(iter(values))), name=name) for name in values]
    endless, deep, files = (await use_tools([call(name) for name in values], tools=tools)).tool_calls
    assert endless.output == "[0,1,2]\n\n[Only the first 3 items were read.]"
    assert (deep.status, deep.output[:12]) == ("ok", "{'a': {'a': ")
    assert files.output.endswith("text\n</file>\n\n[Only the first 1 files are shown.]")


@pytest.mark.parametrize(
    ("output", "words"),
    [({"additionalContext": "x" * 1_000_001}, "length <= 1000000"), ({"updatedInput": nested(5000)}, "over 100 deep")],
    ids=["long", "deep"],
)
async def test_a_hooks_output(output, words):
    hooks = {"PreToolUse": [HookMatcher(hooks=[lambda *_: {"hookSpecificOutput": output}])]}
    made = await use_tool("Glob", {"hooks": hooks}, pattern="*")
    assert (made.status, words in made.output) == ("denied", True)


async def test_a_schema_that_claude_would_refuse_is_declared_another_way_and_still_enforced():
    by_id, by_name = {"properties": {"id": {"type": "integer"}}, "required": ["id"]}, {"required": ["filter[name]"]}
    schema = {"type": "object", "properties": {"filter[name]": {"type": "string"}}, "anyOf": [by_id, by_name]}
    find = tool(lambda **given: given, name="find", schema=schema)
    shown = find.spec["input_schema"]
    _, alias = shown["properties"]
    assert ("anyOf" in shown, alias[:13], '"required":["id"]' in shown["description"]) == (False, "filter_name__", True)
    turns = [call("find", **given) for given in ({alias: "An"}, {}, {alias: "Bo"}, {"filter[name]": "Bo"})]
    async with Agent(
        ScriptedModel([turns, "done"]), tools=[find], permissions={"deny": [f"find({alias}:Bo)"]}
    ) as agent:
        made = (await agent.run("go")).tool_calls
    assert [one.status for one in made] == ["ok", "invalid", "denied", "invalid"]
    assert made[0].output == '{"filter[name]":"An"}'


def test_a_large_transparent_image_is_made_small_in_little_more_memory_than_it_has():
    Image.new("RGBA", (6000, 6000)).save("a.png", compress_level=1)
    code = "from reinlog.tools.attachments import prepare; raise reinlog.ToolError(prepare('a.png')[0][0].pixels)"
    assert refusal_under_memory_cap(code, 450) == "4000000\n"


@pytest.mark.parametrize(
    ("size", "pages", "words"), [(11_000, 1, "120 megapixels"), (1, 101, "100 pages"), (1000, 3, "2 megapixels in all")]
)
def test_scans(size, pages, words, monkeypatch):
    monkeypatch.setattr("reinlog.tools.images._MAX_SCANNED_PIXELS", 2_000_000)
    page = Image.new("1", (size, size))
    page.save("a.tif", save_all=True, append_images=[page] * (pages - 1), compression="packbits")
    with pytest.raises(ConfigError, match=words):
        prepare("a.tif")


def pdf(content, pages=1, form=None):
    """Every page has the same stream, and may draw the form /F."""
    writer = pypdf.PdfWriter()

    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    def stream(data, **entries):
        (packed := StreamObject()).set_data(zlib.compress(data, 1))
        packed.update(table(Filter=NameObject("/FlateDecode"), **entries))
        return writer._add_object(packed)

    resources = table(Font=table())
    drawn = stream(form or b"", Subtype=NameObject("/Form"), Resources=resources)
    shared = table(Contents=stream(content), Resources=table(XObject=table(F=drawn)))
    for _ in range(pages):
        writer.add_blank_page(10, 10).update(shared)
    writer.write(saved := io.BytesIO())
    return saved.getvalue()


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pdf(b"", pages=601), "601 pages"),
        (lambda: pdf(b" " * 80_000_000), "Limit reached"),
        (lambda: pdf(b"q Q " * 250_000, pages=600), "unpacks to over 200 MB"),
    ],
)
def test_pdfs(make, words):
    Path("a.pdf").write_bytes(make())
    assert words in refusal_under_memory_cap("from reinlog.tools.attachments import prepare; prepare('a.pdf')")


def test_a_form_that_a_pdf_draws_again_and_again_counts_each_time(monkeypatch):
    monkeypatch.setattr("reinlog.tools.pdfs._MAX_OPERATIONS", 1000)
    with pytest.raises(ConfigError, match="over 1,000 drawing operations"):
        prepare(pdf(b"/F Do " * 100, form=b"q Q " * 100))
