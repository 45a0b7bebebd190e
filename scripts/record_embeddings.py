#!/usr/bin/env python3
"""Record in tests/data/embeddings what llama.cpp computes from tiny embedding models and rerankers.

Their weights come from a seed, as in record_logits.py, and the reference is llama.cpp on their float32
values. Their WordPiece and Unigram vocabularies are trained here, and Hugging Face's tokenizers gives the
ids that are recorded for those.
"""

import argparse
import io
import json
import tempfile
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from compare_embeddings import PROSE, TEXTS
from llama_embeddings import Settings, add_llama_arguments, compile_runner, embed
from record_logits import MODELS, ROUTER, Tensor, read_header, write_tensors

FOLDER = MODELS.parent / "embeddings"
VOCABULARY = 320
CONTEXT = 256
EXPERTS = 8
# The inputs' lengths: one token, both sides of a vector and of a tile of queries, and more than a page.
LENGTHS = [1, 5, 17, 40, 131, 32, 9]
MAX_DRAWS = 200
# SentencePiece's rules of normalization, as code points in hexadecimal.
RULES = {"9": "20", "A": "20", "D": "20", "A0": "20", "7": "", "FB01": "66 69", "65 301": "E9", "FF46": "66"}

Keys = dict[str, Any]


@dataclass(frozen=True)
class Model:
    name: str
    architecture: str
    tokenizer: str
    poolings: tuple[str, ...] = ("mean", "cls", "last", "none")
    width: int = 64
    heads: int = 4
    # The types of the matrices, in turn.
    kinds: tuple[Type, ...] = (Type.F32,)


MODELS_TO_RECORD = [
    Model("bert", "bert", "uncased", width=78, heads=3, kinds=(Type.F32, Type.F16)),
    Model("bert-reranker", "bert", "cased", ("rank",)),
    Model(
        "xlm-roberta-mixed", "bert", "unigram", ("mean", "rank"), 256, 8, (Type.Q8_0, Type.Q4_K, Type.Q6_K)
    ),
    Model("nomic-bert", "nomic-bert", "uncased"),
    Model("nomic-bert-moe", "nomic-bert-moe", "unigram"),
    Model("qwen3", "qwen3", "bpe", ("last", "mean", "cls", "none", "rank")),
]


def word_piece(is_cased: bool) -> tuple[Keys, Any]:
    """The keys that llama.cpp's converter writes, and the tokenizer itself."""
    library = import_module("tokenizers")
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    tokenizer = library.BertWordPieceTokenizer(lowercase=not is_cased)
    corpus = [PROSE.read_text(), *TEXTS[:6] * 4]
    tokenizer.train_from_iterator(
        corpus, VOCABULARY, limit_alphabet=100, special_tokens=special, show_progress=False
    )
    tokenizer = library.BertWordPieceTokenizer(tokenizer.get_vocab(), lowercase=not is_cased)
    texts = [tokenizer.id_to_token(index) for index in range(VOCABULARY)]
    keys = {
        "model": "bert",
        "tokens": [
            text if text in special else text[2:] if text[:2] == "##" else f"▁{text}" for text in texts
        ],
        "token_type": [3 if text in special else 1 for text in texts],
        "token_type_count": 2,
        "unknown_token_id": 1,
        "bos_token_id": 2,
        "seperator_token_id": 3,
        "normalizer.lowercase": not is_cased,
    }
    return keys, tokenizer


def unigram(scratch: Path) -> tuple[Keys, Any]:
    library = import_module("tokenizers")
    rules = scratch / "rules.tsv"
    rules.write_text("".join(f"{source}\t{target}\n" for source, target in RULES.items()))
    trained = io.BytesIO()
    import_module("sentencepiece").SentencePieceTrainer.train(
        sentence_iterator=iter([*PROSE.read_text().splitlines(), *TEXTS[:6]]),
        model_writer=trained,
        vocab_size=VOCABULARY,
        normalization_rule_tsv=str(rules),
        bos_id=0,
        pad_id=1,
        eos_id=2,
        unk_id=3,
        minloglevel=2,
    )
    model = import_module("sentencepiece.sentencepiece_model_pb2").ModelProto.FromString(trained.getvalue())
    charsmap = model.normalizer_spec.precompiled_charsmap
    tokenizer = library.Tokenizer(
        library.models.Unigram([(each.piece, each.score) for each in model.pieces], 3)
    )
    tokenizer.add_special_tokens([each.piece for each in model.pieces[:4]])
    tokenizer.normalizer = library.normalizers.Precompiled(charsmap)
    splitters = library.pre_tokenizers
    tokenizer.pre_tokenizer = splitters.Sequence([splitters.WhitespaceSplit(), splitters.Metaspace()])
    tokenizer.post_processor = library.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    keys = {
        "model": "t5",
        "tokens": [each.piece for each in model.pieces],
        "scores": [each.score for each in model.pieces],
        "token_type": [each.type for each in model.pieces],
        "token_type_count": 1,
        "precompiled_charsmap": charsmap,
        "add_space_prefix": True,
        "remove_extra_whitespaces": True,
        "bos_token_id": 0,
        "eos_token_id": 2,
        "unknown_token_id": 3,
    }
    return keys, tokenizer


