"""A Hugging Face model that runs in this process, through mistralrs."""

import asyncio
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from reinlog.budget.prices import FREE, Tariff
from reinlog.checks import require_extra
from reinlog.errors import ConfigError
from reinlog.events import Json
from reinlog.models.base import Attempt, Model, Reply, Sampling
from reinlog.models.faults import fault_from_error
from reinlog.models.frames import loads
from reinlog.models.local_prompt import CALL, read_calls, visible_text, write_out_tools
from reinlog.models.openai import OpenAIWire
from reinlog.models.openai_reply import OpenAIAssembler

_LOADING = threading.Lock()


class LocalModel(Model):
    sees_media = False
    output_limit = 1024  # minutes of work on a CPU

    def __init__(self, repo: str, sampling: Sampling) -> None:
        if sampling.effort or sampling.thinking is not None:
            raise ConfigError("effort and thinking do not apply to a local: model.")
        self.id, self.name = f"local:{repo}", repo
        self.wire = OpenAIWire("local", Sampling())
        self.tariff = Tariff(FREE)
        self._temperature = sampling.temperature or 0.0
        self._runner: Any = None

    async def prepare(self) -> None:
        if self._runner is None:
            require_extra("local", "mistralrs", "huggingface_hub")
            self._runner = await asyncio.to_thread(_load_once, self.name)
            self.tariff.window = self._runner.max_sequence_length()

    async def complete(self, attempt: Attempt) -> Reply:
        messages = write_out_tools(loads(self.wire.body(attempt.request, attempt.max_tokens)))
        assembler = OpenAIAssembler(attempt.on_text)
        loop, stop = asyncio.get_running_loop(), threading.Event()
        text, shown = "", 0

        def take(piece: str) -> None:
            nonlocal text, shown
            text += piece
            if not stop.is_set() and (visible := visible_text(text))[shown:]:
                assembler.event({"choices": [{"delta": {"content": visible[shown:]}}]})
                shown = len(visible)
            assembler.token_arrived()

        try:
            finish, usage = await asyncio.to_thread(
                self._generate, messages, attempt.max_tokens, stop, lambda piece: loop.call_soon_threadsafe(take, piece)
            )
            await asyncio.sleep(0)  # a thread that was quick has ended before its pieces were taken
        finally:
            stop.set()
        delta = {"content": text.partition(CALL)[0][shown:], "tool_calls": read_calls(text)}
        assembler.event({"choices": [{"delta": delta, "finish_reason": finish}], "usage": usage})
        assembler.closed = True
        return assembler.finish()

    def _generate(
        self, messages: list[Json], max_tokens: int, stop: threading.Event, emit: Callable[[str], object]
    ) -> tuple[str | None, Json]:
        import mistralrs

        request = mistralrs.ChatCompletionRequest(
            model="default",
            messages=messages,
            max_tokens=max_tokens,
            temperature=self._temperature,
            stop_seqs=["<tool_response>"],  # or it makes up the results of its own calls
            stream=True,
        )
        try:
            for chunk in self._runner.send_chat_completion_request(request):
                if stop.is_set():
                    break
                choice = chunk.choices[0]
                emit(choice.delta.content or "")
                if choice.finish_reason:
                    usage = {key: getattr(chunk.usage, key, 0) for key in ("prompt_tokens", "completion_tokens")}
                    return choice.finish_reason, usage
        except ValueError as error:
            raise fault_from_error(str(error), 400) from error
        return None, {}


def _load_once(repo: str) -> Any:
    with _LOADING:
        return _load(repo)


@cache
def _load(repo: str) -> Any:
    os.environ.setdefault("RUST_LOG", "error")
    import mistralrs
    from huggingface_hub import snapshot_download

    try:
        is_folder = Path(repo).is_dir()
        wanted = ["*.json", "*.safetensors", "*.jinja"]
        folder = repo if is_folder else snapshot_download(repo, allow_patterns=wanted, ignore_patterns=["*/*"])
        which: Any = mistralrs.Which.Plain(model_id=folder)
        # Its prefix cache never evicts, whatever its size, and keeps up to 200 MB for each request.
        return mistralrs.Runner(which=which, in_situ_quant="Q8_0", token_source="none", prefix_cache_n=0)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot load local:{repo}, as a Hugging Face repository or a folder: {reason}") from error
