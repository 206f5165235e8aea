"""A real model, in this process and behind a server that we did not write. Run by `make test-models`."""

import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import urlopen

import pytest
from helpers import ROOT, SHARED, free_port, needs_shared, of_type

from reinlog import Agent, ConfigError, load_agent, tool

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200), pytest.mark.filterwarnings("default")]
REPO = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


async def test_the_demo_finds_the_cause():
    example = ROOT / "examples/incident"
    async with load_agent(example / "agent.toml", model=f"local:{REPO}") as agent:
        result = await agent.run((example / "alert.txt").read_text().strip())
    assert (result.subtype, result.total_cost_usd) == ("success", 0)
    assert any("Out of memory" in call.output for call in result.tool_calls)
    assert "memory" in result.result


async def test_a_prompt_beyond_the_local_window_fails_clearly():
    async with Agent(f"local:{REPO}") as agent:
        assert "does not fit" in (await agent.run("word " * 20_000)).errors[0]


async def test_a_folder_without_a_model_is_a_wrong_setting(tmp_path):
    with pytest.raises(ConfigError, match="Cannot load"):
        await Agent(f"local:{tmp_path}").run("go")


@pytest.fixture(scope="module")
def llama_server(tmp_path_factory):
    from huggingface_hub import snapshot_download

    aids, weights = SHARED / "llama-server", tmp_path_factory.mktemp("llama") / "model.gguf"
    folder = snapshot_download(REPO, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["*/*"])
    subprocess.run([sys.executable, aids / "to_gguf.py", folder, weights], check=True)
    port = free_port()
    with subprocess.Popen([sys.executable, aids / "serve.py", weights, str(port), "2", aids / "tools.jinja"]) as server:
        try:
            while server.poll() is None:
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
            weights.unlink()


@tool(read_only=True)
def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    return f"{city}: 31 degrees and sunny"


@needs_shared("llama-server")
@pytest.mark.parametrize("format", ["anthropic", "openai"])
async def test_both_formats_work_with_llama_cpp(format, llama_server):
    settings = {"base_url": llama_server, "api_key": "dummy", "temperature": 0, "max_tokens": 200}
    settings |= {"prices": {"smol": {"input": 1, "output": 5}}, "max_budget_usd": 1}
    async with Agent(f"{format}:smol", tools=[get_weather], **settings) as agent:
        events = [event async for event in agent.stream("Use the get_weather tool for Hanoi.", session_id="s")]
        result = events[-1]
        assert (result.subtype, result.cost_is_estimate, "31" in result.result) == ("success", False, True)
        assert result.tool_calls[0].input == {"city": "Hanoi"}
        assert len(of_type(events, "text_delta")) > 3
        for request, reply in zip(of_type(events, "model_requested"), of_type(events, "model_replied"), strict=True):
            assert 0 < reply.usage.prompt <= request.prompt_bound
        overflow = await agent.run("word " * 6000, session_id="s")
        assert "does not fit" in overflow.errors[0]
        assert (await agent.run("Say hello.", session_id="s")).subtype == "success"