def bpe(scratch: Path) -> tuple[Keys, Any]:
    """The recorded Qwen3's, with the EOS that Qwen's embedding models add."""
    fields = read_header(MODELS / "qwen3moe/header.gguf", scratch).fields
    prefix = "tokenizer.ggml."
    keys = {
        key.removeprefix(prefix): field.contents() for key, field in fields.items() if key.startswith(prefix)
    }
    return keys | {"add_eos_token": True}, None


def encoder_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    width, inner = model.width, 256 if model.width == 256 else 96
    shapes: dict[str, tuple[int, ...]] = {
        "token_embd.weight": (width, VOCABULARY),
        "token_types.weight": (width, 1 if model.tokenizer == "unigram" else 2),
    }

    def add(name: str, *shape: int, has_bias: bool = model.architecture != "nomic-bert") -> None:
        shapes[f"{name}.weight"] = shape
        if has_bias or len(shape) == 1:
            shapes[f"{name}.bias"] = shape[-1:]

    add("token_embd_norm", width)
    for block in (f"blk.{index}" for index in range(4 if model.architecture.endswith("moe") else 2)):
        for part, rows in dict.fromkeys("qkv", 1).items() if model.architecture == "bert" else [("qkv", 3)]:
            add(f"{block}.attn_{part}", width, rows * width)
        add(f"{block}.attn_output", width, width)
        add(f"{block}.attn_output_norm", width)
        add(f"{block}.layer_output_norm", width)
        if model.architecture.endswith("moe") and block[-1] in "13":
            add(f"{block}.ffn_gate_inp", width, EXPERTS, has_bias=False)
            add(f"{block}.ffn_up_exps", width, inner, EXPERTS, has_bias=False)
            add(f"{block}.ffn_down_exps", inner, width, EXPERTS, has_bias=False)
            continue
        add(f"{block}.ffn_up", width, inner)
        add(f"{block}.ffn_down", inner, width)
        if model.architecture == "nomic-bert":
            add(f"{block}.ffn_gate", width, inner)
    if model.architecture == "bert":
        shapes["position_embd.weight"] = (width, CONTEXT)
    if "rank" in model.poolings:
        add("cls", width, width)
        add("cls.output", width, 1)
    return shapes


def qwen3_shapes(scratch: Path) -> dict[str, tuple[int, ...]]:
    header = read_header(MODELS / "qwen3/header.gguf", scratch)
    shapes = {
        each.name: tuple(map(int, each.shape)) for each in header.tensors if each.name != "output.weight"
    }
    return shapes | {"cls.output.weight": (64, 2)}


def keys_of(model: Model, blocks: int, inner: int) -> Keys:
    keys: Keys = {
        "block_count": blocks,
        "context_length": CONTEXT,
        "embedding_length": model.width,
        "feed_forward_length": inner,
        "attention.head_count": model.heads,
    }
    # llama.cpp's converter gives an encoder's reranker no pooling.
    if model.poolings != ("rank",):
        keys["pooling_type"] = int(gguf.PoolingType[model.poolings[0].upper()])
    if model.architecture == "qwen3":
        keys |= {f"attention.{part}_length": 32 for part in ["key", "value"]}
        keys |= {"attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-6}
        return keys | {"classifier.output_labels": ["yes", "no"]}
    keys |= {"attention.causal": False, "attention.layer_norm_epsilon": 1e-5}
    if model.architecture != "bert":
        keys["rope.freq_base"] = 1000.0
    if model.architecture.endswith("moe"):
        keys |= {"expert_count": EXPERTS, "expert_used_count": 2, "moe_every_n_layers": 2}
    return keys


def write(path: Path, architecture: str, keys: Keys, tensors: dict[Tensor, NDArray[Any]]) -> Path:
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY if isinstance(value, bytes) else kind)
    write_tensors(writer, tensors)
    return path


