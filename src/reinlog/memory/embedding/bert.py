"""Converting a sentence-transformers BERT model to int8 ONNX, once, since its usual loader needs PyTorch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from huggingface_hub import snapshot_download
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from reinlog.memory.arrays import Floats

_TOKENIZERS = ["sentencepiece.bpe.model", "tokenizer.json"]  # the first loads in a fifth of the time and memory
_FILES = [*_TOKENIZERS, "config.json", "model.safetensors", "sentence_bert_config.json", "1_Pooling/config.json"]
_LARGEST_WEIGHT = 63  # with all 8 bits, sums overflow on processors that have AVX2 but no VNNI


def convert(model: str, into: Path) -> None:
    source = Path(model) if Path(model).is_dir() else Path(snapshot_download(model, allow_patterns=_FILES))
    config, pooling, sentences = (
        json.loads((source / name).read_bytes())
        for name in ("config.json", "1_Pooling/config.json", "sentence_bert_config.json")
    )
    if (config["model_type"], config["hidden_act"]) != ("bert", "gelu") or not pooling["pooling_mode_mean_tokens"]:
        raise ValueError("it is not a BERT model with mean pooling")
    weights = {name: array.astype(np.float32) for name, array in load_file(source / "model.safetensors").items()}
    # The vocabulary is most of the model. Outside the graph it can be mapped, not loaded.
    np.save(into / "tokens.npy", weights["embeddings.word_embeddings.weight"].astype(np.float16))
    positions = weights["embeddings.position_embeddings.weight"] + weights["embeddings.token_type_embeddings.weight"][0]
    np.save(into / "positions.npy", positions[: sentences["max_seq_length"]])
    tokenizer = next(filter(Path.exists, (source / name for name in _TOKENIZERS)), source / _TOKENIZERS[-1])
    (into / tokenizer.name).write_bytes(tokenizer.read_bytes())
    onnx.save(_Graph(weights, config).model(), into / "encoder.onnx")


class _Graph:
    """For one text at a time. With no padding, a text's vector does not depend on what it is batched with."""

    def __init__(self, weights: dict[str, Floats], config: dict[str, Any]) -> None:
        self._weights, self._config = weights, config
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def model(self) -> onnx.ModelProto:
        state = self._normalise("embeddings", "tokens", "positions")
        for number in range(self._config["num_hidden_layers"]):
            state = self._layer(f"encoder.layer.{number}", state)
        tokens, positions, output = (
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, "length", self._config["hidden_size"]])
            for name in ("tokens", "positions", state)
        )
        graph = helper.make_graph(self._nodes, "encoder", [tokens, positions], [output], self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=9)

    def _layer(self, name: str, state: str) -> str:
        projected = self._dense(state, *(f"{name}.attention.self.{part}" for part in ("query", "key", "value")))
        parts = [f"{projected}.{part}" for part in range(3)]
        self._nodes.append(helper.make_node("Split", [projected], parts, axis=2))
        attended = self._node("MultiHeadAttention", *parts, num_heads=self._config["num_attention_heads"])
        state = self._normalise(
            f"{name}.attention.output", self._dense(attended, f"{name}.attention.output.dense"), state
        )
        wide = self._node("Gelu", self._dense(state, f"{name}.intermediate.dense"))
        return self._normalise(f"{name}.output", self._dense(wide, f"{name}.output.dense"), state)

    def _dense(self, state: str, *names: str) -> str:
        weight, bias = (
            np.concatenate([self._weights[f"{name}.{part}"] for name in names]) for part in ("weight", "bias")
        )
        scales = np.maximum(np.abs(weight).max(axis=1) / _LARGEST_WEIGHT, 1e-12)
        return self._node("DynamicQuantizeMatMul", state, np.rint(weight.T / scales).astype(np.int8), scales, "", bias)

    def _normalise(self, name: str, state: str, skipped: str) -> str:
        scale, bias = (self._weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        # The fused SkipLayerNormalization is not vectorised, and took a quarter of the time.
        total, epsilon = self._node("Add", state, skipped, domain=""), self._config["layer_norm_eps"]
        return self._node("LayerNormalization", total, scale, bias, domain="", epsilon=epsilon)

    def _node(self, operator: str, *inputs: Any, domain: str = "com.microsoft", **attributes: Any) -> str:
        names = [given if isinstance(given, str) else self._constant(given) for given in inputs]
        output = f"n{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output], domain=domain, **attributes))
        return output

    def _constant(self, array: Any) -> str:
        self._constants.append(numpy_helper.from_array(array, f"c{len(self._constants)}"))
        return self._constants[-1].name
