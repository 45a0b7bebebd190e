#!/usr/bin/env python3
"""Show what ten times the prompt, the experts or the shards cost in time and in memory.

The prompts run on the given model. The others run on the tests' small Granite with 100 blocks, whose experts
are so small that the bookkeeping shows.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gguf
import numpy as np

from record_logits import MODELS, copy_keys, read_header

BLOCKS = 100
WORDS = ["heat", "pump", "moves", "warm", "air", "from", "the", "cold", "outside", "into", "a", "house"]


def write_model(folder: Path, experts: int, shards: int) -> Path:
    """Write a model with `experts` experts in each block, and return the path of its first shard."""
    header = read_header(MODELS / "granitemoe/header.gguf", folder)
    shapes: dict[str, list[int]] = {}
    for tensor in header.tensors:
        shape = [int(size) for size in tensor.shape]
        if "_exps" in tensor.name or "ffn_gate_inp" in tensor.name:
            shape[-1] = experts
        if tensor.name.startswith("blk.0."):
            shapes |= {tensor.name.replace(".0.", f".{block}."): shape for block in range(BLOCKS)}
        elif not tensor.name.startswith("blk."):
            shapes[tensor.name] = shape

    path = folder / f"{experts}-{shards}.gguf"
    writer = gguf.GGUFWriter(path, "granitemoe", split_max_tensors=-(-len(shapes) // shards) * (shards > 1))
    changed = {"granitemoe.block_count": BLOCKS, "granitemoe.expert_count": experts}
    copy_keys(writer, header, changed)
    draw = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, draw.standard_normal(shape[::-1], np.float32) / np.float32(shape[0] ** 0.5))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob(f"{path.stem}*.gguf"))


def row(preheat: Path, case: str, *flags: object) -> None:
    shared = ["--raw", "-n", "64", "--temp", "0", "--ignore-eos", "--json", "--no-profile", "-dev", "none"]
    with tempfile.NamedTemporaryFile("r") as peak:
        command = ["/usr/bin/time", "-f", "%M", "-o", peak.name, preheat, "run", *shared, *map(str, flags)]
        start = time.perf_counter()
        done = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
        if done.returncode != 0:
            sys.exit(f"{case} failed:\n{done.stderr}")
        result = json.loads(done.stdout)
        peak_kib = int(peak.read())
    prefill = result["prompt_tokens"] / result["prefill_per_second"]
    loading = result["first_token_seconds"] - prefill
    print(
        f"| {case} | {result['prompt_tokens']:,} | {loading:.2f} | {prefill:.2f}"
        f" | {1000 / result['decode_per_second']:.1f} | {seconds:.2f} | {peak_kib / 1024:,.0f} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preheat", type=Path, help="the program")
    parser.add_argument("model", type=Path, help="a GGUF file with a context of 8,192 or more")
    args = parser.parse_args()

    print("| Case | Prompt | Load and warmup, s | Prefill, s | Decode, ms a token | In all, s | Peak, MiB |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for words in (400, 4000):
        prompt = " ".join(random.Random(0).choices(WORDS, k=words))
        row(args.preheat, args.model.stem, "-m", args.model, "-c", 8192, "-p", prompt)
    for experts, shards in [(25, 1), (250, 1), (25, 100), (25, 1100)]:
        with tempfile.TemporaryDirectory() as folder:
            model = write_model(Path(folder), experts, shards)
            os.sync()
            files = len(list(Path(folder).glob(f"{experts}-*")))
            row(
                args.preheat, f"{experts * BLOCKS:,} experts in {files:,} file(s)", "-m", model, "-p", "hello"
            )


if __name__ == "__main__":
    main()