def tensors_of(model: Model, shapes: dict[str, tuple[int, ...]]) -> list[Tensor]:
    """The tensors that llama.cpp's quantizer leaves as F32 are so here too."""
    tensors = []
    for index, (name, shape) in enumerate(shapes.items()):
        is_kept = (
            len(shape) == 1
            or name.startswith(("token_types", "position_embd", "cls.output"))
            or ROUTER in name
        )
        tensors.append(
            Tensor(name, Type.F32 if is_kept else model.kinds[index // 2 % len(model.kinds)], shape)
        )
    return tensors


def draw_inputs(runner: Path, exact: Path, perturbed: list[Path]) -> list[list[int]]:
    """Draws a token again if its output jumps with a router's weights, since its experts are nearly tied."""
    random = np.random.default_rng(0)
    inputs = []
    for length in LENGTHS:
        tokens = random.integers(VOCABULARY, size=length)
        for _ in range(MAX_DRAWS):
            rows = [
                embed(runner, each, "none", [tokens.tolist()], Settings())[0] for each in [exact, *perturbed]
            ]
            jumps = np.abs(np.array(rows) - rows[0]).reshape(len(rows), length, -1).max(axis=(0, 2)) > 0.05
            if not jumps.any():
                break
            tokens[jumps] = random.integers(VOCABULARY, size=int(jumps.sum()))
        else:
            raise SystemExit(f"a router is still nearly tied after {MAX_DRAWS} draws")
        inputs.append(tokens.tolist())
    return inputs


def record(model: Model, runner: Path, scratch: Path) -> None:
    if model.tokenizer in ["cased", "uncased"]:
        vocabulary, tokenizer = word_piece(model.tokenizer == "cased")
    else:
        vocabulary, tokenizer = (unigram if model.tokenizer == "unigram" else bpe)(scratch)
    shapes = qwen3_shapes(scratch) if model.architecture == "qwen3" else encoder_shapes(model)
    blocks = len({name.split(".")[1] for name in shapes if name.startswith("blk.")})
    own_keys = keys_of(model, blocks, shapes["blk.0.ffn_up.weight"][1])
    keys = {f"{model.architecture}.{key}": value for key, value in own_keys.items()}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}

    stored = {tensor: tensor.fill() for tensor in tensors_of(model, shapes)}
    floats = {tensor: gguf.dequantize(data, tensor.kind) for tensor, data in stored.items()}
    exact = write(scratch / "exact.gguf", model.architecture, keys, floats)
    routers = {tensor: values for tensor, values in floats.items() if tensor.name.endswith(ROUTER)}
    random = np.random.default_rng(0)
    perturbed = []
    for index in range(8 if routers else 0):
        moved = {
            tensor: random.normal(each, 0.002 * each.std()).astype("<f4") for tensor, each in routers.items()
        }
        perturbed.append(write(scratch / f"perturbed{index}.gguf", model.architecture, keys, floats | moved))
    inputs = draw_inputs(runner, exact, perturbed)

    folder = FOLDER / model.name
    folder.mkdir(parents=True, exist_ok=True)
    whole = write(scratch / "model.gguf", model.architecture, keys, stored)
    (folder / "header.gguf").write_bytes(whole.read_bytes()[: gguf.GGUFReader(whole).data_offset])
    for pooling in model.poolings:
        # Without pooling, only the first two inputs are kept.
        outputs, _ = embed(runner, exact, pooling, inputs[:2] if pooling == "none" else inputs, Settings())
        (folder / f"{pooling}.f32").write_bytes(outputs.astype("<f4").tobytes())
    texts = {text: tokenizer.encode(text).ids for text in TEXTS if tokenizer}
    pair = tokenizer.encode(*TEXTS[2:4]).ids if tokenizer else []
    note = {"poolings": model.poolings, "inputs": inputs, "texts": texts, "pair": [*TEXTS[2:4], pair]}
    (folder / "reference.json").write_text(json.dumps(note) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_llama_arguments(parser)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        runner = compile_runner(arguments.llama_source, arguments.llama_libraries, Path(scratch))
        for model in MODELS_TO_RECORD:
            record(model, runner, Path(scratch))


if __name__ == "__main__":
    main()
