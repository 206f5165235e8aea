import os
import signal
import subprocess
import sys

import pytest
from double import Provider
from services import Postgres, Redis

from reinlog import Agent, ConfigError, Memory
from reinlog.memory.embedding.local import LocalEmbedder
from reinlog.memory.options import DEFAULT_EMBEDDER

MODELS = {"anthropic": "claude-sonnet-5-6", "openai": "openai:claude-sonnet-5-6"}
# A background job starts with Ctrl-C ignored, and so would the servers and commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--store", choices=["postgres", "redis"], help="the default store for every test")


@pytest.fixture(scope="session")
def postgres_server():
    with Postgres(needs_vectors=True) as server:
        yield server


@pytest.fixture(scope="session")
def redis_server():
    with Redis() as server:
        yield server


@pytest.fixture
def new_store(request, tmp_path):
    """The location of an empty store of this kind."""

    def make(kind):
        if kind == "sqlite":
            return str(tmp_path / f"{os.urandom(4).hex()}.db")
        return request.getfixturevalue(f"{kind}_server").new_store()

    return make


@pytest.fixture(autouse=True)
def isolated(request, new_store, tmp_path, monkeypatch):
    """No test sees this machine's keys, endpoints, store or home folder."""
    for name in list(os.environ):
        if name.upper().startswith(("ANTHROPIC_", "OPENAI_", "REINLOG_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.chdir(tmp_path)
    if kind := request.config.getoption("store"):
        monkeypatch.setenv("REINLOG_STORE", new_store(kind))


@pytest.fixture
def provider():
    provider = Provider().start()
    yield provider
    provider.stop()
    assert provider.violations == []


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("reinlog.models.backoff._FIRST_WAIT", 0.001)
    monkeypatch.setattr("reinlog.tools.outcome._RETRY_PAUSE_SECONDS", 0.001)


@pytest.fixture(params=MODELS)
def model(request):
    """Runs a test on both wire formats."""
    return MODELS[request.param]


@pytest.fixture
async def make_agent(provider):
    agents = []

    def make(*script, **settings):
        if script:
            provider.script = script[0] if callable(script[0]) else list(script)
        agents.append(Agent(**{"base_url": provider.url, "api_key": "dummy"} | settings))
        return agents[-1]

    yield make
    for agent in agents:
        await agent.aclose()


@pytest.fixture
def cli(provider, monkeypatch):
    """Runs the real command against the provider. `cli.start` leaves it running."""
    monkeypatch.setenv("ANTHROPIC_BASE_URL", provider.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "dummy")

    def start(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen([sys.executable, "-m", "reinlog", *arguments], **pipes | options, encoding="utf-8")

    def run(*arguments, input="", **options):
        process = start(*arguments, **options)
        out, err = process.communicate(input, timeout=60)
        assert "Traceback" not in (err or ""), err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    run.start = start
    return run


@pytest.fixture
async def make_memory(provider):
    """By words alone, unless an embedder is named. An openai: one is the provider's."""
    made = []

    def make(namespace="shop", embedder="none", **settings):
        remote = {"base_url": provider.url, "api_key": "dummy"} if str(embedder).startswith("openai:") else {}
        made.append(Memory(namespace=namespace, embedder=embedder, **remote | settings))
        return made[-1]

    yield make
    for memory in made:
        await memory.aclose()


@pytest.fixture
async def local_embedder():
    """The default model, which is downloaded once. Without it a test skips, or in CI fails."""
    try:
        await LocalEmbedder(DEFAULT_EMBEDDER.removeprefix("local:")).prepare()
    except ConfigError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(error))
    return DEFAULT_EMBEDDER


@pytest.fixture
async def stopped_server(provider):
    from served import Server

    server = Server(provider)
    yield server
    await server.close()


@pytest.fixture
async def server(stopped_server):
    return await stopped_server.start()
