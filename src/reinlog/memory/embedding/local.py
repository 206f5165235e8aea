"""A sentence-transformers model on this machine's processor."""

import asyncio
import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np

from reinlog.budget.meter import Meter
from reinlog.errors import ConfigError
from reinlog.memory.arrays import Floats, unit
from reinlog.memory.embedding.base import Embedder

_CONVERSION = 1  # a change to the graph needs a new number
_MOST_WINDOWS = 8
_THREADS = min(8, os.cpu_count() or 1)
_loading = threading.Lock()


class LocalEmbedder(Embedder):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        self._encoder: _Encoder | None = None

    def warm_up(self) -> None:
        if self._encoder is None and not _loading.locked():
            # `prepare` meets any error again, and reports it.
            asyncio.get_running_loop().run_in_executor(None, _load_once, self.name).add_done_callback(_ignore)

    async def prepare(self) -> None:
        self._encoder = self._encoder or await asyncio.to_thread(_load_once, self.name)

    async def embed(self, texts: Sequence[str], meter: Meter) -> Floats:
        await self.prepare()
        assert self._encoder
        return await asyncio.to_thread(self._encoder.encode_all, texts)


def _ignore(loaded: "asyncio.Future[_Encoder]") -> object:
    return loaded.cancelled() or loaded.exception()


def _load_once(model: str) -> "_Encoder":
    with _loading:
        return _load(model)


@cache
def _load(model: str) -> "_Encoder":
    from huggingface_hub.constants import HF_ASSETS_CACHE

    name = re.sub(r"[^\w.-]", "--", os.path.abspath(model) if os.path.isdir(model) else model)
    folder = Path(HF_ASSETS_CACHE, "reinlog", f"{name}-{_CONVERSION}")
    try:
        if not folder.exists():
            from reinlog.memory.embedding.bert import convert

            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                (made := Path(scratch, "model")).mkdir()
                convert(model, made)
                with suppress(OSError):  # another process was quicker
                    made.rename(folder)
        return _Encoder(folder)
    except Exception as error:
        raise ConfigError(
            f"Cannot load the embedder local:{model}: {type(error).__name__}: {str(error).strip():.300}\n"
            f"It must be a sentence-transformers BERT model with safetensors weights. Its converted copy is {folder}."
        ) from error


class _Encoder:
    def __init__(self, folder: Path) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # more only spin on a short text; many texts are shared out instead
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        self._session = onnxruntime.InferenceSession(folder / "encoder.onnx", options, ["CPUExecutionProvider"])
        self._tokens, self._positions = np.load(folder / "tokens.npy", mmap_mode="r"), np.load(folder / "positions.npy")
        self._tokenize = _tokenizer(folder)

    def encode_all(self, texts: Sequence[str]) -> Floats:
        if len(texts) == 1:
            return self._encode(texts[0])[None]
        with ThreadPoolExecutor(_THREADS) as threads:
            return np.array(list(threads.map(self._encode, texts)))

    def _encode(self, text: str) -> Floats:
        """A text longer than the model reads is the average of its parts, so that its end counts too."""
        first, *ids, last = self._tokenize(text)
        room = len(self._positions) - 2
        windows = np.array_split(ids, -(-len(ids) // room)) if len(ids) > room else [ids]
        chosen = windows[:: -(-len(windows) // _MOST_WINDOWS)]
        return unit(np.sum([self._run([first, *window, last]) for window in chosen], axis=0))

    def _run(self, ids: list[int]) -> Floats:
        inputs = {"tokens": self._tokens[ids].astype(np.float32)[None], "positions": self._positions[None, : len(ids)]}
        return unit(self._session.run(None, inputs)[0][0].sum(axis=0))


def _tokenizer(folder: Path) -> Callable[[str], list[int]]:
    if (file := folder / "sentencepiece.bpe.model").exists():
        from sentencepiece import SentencePieceProcessor

        # XLM-RoBERTa's numbering: start 0, end 2, unknown 3, and every other piece one higher.
        pieces = SentencePieceProcessor(str(file))
        return lambda text: [0, *[piece + 1 if piece else 3 for piece in pieces.encode(text)], 2]
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: list(tokenizer.encode(text).ids)
