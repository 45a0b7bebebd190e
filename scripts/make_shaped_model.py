#!/usr/bin/env python3
"""Write a model with the layer shapes of a published one, for benchmarks, or only its header.

The matrices have the types that llama-quantize gives them, and are filled with blocks of random weights. The
text is noise and the routing is untrained. It is for `bench`, `plan` and `logits`, and with a made-up
vocabulary also for `run` and `serve`. It needs only the standard library.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from math import sqrt
from pathlib import Path
from typing import Any, NamedTuple

import random_gguf
from random_gguf import F32, Q4_K, Q5_0, Q6_K, Q8_0, Tensor

Keys = dict[str, Any]
# Each tensor's shape, by its name. The length of a row comes first.
Tensors = dict[str, tuple[int, ...]]
IN_FLOATS = ("ffn_gate_inp.weight", "ssm_conv1d.weight", "ssm_d")
# These keys may be lists with an entry for each block.
BY_BLOCK = ("attention.head_count_kv", "attention.sliding_window_pattern", "feed_forward_length")
WITH_MORE_BITS = ("attn_v.", "attn_qkv.", "ffn_down")


class Family(NamedTuple):
    architecture: str
    keys: Keys
    block: Callable[[int], Tensors]
    # Large embeddings keep each token's identity in the residual stream, which spreads the routing.
    embedding_deviation: float = 30.0


def common(blocks: int, width: int, heads: int, vocabulary: int, context: int) -> Keys:
    return {
        "block_count": blocks,
        "embedding_length": width,
        "attention.head_count": heads,
        "vocab_size": vocabulary,
        "context_length": context,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }


def weights(**shapes: tuple[int, ...]) -> Tensors:
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def network(width: int, inner: int, suffix: str = "", *count: int) -> Tensors:
    shapes = {"gate": (width, inner), "up": (width, inner), "down": (inner, width)}
    return {f"ffn_{part}{suffix}.weight": (*shape, *count) for part, shape in shapes.items()}


def routed(keys: Keys, count: int, used: int, inner: int, shared: int) -> Tensors:
    width = keys["embedding_length"]
    keys |= {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}
    router = weights(ffn_gate_inp=(width, count))
    return router | network(width, inner, "_exps", count) | network(width, shared * inner, "_shexp")


def latent(
    architecture: str,
    keys: Keys,
    ranks: tuple[int, int, int],
    dense: tuple[int, int],
    experts: tuple[int, int, int, int],
) -> Family:
    """A model with multi-head latent attention.

    `ranks` has the LoRA ranks of the queries and of the KV cache, and the length of a key without RoPE.
    `dense` has the number of leading dense blocks and their width. `experts` has the arguments of `routed`.
    """
    width = keys["embedding_length"]
    heads = keys["attention.head_count"]
    query_rank, kv_rank, nope_length = ranks
    dense_blocks, dense_width = dense
    keys |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": query_rank,
        "attention.kv_lora_rank": kv_rank,
        "attention.key_length": kv_rank + 64,
        "attention.value_length": kv_rank,
        "attention.key_length_mla": nope_length + 64,
        "attention.value_length_mla": 128,
        "rope.dimension_count": 64,
        "leading_dense_block_count": dense_blocks,
        "feed_forward_length": dense_width,
        "expert_shared_count": experts[3],
    }
    queries = heads * (nope_length + 64)
    attention = weights(
        attn_norm=(width,),
        attn_kv_a_mqa=(width, kv_rank + 64),
        attn_kv_a_norm=(kv_rank,),
        attn_k_b=(nope_length, kv_rank, heads),
        attn_v_b=(kv_rank, 128, heads),
        attn_output=(128 * heads, width),
        ffn_norm=(width,),
    )
    if query_rank:
        attention |= weights(
            attn_q_a=(width, query_rank), attn_q_a_norm=(query_rank,), attn_q_b=(query_rank, queries)
        )
    else:
        attention |= weights(attn_q=(width, queries))
    sparse = routed(keys, *experts)
    return Family(
        architecture,
        keys,
        lambda at: attention | (network(width, dense_width) if at < dense_blocks else sparse),
    )


def attention(width: int, heads: int, kv_heads: int, head: int) -> Tensors:
    return weights(
        attn_q=(width, heads * head),
        attn_k=(width, kv_heads * head),
        attn_v=(width, kv_heads * head),
        attn_q_norm=(head,),
        attn_k_norm=(head,),
        attn_output=(heads * head, width),
    )


def qwen(keys: Keys, kv_heads: int, delta_heads: tuple[int, int], inner: int, experts: int = 0) -> Family:
    """`delta_heads` has the delta net's key and value heads. `inner` is the width of an FFN or an expert."""
    width = keys["embedding_length"]
    heads = keys["attention.head_count"]
    key_heads, value_heads = delta_heads
    values = 128 * value_heads
    channels = 2 * 128 * key_heads + values
    keys |= {
        "attention.head_count_kv": kv_heads,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
        "expert_shared_feed_forward_length" if experts else "feed_forward_length": inner,
    }
    gated = attention(width, heads, kv_heads, 256) | weights(attn_q=(width, 2 * heads * 256))
    recurrent = {"ssm_a": (value_heads,), "ssm_dt.bias": (value_heads,)} | weights(
        attn_qkv=(width, channels),
        attn_gate=(width, values),
        ssm_conv1d=(4, channels),
        ssm_alpha=(width, value_heads),
        ssm_beta=(width, value_heads),
        ssm_norm=(128,),
        ssm_out=(values, width),
    )
    rest = weights(attn_norm=(width,), post_attention_norm=(width,))
    if experts:
        rest |= routed(keys, experts, 8, inner, 1) | weights(ffn_gate_inp_shexp=(width,))
    else:
        rest |= network(width, inner)
    return Family(
        "qwen35moe" if experts else "qwen35", keys, lambda at: (gated if at % 4 == 3 else recurrent) | rest
    )


