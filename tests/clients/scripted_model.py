"""Write a tiny GGUF model that follows a script, so that a client gets a known answer to any prompt."""

from collections.abc import Iterable
from pathlib import Path

import gguf
import numpy as np

WIDTH = 64
HIDDEN = 32
END = "<|im_end|>"


def spell(data: Iterable[int]) -> str:
    """In a byte-level vocabulary, the bytes that do not print become code points from 256 on."""
    moved = [byte for byte in range(256) if byte < 33 or 126 < byte < 161 or byte == 173]
    return "".join(chr(256 + moved.index(byte) if byte in moved else byte) for byte in data)


def add_experts(writer: gguf.GGUFWriter, layer: int, experts: int) -> None:
    """The experts are zeros, and the router is random, so that each piece of the script uses others."""
    router = np.random.default_rng(layer).normal(size=(experts, WIDTH))
    writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router.astype(np.float32))
    kind = gguf.GGMLQuantizationType.Q4_0
    shapes = {"gate": (HIDDEN, WIDTH), "up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
    for name, shape in shapes.items():
        blocks = np.zeros(gguf.quant_shape_to_byte_shape((experts, *shape), kind), np.uint8)
        writer.add_tensor(f"blk.{layer}.ffn_{name}_exps.weight", blocks, raw_dtype=kind)


def write(
    path: Path,
    template: str,
    usual: list[str],
    cue: str,
    cued: list[str],
    *,
    repeats: bool = False,
    layers: int = 1,
    experts: int = 0,
) -> None:
    """The model says the pieces of `cued` if its prompt ends with `cue`, and otherwise those of `usual`.

    With `repeats`, it says those of `cued` over and over. Its layers, which may have experts, add nothing.
    Each piece is a token whose embedding is a unit vector of its own, which the output matrix maps to the
    next piece.
    """
    control = ["<|im_start|>", END, cue]
    tokens = [*control, "qq", *(spell([byte]) for byte in range(256))]
    embedding = np.zeros((len(tokens) + len(usual) + len(cued), WIDTH), np.float32)
    output = np.zeros_like(embedding)
    embedding[: len(tokens), 0] = 1
    embedding[control.index(cue), :2] = 0, 1
    axes = iter(range(2, WIDTH))
    for axis, pieces in enumerate([usual, cued]):
        for piece in pieces:
            output[len(tokens), axis] = 100
            axis = next(axes)
            embedding[len(tokens), axis] = 1
            tokens.append(spell(piece.encode()))
        after_last = len(tokens) - len(cued) if repeats and pieces is cued else control.index(END)
        output[after_last, axis] = 100

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(1 << 18)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN if experts else WIDTH)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(4)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(["q q"])
    kinds = [gguf.TokenType.CONTROL if token in control else gguf.TokenType.NORMAL for token in tokens]
    writer.add_token_types(kinds)
    writer.add_eos_token_id(control.index(END))
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    writer.add_tensor("token_embd.weight", embedding)
    writer.add_tensor("output.weight", output)
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    dense = () if experts else ("ffn_gate", "ffn_up", "ffn_down")
    for layer in range(layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", *dense):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.zeros((WIDTH, WIDTH), np.float32))
        if experts:
            add_experts(writer, layer, experts)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
