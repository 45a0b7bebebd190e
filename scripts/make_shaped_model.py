#!/usr/bin/env python3
"""Write a model with the layer shapes of a published one, for scripts/compare.py, or only its header.

The matrices have the types that llama-quantize gives them, and are filled with blocks of random weights. The
text is noise and the routing is untrained. It has no vocabulary, so it is for `bench`, `plan` and `logits`.
"""

import argparse
import ctypes
from collections.abc import Callable, Iterator
from functools import cache
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from make_type_models import sample_blocks

Keys = dict[str, Any]
# By name: the sizes, the length of a row first.
Tensors = dict[str, tuple[int, ...]]
IN_FLOATS = ("ffn_gate_inp.weight", "ssm_conv1d.weight")
WITH_MORE_BITS = ("attn_v.", "attn_qkv.", "ffn_down")


class Family(NamedTuple):
    architecture: str
    keys: Keys
    block: Callable[[int], Tensors]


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
    """`ranks`: of the queries, the cache and a key's unturned part. `dense`: blocks, and their width."""
    width, heads, (query, cached, unturned) = keys["embedding_length"], keys["attention.head_count"], ranks
    keys |= {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": query,
        "attention.kv_lora_rank": cached,
        "attention.key_length": cached + 64,
        "attention.value_length": cached,
        "attention.key_length_mla": unturned + 64,
        "attention.value_length_mla": 128,
        "rope.dimension_count": 64,
        "leading_dense_block_count": dense[0],
        "feed_forward_length": dense[1],
        "expert_shared_count": experts[3],
    }
    queries = heads * (unturned + 64)
    attention = weights(
        attn_norm=(width,),
        attn_kv_a_mqa=(width, cached + 64),
        attn_kv_a_norm=(cached,),
        attn_k_b=(unturned, cached, heads),
        attn_v_b=(cached, 128, heads),
        attn_output=(128 * heads, width),
        ffn_norm=(width,),
    )
    if query:
        attention |= weights(attn_q_a=(width, query), attn_q_a_norm=(query,), attn_q_b=(query, queries))
    else:
        attention |= weights(attn_q=(width, queries))
    sparse = routed(keys, *experts)
    return Family(
        architecture, keys, lambda at: attention | (network(width, dense[1]) if at < dense[0] else sparse)
    )


def attention(width: int, heads: int, shared_heads: int, head: int) -> Tensors:
    return weights(
        attn_q=(width, heads * head),
        attn_k=(width, shared_heads * head),
        attn_v=(width, shared_heads * head),
        attn_q_norm=(head,),
        attn_k_norm=(head,),
        attn_output=(heads * head, width),
    )


def qwen(keys: Keys, shared_heads: int, value_heads: int, inner: int | None) -> Family:
    width, heads, values = keys["embedding_length"], keys["attention.head_count"], 128 * value_heads
    keys |= {
        "attention.head_count_kv": shared_heads,
        "attention.key_length": 256,
        "attention.value_length": 256,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": 4,
        "ssm.state_size": 128,
        "ssm.group_count": 16,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
        "feed_forward_length" if inner else "expert_shared_feed_forward_length": inner or 512,
    }
    gated = attention(width, heads, shared_heads, 256) | weights(attn_q=(width, 2 * heads * 256))
    recurrent = {"ssm_a": (value_heads,), "ssm_dt.bias": (value_heads,)} | weights(
        attn_qkv=(width, 4096 + values),
        attn_gate=(width, values),
        ssm_conv1d=(4, 4096 + values),
        ssm_alpha=(width, value_heads),
        ssm_beta=(width, value_heads),
        ssm_norm=(128,),
        ssm_out=(values, width),
    )
    rest = weights(attn_norm=(width,), post_attention_norm=(width,))
    rest |= (
        network(width, inner)
        if inner
        else routed(keys, 256, 8, 512, 1) | weights(ffn_gate_inp_shexp=(width,))
    )
    return Family(
        "qwen35" if inner else "qwen35moe", keys, lambda at: (gated if at % 4 == 3 else recurrent) | rest
    )


def with_head(family: Family) -> Family:
    """A Qwen with its MTP block, which is one of full attention."""
    blocks, width = family.keys["block_count"], family.keys["embedding_length"]
    head = family.block(3) | {"nextn.eh_proj.weight": (2 * width, width)}
    head |= {f"nextn.{name}.weight": (width,) for name in ["enorm", "hnorm", "shared_head_norm"]}
    keys = family.keys | {"block_count": blocks + 1, "nextn_predict_layers": 1}
    return Family(family.architecture, keys, lambda at: head if at == blocks else family.block(at))