def qwen3_next() -> Family:
    """Qwen3.6-35B-A3B's layers with more experts, and with the betas and alphas in one matrix."""
    family = qwen(common(48, 2048, 16, 151936, 262144), 2, (16, 32), 512, experts=512)
    keys = family.keys | {"expert_used_count": 10}
    del keys["rope.dimension_sections"]

    def block(at: int) -> Tensors:
        tensors = family.block(at)
        if tensors.pop("ssm_alpha.weight", None):
            del tensors["ssm_beta.weight"]
            tensors |= weights(ssm_ba=(2048, 2 * keys["ssm.time_step_rank"]))
        return tensors

    return Family("qwen3next", keys, block)


def nemotron_nano() -> Family:
    """In the pattern of its blocks, M is Mamba-2, E has experts, and * is attention."""
    pattern = "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME"
    width, heads, groups, inner, expert_width = 2688, 64, 8, 4096, 1856
    channels = inner + 2 * groups * 128
    keys = common(len(pattern), width, 32, 131072, 1 << 20) | {
        "feed_forward_length": [expert_width if kind == "E" else 0 for kind in pattern],
        "attention.head_count_kv": [2 if kind == "*" else 0 for kind in pattern],
        "attention.key_length": 128,
        "attention.value_length": 128,
        "attention.layer_norm_epsilon": 1e-6,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": groups,
        "ssm.time_step_rank": heads,
        "ssm.inner_size": inner,
        "expert_shared_feed_forward_length": 2 * expert_width,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    mamba: Tensors = {"ssm_conv1d.bias": (channels,), "ssm_dt.bias": (heads,)}
    mamba |= {"ssm_a": (1, heads), "ssm_d": (1, heads)}
    mamba |= weights(
        ssm_in=(width, inner + channels + heads),
        ssm_conv1d=(4, channels),
        ssm_norm=(inner // groups, groups),
        ssm_out=(inner, width),
    )
    experts = routed(keys, 128, 6, expert_width, 2) | {"exp_probs_b.bias": (128,)}
    del experts["ffn_gate_exps.weight"], experts["ffn_gate_shexp.weight"]
    plain = {name: shape for name, shape in attention(width, 32, 2, 128).items() if "norm" not in name}
    layers = {"M": mamba, "E": experts, "*": plain}
    return Family("nemotron_h_moe", keys, lambda at: weights(attn_norm=(width,)) | layers[pattern[at]])


def with_head(family: Family) -> Family:
    """A Qwen with its MTP block, which is one of full attention."""
    blocks = family.keys["block_count"]
    width = family.keys["embedding_length"]
    head = family.block(3) | {"nextn.eh_proj.weight": (2 * width, width)}
    head |= {f"nextn.{name}.weight": (width,) for name in ["enorm", "hnorm", "shared_head_norm"]}
    keys = family.keys | {"block_count": blocks + 1, "nextn_predict_layers": 1}
    return Family(family.architecture, keys, lambda at: head if at == blocks else family.block(at))


def gemma() -> Family:
    width = 5376
    slides = [at % 6 < 5 for at in range(60)]
    keys = common(60, width, 32, 262144, 262144) | {
        "attention.head_count_kv": [16 if each else 4 for each in slides],
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
    }
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        keys |= {key: 512, f"{key}_swa": 256}
    local = attention(width, 32, 16, 256)
    whole = attention(width, 32, 4, 512)
    del whole["attn_v.weight"]
    norms = {f"{name}_norm.weight": (width,) for name in ["attn", "post_attention", "ffn", "post_ffw"]}
    return Family("gemma4", keys, lambda at: (local if slides[at] else whole) | norms | network(width, 21504))


FAMILIES = {
    "deepseek-v2-lite": latent(
        "deepseek2", common(27, 2048, 16, 102400, 163840), (0, 512, 128), (1, 10944), (64, 6, 1408, 2)
    ),
    "deepseek-v3": latent(
        "deepseek2", common(61, 7168, 128, 129280, 163840), (1536, 512, 128), (3, 18432), (256, 8, 2048, 1)
    ),
    "mistral-small-4": latent(
        "mistral4", common(36, 4096, 32, 131072, 1 << 20), (1024, 256, 64), (0, 12288), (128, 4, 2048, 1)
    ),
    "qwen3.6-27b": qwen(common(64, 5120, 24, 248320, 262144), 4, (16, 48), 17408),
    "qwen3.6-35b-a3b": qwen(common(40, 2048, 16, 248320, 262144), 2, (16, 32), 512, experts=256),
    "qwen3-next-80b-a3b": qwen3_next(),
    "nemotron-3-nano-30b-a3b": nemotron_nano(),
    "gemma-4-31b": gemma(),
}
FAMILIES["qwen3.6-27b-mtp"] = with_head(FAMILIES["qwen3.6-27b"])
# For comparing devices. Every token uses all 8 experts, so rounding cannot change the routing, and the
# embeddings are small, so every layer shows in the logits.
FAMILIES["qwen3.6-tiny"] = qwen(common(4, 256, 2, 512, 4096), 1, (1, 2), 256, experts=8)._replace(
    embedding_deviation=1.0
)


def tensors_of(family: Family, blocks: int, quant: str) -> Iterator[Tensor]:
    def tensor(name: str, shape: tuple[int, ...], has_more_bits: bool) -> Tensor:
        if name.endswith("ssm_a"):
            return Tensor(name, shape, F32, deviation=0.02, mean=-0.5)
        if len(shape) == 1 or "norm" in name:
            return Tensor(name, shape, F32, deviation=0.02, mean=1.0 if "norm" in name else 0.0)
        if name.endswith(IN_FLOATS):
            kind = F32
        elif quant == "Q8_0":
            kind = Q8_0
        elif shape[0] % 256 == 0:
            kind = Q6_K if has_more_bits else Q4_K
        else:
            kind = Q8_0 if has_more_bits else Q5_0
        deviation = family.embedding_deviation if name == "token_embd.weight" else 1 / sqrt(shape[0])
        return Tensor(name, shape, kind, deviation)

    table = (family.keys["embedding_length"], family.keys["vocab_size"])
    is_tied = family.architecture == "gemma4"
    yield tensor("token_embd.weight", table, is_tied)
    yield tensor("output_norm.weight", table[:1], False)
    if not is_tied:
        yield tensor("output.weight", table, True)
    for at in range(blocks):
        # Q4_K_M gives more bits to the first and last eighth of the blocks, and to every third in between.
        is_chosen = not blocks // 8 <= at < 7 * blocks // 8 or (at - blocks // 8) % 3 == 2
        for name, shape in family.block(at).items():
            yield tensor(f"blk.{at}.{name}", shape, is_chosen and name.startswith(WITH_MORE_BITS))


def made_up_vocabulary(size: int) -> Keys:
    """A byte-level BPE vocabulary: the 256 bytes, one merge, and words that no text is cut into."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    # GPT-2 spells the other bytes with the characters from 256 on.
    tokens = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))] + ["aa"]
    tokens += [f"word{index}" for index in range(len(tokens), size)]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "merges": ["a a"], "eos_token_id": size - 1}
    template = "{% for message in messages %}{{ message.content }}\n{% endfor %}"
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | {
        "tokenizer.chat_template": template
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("target", type=Path)
    parser.add_argument("--header-only", action="store_true", help="leave the weights out")
    parser.add_argument("--layers", type=int, help="fewer than the published model has")
    parser.add_argument("--quant", choices=["Q4_K_M", "Q8_0"], default="Q4_K_M")
    parser.add_argument(
        "--with-vocabulary", action="store_true", help="add a made-up one, to serve the model"
    )
    args = parser.parse_args()

    family = FAMILIES[args.family]
    blocks = family.keys["block_count"]
    if args.layers is not None:
        if "nextn_predict_layers" in family.keys:
            parser.error("--layers would leave the MTP block out; choose the family without it")
        if not 1 <= args.layers <= blocks:
            parser.error(f"--layers must be from 1 to {blocks}")
        blocks = args.layers
    metadata: Keys = {"general.architecture": family.architecture, "tokenizer.ggml.model": "none"}
    if args.with_vocabulary:
        metadata |= made_up_vocabulary(family.keys["vocab_size"])
    for key, value in (family.keys | {"block_count": blocks}).items():
        is_by_block = key in BY_BLOCK and isinstance(value, list)
        metadata[f"{family.architecture}.{key}"] = value[:blocks] if is_by_block else value
    try:
        random_gguf.write(
            args.target, metadata, list(tensors_of(family, blocks, args.quant)), args.header_only
        )
    except OSError as error:
        sys.exit(f"cannot write {args.target}: {error.strerror}")


if __name__ == "__main__":
    main()
