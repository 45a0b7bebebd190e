#!/usr/bin/env python3
"""Record in tests/data/heads what llama.cpp's MTP head computes for a model, in drafts of three.

The model is one of tests/data/models, or with --fixtures a whole one from that folder. A recorded model
that has no MTP block gets one with --add-block, which is a copy of its last block with weights of its own.
The header of the `mtp-*.gguf` that would hold that block is then recorded too.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from llama_embeddings import add_llama_arguments
from record_logits import MODELS, SCRIPTS, Tensor, copy_keys, read_header, tensors_of, write_tensors

HEADS = MODELS.parent / "heads"
TOKENS = 18
DRAFT = 3
# What the last block of these architectures has, and their MTP block does not.
OMITTED = {"deepseek4": "compressor|indexer", "glm5-next": "hc_"}
# The entries of lists in which the MTP block is not like the last block.
ENTRIES = {"deepseek4.attention.compress_ratios": 0}
# These lists have no entry for an MTP block.
UNCHANGED_LISTS = re.compile(r"dimension_sections|\.ple\.|indexer\.types")
# The converter repeats these in the file of an MTP block.
REPEATED = ("token_embd.", "output.", "output_norm.")


def compile_runner(source: Path, libraries: Path, scratch: Path) -> Path:
    runner = scratch / "llama_head_logits"
    includes = [f"-I{source / folder}" for folder in ["include", "ggml/include", "src"]]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries.resolve()}", "-lllama"]
    program = str(SCRIPTS / "llama_head_logits.cpp")
    subprocess.run(["c++", "-std=c++17", program, *includes, *linking, f"-o{runner}"], check=True)
    return runner


def write_filled(path: Path, header: gguf.GGUFReader, tensors: list[Tensor], changes: dict[str, Any]) -> Path:
    writer = gguf.GGUFWriter(path, header.fields["general.architecture"].contents())
    copy_keys(writer, header, changes)
    for key in changes.keys() - header.fields.keys():
        writer.add_uint32(key, changes[key])
    write_tensors(writer, {tensor: tensor.exact() for tensor in tensors})
    return path


def new_block(header: gguf.GGUFReader, architecture: str, block: int) -> list[Tensor]:
    """The tensors of an MTP block that follows the model's last block."""
    tensors = tensors_of(header)
    last = f"blk.{block - 1}."
    omitted = re.compile(OMITTED.get(architecture, "^$"))
    added = [
        replace(tensor, name=tensor.name.replace(last, f"blk.{block}."))
        for tensor in tensors
        if tensor.name.startswith(last) and not omitted.search(tensor.name)
    ]
    width = header.fields[f"{architecture}.embedding_length"].contents()
    shapes = {"eh_proj": (2 * width, width), "enorm": (width,), "hnorm": (width,)}
    if architecture == "qwen4exp":
        own = [tensor for tensor in tensors if tensor.name.startswith("output_hc_")]
        shapes |= {each.name.replace("output_hc", "hc_head").split(".")[0]: each.shape for each in own}
        shapes["hnorm"] = shapes["hc_head_norm"]
    else:
        shapes["shared_head_norm"] = (width,)
    return added + [
        Tensor(f"blk.{block}.nextn.{name}.weight", Type.F32, each) for name, each in shapes.items()
    ]


def with_wider_indexer(tensor: Tensor) -> Tensor:
    """llama.cpp's head fails on the recorded DeepSeek-V4, whose indexer is as wide as its attention.

    So few tokens leave the indexer nothing to select, and its weights do not change the logits.
    """
    shape = list(tensor.shape)
    if re.search(r"indexer(_compressor|\.attn_q_b)", tensor.name):
        shape[0 if re.search("_ape|_norm", tensor.name) else 1] *= 2
    return replace(tensor, shape=tuple(shape))


def add_block(header: gguf.GGUFReader, name: str, scratch: Path) -> Path:
    """Records the header of an MTP block's own file, and returns the model with that block in it."""
    architecture = header.fields["general.architecture"].contents()
    blocks = header.fields[f"{architecture}.block_count"].contents()
    changes = {f"{architecture}.block_count": blocks + 1, f"{architecture}.nextn_predict_layers": 1}
    for key, field in header.fields.items():
        value = field.contents()
        is_list = key.startswith(architecture) and isinstance(value, list) and len(value) == blocks
        if is_list and not UNCHANGED_LISTS.search(key):
            changes[key] = [*value, ENTRIES.get(key, value[-1])]
    tensors = tensors_of(header)
    added = new_block(header, architecture, blocks)
    repeated = (*REPEATED, "output_hc_") if architecture == "deepseek4" else REPEATED
    copies = [tensor for tensor in tensors if tensor.name.startswith(repeated)]
    sidecar = write_filled(scratch / "mtp.gguf", header, copies + added, changes)
    (HEADS / f"{name}.gguf").write_bytes(sidecar.read_bytes()[: gguf.GGUFReader(sidecar).data_offset])
    if architecture == "deepseek4":
        key = "deepseek4.attention.indexer.key_length"
        changes[key] = 2 * header.fields[key].contents()
        tensors = [with_wider_indexer(tensor) for tensor in tensors]
    return write_filled(scratch / "model.gguf", header, tensors + added, changes)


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
        header = read_header(folder / "header.gguf", scratch)
        if arguments.add_block:
            model = add_block(header, name, scratch)
        else:
            model = write_filled(scratch / "model.gguf", header, tensors_of(header), {})
        tokens = json.loads((folder / "reference.json").read_text())["tokens"]
    ids = np.array(tokens[:TOKENS], np.int32).tobytes()
    result = subprocess.run([runner, model, str(DRAFT)], input=ids, capture_output=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{result.stderr.decode(errors='replace')}\nllama.cpp cannot run the model's head")
    (HEADS / f"{name}.f32").write_bytes(np.frombuffer(result.stdout, np.float32).astype("<f4").tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the model's folder")
    parser.add_argument("--fixtures", type=Path, help="a folder of NAME/model.gguf and NAME/tokens.json")
    parser.add_argument("--add-block", action="store_true", help="give the model an MTP block first")
    add_llama_arguments(parser)
    with tempfile.TemporaryDirectory() as scratch:
        record(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
