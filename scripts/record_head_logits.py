#!/usr/bin/env python3
"""Record in tests/data/heads what llama.cpp's MTP head computes for a model, in drafts of three.

The model is one of tests/data/models, or with --fixtures a whole one from that folder.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np

from record_logits import MODELS, SCRIPTS, Tensor, read_header, write_model

HEADS = MODELS.parent / "heads"
TOKENS = 18
DRAFT = 3


def compile_runner(source: Path, libraries: Path, scratch: Path) -> Path:
    runner = scratch / "llama_head_logits"
    includes = [f"-I{source / folder}" for folder in ["include", "ggml/include", "src"]]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries.resolve()}", "-lllama"]
    program = str(SCRIPTS / "llama_head_logits.cpp")
    subprocess.run(["c++", "-std=c++17", program, *includes, *linking, f"-o{runner}"], check=True)
    return runner


def fill(folder: Path, scratch: Path) -> Path:
    header = read_header(folder / "header.gguf", scratch)
    tensors = [Tensor(each.name, each.tensor_type, tuple(map(int, each.shape))) for each in header.tensors]
    floats = {tensor: gguf.dequantize(tensor.fill(), tensor.kind) for tensor in tensors}
    return write_model(scratch / "model.gguf", header, floats)


def record(arguments: argparse.Namespace, scratch: Path) -> None:
    runner = compile_runner(arguments.llama_source, arguments.llama_libraries, scratch)
    if arguments.fixtures:
        folder = arguments.fixtures / arguments.name
        name = f"fixture-{arguments.name}"
        model = folder / "model.gguf"
        tokens = json.loads((folder / "tokens.json").read_text())
    else:
        folder = MODELS / arguments.name
        name = arguments.name
        model = fill(folder, scratch)
        tokens = json.loads((folder / "reference.json").read_text())["tokens"]
    ids = np.array(tokens[:TOKENS], np.int32).tobytes()
    result = subprocess.run([runner, model, str(DRAFT)], input=ids, capture_output=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{result.stderr.decode(errors='replace')}\nllama.cpp cannot run the model's head")
    HEADS.mkdir(exist_ok=True)
    (HEADS / f"{name}.f32").write_bytes(np.frombuffer(result.stdout, np.float32).astype("<f4").tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the model's folder")
    parser.add_argument("--fixtures", type=Path, help="a folder of NAME/model.gguf and NAME/tokens.json")
    parser.add_argument("--llama-source", type=Path, required=True, help="llama.cpp's source folder")
    parser.add_argument("--llama-libraries", type=Path, required=True, help="the folder of libllama.so")
    with tempfile.TemporaryDirectory() as scratch:
        record(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
