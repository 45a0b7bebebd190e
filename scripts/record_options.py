#!/usr/bin/env python3
"""Record in tests/data/options llama.cpp's logits for recorded models, with flags for RoPE and the KV cache.

The weights are taken as float32. Every token takes every expert, so that no rounding changes the routing.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from llama_embeddings import add_llama_arguments, compile_runner
from record_logits import MODELS, read_header, tensors_of, write_model

FOLDER = MODELS.parent / "options"
TOKENS = 48
YARN = "--rope-scaling yarn --rope-scale 4"
CASES = [
    ("qwen3moe", f"{YARN} --yarn-orig-ctx 64"),
    ("qwen3moe", f"{YARN} --yarn-ext-factor 0.5 --yarn-beta-fast 8 --yarn-beta-slow 2 --yarn-attn-factor 3"),
    ("llama", "--rope-freq-scale 0.5 --rope-freq-base 500 --yarn-attn-factor 1.2"),
    ("mistral3", "--rope-scale 4"),
    ("mistral3", "--rope-scaling none"),
    ("deepseek2", "--rope-scale 8 --yarn-orig-ctx 128"),
    ("deepseek2", "--rope-scaling linear --rope-scale 2"),
    ("glm-dsa", YARN),
    ("gemma4", f"{YARN} --rope-freq-base 300"),
    ("gpt-oss", "--rope-scaling linear --rope-scale 4 --rope-freq-base 300"),
    ("qwen3moe", "-ctk q4_0 -ctv q4_0"),
    ("qwen3moe-mixed", "-ctk q4_0 -ctv q4_0"),
    ("glm-dsa", "-ctk bf16 -ctv bf16"),
]


def overrides_for(header: gguf.GGUFReader) -> list[str]:
    architecture = header.fields["general.architecture"].contents()
    values = {
        key.removeprefix(f"{architecture}."): field.contents()
        for key, field in header.fields.items()
        if key.startswith(f"{architecture}.")
    }
    changes = {
        "expert_used_count": values.get("expert_count"),
        "expert_group_count": 1,
        "expert_group_used_count": 1,
        "attention.indexer.top_k": TOKENS,
    }
    overrides = [f"{architecture}.{key}=int:{value}" for key, value in changes.items() if key in values]
    return [word for override in overrides for word in ["--override-kv", override]]


def record(arguments: argparse.Namespace, scratch: Path) -> None:
    runner = compile_runner(arguments.llama_source, arguments.llama_libraries, scratch, "llama_logits")
    tokens = np.random.default_rng(0).integers(256, size=TOKENS, dtype=np.int32)
    cases = []
    rows = []
    for name, flags in CASES:
        header = read_header(MODELS / name / "header.gguf", scratch)
        floats = {tensor: tensor.exact() for tensor in tensors_of(header)}
        model = write_model(scratch / "model.gguf", header, floats)
        overrides = overrides_for(header)
        command = [str(runner), str(model), *overrides, *flags.split()]
        output = subprocess.run(command, input=tokens.tobytes(), capture_output=True, check=True).stdout
        rows.append(np.frombuffer(output, np.float32).reshape(TOKENS, -1)[-1])
        cases.append({"model": name, "overrides": " ".join(overrides), "flags": flags})
    FOLDER.mkdir(exist_ok=True)
    lines = ",\n".join(map(json.dumps, cases))
    (FOLDER / "cases.json").write_text(f'{{"tokens": {tokens.tolist()}, "cases": [\n{lines}\n]}}\n')
    (FOLDER / "logits.f32").write_bytes(np.array(rows, "<f4").tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_llama_arguments(parser)
    with tempfile.TemporaryDirectory() as scratch:
        record(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