def gemma() -> Family:
    width, slides = 5376, [at % 6 < 5 for at in range(60)]
    keys = common(60, width, 32, 262144, 262144) | {
        "attention.head_count_kv": [16 if each else 4 for each in slides],
        "attention.sliding_window": 1024,
        "attention.sliding_window_pattern": slides,
    }
    for key in ["attention.key_length", "attention.value_length", "rope.dimension_count"]:
        keys |= {key: 512, f"{key}_swa": 256}
    local, whole = attention(width, 32, 16, 256), attention(width, 32, 4, 512)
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
    "qwen3.6-27b": qwen(common(64, 5120, 24, 248320, 262144), 4, 48, 17408),
    "qwen3.6-35b-a3b": qwen(common(40, 2048, 16, 248320, 262144), 2, 32, None),
    "gemma-4-31b": gemma(),
}
FAMILIES["qwen3.6-27b-mtp"] = with_head(FAMILIES["qwen3.6-27b"])


def tensors_of(family: Family, blocks: int, quant: str) -> Iterator[tuple[str, tuple[int, ...], Type]]:
    def typed(name: str, shape: tuple[int, ...], has_more_bits: bool) -> tuple[str, tuple[int, ...], Type]:
        kinds = [Type.Q4_K, Type.Q6_K] if shape[0] % 256 == 0 else [Type.Q5_0, Type.Q8_0]
        kind = Type.Q8_0 if quant == "Q8_0" else kinds[has_more_bits]
        return name, shape, Type.F32 if len(shape) == 1 or name.endswith(IN_FLOATS) else kind

    table, is_tied = (
        (family.keys["embedding_length"], family.keys["vocab_size"]),
        family.architecture == "gemma4",
    )
    yield typed("token_embd.weight", table, is_tied)
    yield typed("output_norm.weight", table[:1], False)
    if not is_tied:
        yield typed("output.weight", table, True)
    for at in range(blocks):
        is_chosen = not blocks // 8 <= at < 7 * blocks // 8 or (at - blocks // 8) % 3 == 2
        for name, shape in family.block(at).items():
            yield typed(f"blk.{at}.{name}", shape, is_chosen and name.startswith(WITH_MORE_BITS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("family", choices=FAMILIES)
    parser.add_argument("target", type=Path)
    parser.add_argument(
        "--library", type=Path, help="libggml-base.so; without it, only the header is written"
    )
    parser.add_argument("--layers", type=int, help="fewer than the published model has")
    parser.add_argument("--quant", choices=["Q4_K_M", "Q8_0"], default="Q4_K_M")
    args = parser.parse_args()

    family, random = FAMILIES[args.family], np.random.default_rng(0)
    if args.layers and "nextn_predict_layers" in family.keys:
        parser.error("--layers would leave the MTP block out; choose the family without it")
    keys = family.keys | {"block_count": args.layers or family.keys["block_count"]}
    out = gguf.GGUFWriter(args.target, family.architecture)
    out.add_tokenizer_model("none")
    for key, value in keys.items():
        stored = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        out.add_key_value(f"{family.architecture}.{key}", value, stored)
    tensors = list(tensors_of(family, keys["block_count"], args.quant))
    for name, shape, kind in tensors:
        sizes = gguf.quant_shape_to_byte_shape(shape[::-1], kind)
        out.add_tensor_info(name, sizes, np.dtype("u1"), prod(sizes), kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()

    @cache
    def pool(kind: Type, deviation: float) -> NDArray[np.uint8]:
        sample = random.normal(0, deviation, (256, 1024)).astype(np.float32)
        return sample_blocks(ctypes.CDLL(str(args.library)), kind, sample)

    for name, shape, kind in tensors if args.library else []:
        if kind == Type.F32:
            mean = -0.5 if name.endswith("ssm_a") else 1.0 if "norm" in name else 0.0
            out.write_tensor_data(random.normal(mean, 0.02, shape[::-1]).astype(np.float32))
        else:
            # Large embeddings keep each token's identity in the stream, which spreads the routing.
            blocks = pool(kind, 30.0 if name == "token_embd.weight" else 0.02)
            count = prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            out.write_tensor_data(blocks.take(random.integers(len(blocks), size=count), axis=0))
    out.close()


if __name__ == "__main__":
    main()
