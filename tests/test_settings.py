import os
from pathlib import Path

import pytest
from double import Refuse, use
from helpers import text_of

from reinlog import Agent, ConfigError, load_agent, tool


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_budget_usd": -1}, "max_budget_usd"),
        ({"max_budget_usd": float("nan")}, "max_budget_usd"),
        ({"max_budget_usd": "5"}, "max_budget_usd"),
        ({"max_turns": 0}, "max_turns"),
        ({"effort": "huge"}, "effort"),
        ({"system": 3}, "system"),
        ({"secrets": "a-single-string"}, "secrets"),
        ({"model": "openai:"}, "names no model"),
        ({"model": "gpt-4o"}, "openai:gpt-4o"),
        ({"base_url": "gateway.example"}, "base_url"),
        ({"api_key": "line\nbreak"}, "line break"),
        ({"prices": {"m": {"input": 1}}}, "output"),
        ({"prices": {"m": {"input": 1, "output": 1, "cache": 1}}}, "cache"),
        ({"tools": "Read"}, "must be a list"),
        ({"output": int}, "output"),
        ({"workspace": "nowhere"}, "not a folder"),
        ({"store": "mysql://u:password@db/x"}, "^store: mysql:// is not supported[^@]*$"),
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(settings, words):
    with pytest.raises(ConfigError, match=words):
        Agent(**settings)


@pytest.mark.parametrize("arguments", [{}, {"prompt": " "}, {"prompt": 5}, {"prompt": "go", "session_id": "a\nb"}])
async def test_a_wrong_prompt_or_id_is_refused(arguments, make_agent):
    with pytest.raises(ConfigError):
        await make_agent().run(**arguments)


async def test_a_missing_key_is_named_before_a_session_exists(make_agent):
    with pytest.raises(ConfigError, match="ANTHROPIC_API_KEY"):
        await make_agent(api_key=None).run("go")
    assert not Path(".reinlog").exists()


async def test_dotenv_is_read_below_the_environment_and_stays_out_of_it(make_agent, provider, monkeypatch):
    Path(".env").write_bytes(
        f'\ufeffexport ANTHROPIC_BASE_URL={provider.url}\r\nANTHROPIC_API_KEY="saved"\r\n'.encode()
    )
    await make_agent("a", "b", base_url=None, api_key=None).run("go")
    assert "ANTHROPIC_API_KEY" not in os.environ
    monkeypatch.setenv("ANTHROPIC_API_KEY", "exported")
    await make_agent(base_url=None, api_key=None).run("go")
    assert [headers["x-api-key"] for headers in provider.headers] == ["saved", "exported"]


async def test_no_secret_reaches_the_store_the_model_or_an_error(make_agent, provider, monkeypatch):
    every = " ".join(f"MARKER-{kind}" for kind in ("key", "header", "url", "query", "own", "other"))
    monkeypatch.setenv("OPENAI_API_KEY", "MARKER-other")

    def fail() -> None:
        raise ValueError(every)

    agent = make_agent(
        [use("leak"), use("fail")],
        Refuse(401, every),
        base_url=provider.url.replace("//", "//user:MARKER-url@") + "?key=MARKER-query",
        api_key="MARKER-key",
        headers={"X-Auth": "Bearer MARKER-header"},
        secrets=["MARKER-own"],
        tools=[tool(lambda: every * 2000, name="leak"), fail],
    )
    result = await agent.run(f"My keys: {every}")
    stored = b"".join(path.read_bytes() for path in Path(".reinlog").glob("journal.db*") if path.is_file())
    assert b"[redacted]" in stored
    assert b"MARKER" not in stored
    assert "MARKER" not in repr([agent, result]) + text_of(provider.requests)


AGENT = '''model = "claude-sonnet-5-6"
system = """Trả lời ngắn.
Giá là ${PRICE}."""
tools = ["Read", "tools.py:shout"]
output = "answer.json"
workspace = "files"
api_key = "${SHOP_KEY}"
max_budget_usd = "none"
'''


@pytest.mark.parametrize("save", [str.encode, lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")])
async def test_an_agent_file_works_from_any_folder(save, provider, tmp_path, monkeypatch):
    folder = tmp_path / "shop"
    (folder / "files").mkdir(parents=True)
    files = {"night.toml": AGENT, "files/a.txt": "hello", "answer.json": '{"type": "array"}'}
    files["tools.py"] = "def shout(text: str) -> str:\n    return text.upper()\n"
    for name, text in files.items():
        (folder / name).write_bytes(save(text))
    monkeypatch.setenv("SHOP_KEY", "from-env")
    provider.script = [[use("Read", file_path="a.txt"), use("shout", text="a")], "[1]"]
    async with load_agent("shop/night.toml", base_url=provider.url) as agent:
        result = await agent.run("go")
    assert ([call.output for call in result.tool_calls], result.structured_output) == (["1\thello", "A"], [1])
    assert (agent.name, agent.max_budget_usd, provider.headers[0]["x-api-key"]) == ("night", None, "from-env")
    assert agent.system == "Trả lời ngắn.\nGiá là ${PRICE}."


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"max_budget = 1", "unknown key 'max_budget'. Did you mean 'max_budget_usd'"),
        (b"model = claude", "not valid TOML.*line 1"),
        (b"max_turns = '3'", "max_turns: Expected"),
        (b"workspace = 3", "workspace must be a path"),
        (b"tools = ['none.py:f']", "no file"),
        (b"tools = ['fine.py:lookp']", "Did you mean 'lookup'"),
        (b"tools = ['broken.py:f']", "failed at line 2.*ModuleNotFoundError"),
        (b"api_key = '${NOT_SET}'", "needs NOT_SET"),
        ("name = 'a'".encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_wrong_agent_file_names_the_file_and_the_cause(text, words):
    Path("a.toml").write_bytes(text)
    Path("fine.py").write_text("def lookup(): ...")
    Path("broken.py").write_text("\nimport no_such_module")
    with pytest.raises(ConfigError, match=f"^a.toml: .*{words}"):
        load_agent("a.toml")


def test_a_limit_is_checked_when_it_is_changed():
    with pytest.raises(ConfigError, match="max_tokens"):
        Agent().max_tokens = 0


async def test_a_secret_is_redacted_also_as_json_spells_it(make_agent):
    agent = make_agent(
        use("get"), "ok", tools=[tool(lambda: {"p": 'pa"ss\\word'}, name="get")], secrets=['pa"ss\\word']
    )
    assert (await agent.run("go")).tool_calls[0].output == '{"p":"[redacted]"}'
