#!/usr/bin/env python3
"""Record in tests/data/models what llama.cpp computes from a model whose weights come from a seed.

Only the header of the given GGUF is used, so a recorded header.gguf will do as well as a tiny model.
tests/cli/support/fill.rs makes the same weights again. The reference is llama.cpp on their float32
values, so it has none of the rounding of 8-bit activations.

Where a router or an indexer is nearly tied, rounding decides its choice. So their weights are
perturbed by more than rounding could, and any token whose logits then jump is drawn again.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zlib
from dataclasses import dataclass, replace
from itertools import cycle
from math import prod, sqrt
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from llama_embeddings import add_llama_arguments, compile_runner

SCRIPTS = Path(__file__).resolve().parent
MODELS = SCRIPTS.parent / "tests/data/models"
# Logits are kept at both ends, and at the edges of a batch of 7 and of tiles of 32 and 64 tokens.
POSITIONS = "0,1,6,7,32,63,64,95"
ROUTER = "ffn_gate_inp.weight"
PERTURBED = (ROUTER, "indexer.attn_q_b.weight", "indexer.q_proj.weight")
# The mean of a vector, by the last part of its name. A delta net's decay rates (ssm_a) are negative.
VECTOR_MEANS = {"weight": 1.0, "scale": 1.0, "ssm_a": -0.5}
PERTURBATIONS = 4
LOOK_AHEAD = 12
MAX_DRAWS = 500
SPARSE_FILE_BYTES = 1 << 30

# For each type: the offset of each f16 scale in a block, and what makes random bytes have a variance of 1.
BLOCK_SCALES = {
    Type.Q8_0: [(0, 1 / 74)],
    Type.Q4_K: [(0, 1 / 258), (2, 7.5 / 258)],
    Type.Q5_K: [(0, 1 / 527), (2, 15.5 / 527)],
    Type.Q6_K: [(208, 1 / 1367)],
}


@dataclass(frozen=True)
class Tensor:
    name: str
    kind: Type
    shape: tuple[int, ...]  # the length of a row first

    def fill(self) -> NDArray[np.uint8]:
        """The tensor's bytes, in the shape that the gguf package wants."""
        if self.kind == Type.I32:
            # A table of experts, which are neighbours among the first eight.
            first = (random_words(self.name, self.shape[1]) % np.uint64(8)).astype("<i4")
            experts = (first[:, None] + np.arange(self.shape[0])) % 8
            return np.frombuffer(experts.astype("<i4").tobytes(), np.uint8).reshape(self.shape[1], -1)
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.kind]
        blocks = prod(self.shape) // block_weights
        if prod(self.shape[1:]) > 1 and not self.name.endswith(".ssm_a"):
            mean = 0.0
            deviation = 1 / sqrt(self.shape[0])
        else:
            mean = VECTOR_MEANS.get(self.name.rsplit(".", 1)[-1], 0.0)
            deviation = 0.25

        data: NDArray[Any]
        if self.kind in BLOCK_SCALES:
            words = random_words(self.name, blocks * block_bytes).reshape(blocks, block_bytes)
            data = words.astype(np.uint8)
            for offset, factor in BLOCK_SCALES[self.kind]:
                scales = (1 + signed_unit(words[:, :1]) / 2) * deviation * factor
                data[:, offset : offset + 2] = scales.astype("<f4").astype("<f2").view(np.uint8)
        else:
            values = (mean + signed_unit(random_words(self.name, blocks)) * sqrt(3) * deviation).astype("<f4")
            data = gguf.quantize(values, self.kind)
        return data.view(np.uint8).reshape(*self.shape[:0:-1], -1)

    def exact(self) -> NDArray[Any]:
        """The values of its bytes in float32. A table of experts stays as it is."""
        return self.fill() if self.kind == Type.I32 else gguf.dequantize(self.fill(), self.kind)


def random_words(name: str, count: int) -> NDArray[np.uint64]:
    """SplitMix64, seeded by the Adler-32 of a name."""
    words = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    words += np.uint64(zlib.adler32(name.encode()))
    for shift, factor in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)]:
        words = (words ^ (words >> np.uint64(shift))) * np.uint64(factor)
    return words


def signed_unit(words: NDArray[np.uint64]) -> NDArray[np.float64]:
    return (words >> np.uint64(40)).astype(np.float64) / (1 << 23) - 1


def read_header(path: Path, scratch: Path) -> gguf.GGUFReader:
    padded = scratch / "header.gguf"
    padded.write_bytes(path.read_bytes())
    os.truncate(padded, SPARSE_FILE_BYTES)
    return gguf.GGUFReader(padded)


def tensors_of(header: gguf.GGUFReader) -> list[Tensor]:
    return [Tensor(each.name, each.tensor_type, tuple(map(int, each.shape))) for each in header.tensors]


def copy_keys(writer: gguf.GGUFWriter, header: gguf.GGUFReader, changes: dict[str, Any]) -> None:
    """Adds the header's keys with their own types. Those in `changes` get the values there."""
    for key, field in header.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, changes.get(key, field.contents()), *field.types[:2])


def write_tensors(writer: gguf.GGUFWriter, tensors: dict[Tensor, NDArray[Any]]) -> None:
    """Writes and closes the file. Bytes are written as the tensor's own type, and floats as F32."""
    for tensor, data in tensors.items():
        writer.add_tensor(tensor.name, data, raw_dtype=tensor.kind if data.dtype == np.uint8 else None)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(path: Path, header: gguf.GGUFReader, tensors: dict[Tensor, NDArray[Any]]) -> Path:
    writer = gguf.GGUFWriter(path, header.fields["general.architecture"].contents())
    copy_keys(writer, header, {})
    write_tensors(writer, tensors)
    return path


def assign_types(tensors: list[Tensor], kinds: list[Type]) -> list[Tensor]:
    """Gives the types in turn to the experts' matrices, and again to the other matrices but routers."""
    turns = {True: cycle(kinds), False: cycle(kinds)}
    return [
        replace(tensor, kind=next(turns["_exps" in tensor.name]))
        if len(tensor.shape) > 1 and tensor.kind != Type.I32 and not tensor.name.endswith(ROUTER)
        else tensor
        for tensor in tensors
    ]


def logits_of(runner: Path, model: Path, tokens: NDArray[np.int32]) -> NDArray[np.float32]:
    result = subprocess.run([runner, model], input=tokens.tobytes(), capture_output=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{result.stderr.decode(errors='replace')}\nllama.cpp cannot run the model")
    return np.frombuffer(result.stdout, np.float32).reshape(len(tokens), -1)


def record(arguments: argparse.Namespace, scratch: Path) -> None:
    runner = compile_runner(arguments.llama_source, arguments.llama_libraries, scratch, "llama_logits")
    header = read_header(arguments.model, scratch)
    tensors = tensors_of(header)
    if arguments.types:
        tensors = assign_types(tensors, [Type[name] for name in arguments.types.split(",")])
    stored = {tensor: tensor.fill() for tensor in tensors}
    floats = {tensor: tensor.exact() for tensor in tensors}
    quantized = any(tensor.kind in BLOCK_SCALES for tensor in tensors)
    # The noise is a share of the standard deviation of a router's weights, and the tolerance of the logits'.
    noise_share = 0.03 if quantized else 0.004
    tolerance_share = 0.12 if quantized else 0.02

    random = np.random.default_rng(0)
    exact = write_model(scratch / "exact.gguf", header, floats)
    routers = {tensor: values for tensor, values in floats.items() if tensor.name.endswith(PERTURBED)}
    perturbed = []
    for index in range(PERTURBATIONS):
        noise = {
            tensor: random.normal(0, noise_share * each.std(), each.shape) for tensor, each in routers.items()
        }
        for sign in [1, -1]:
            moved = {
                tensor: (each + sign * noise[tensor]).astype(np.float32) for tensor, each in routers.items()
            }
            perturbed.append(write_model(scratch / f"perturbed{sign:+}-{index}.gguf", header, floats | moved))

    vocabulary = len(header.fields["tokenizer.ggml.tokens"].data)
    positions = [int(position) for position in arguments.positions.split(",")]
    tokens = random.integers(vocabulary, size=positions[-1] + 1, dtype=np.int32)
    tolerance = round(tolerance_share * float(logits_of(runner, exact, tokens).std()), 4)
    settled = 0
    for _ in range(MAX_DRAWS):
        # Drawing a token again changes the logits of all later ones, so only a few are tried at a time.
        start = tokens[: settled + LOOK_AHEAD]
        logits = logits_of(runner, exact, start)
        moves = np.array([logits_of(runner, model, start) - logits for model in perturbed])
        # Smooth changes cancel between opposite perturbations. Another choice of experts does not.
        jumps = np.flatnonzero(~(np.abs(moves[::2] + moves[1::2]).max(axis=(0, 2)) <= tolerance))
        tokens[jumps] = random.integers(vocabulary, size=len(jumps))
        settled = int(jumps.min(initial=len(start)))
        print(f"{settled} of {len(tokens)} tokens are clear of ties", file=sys.stderr)
        if settled == len(tokens):
            break
    else:
        raise SystemExit(f"a router is still nearly tied at token {settled} after {MAX_DRAWS} draws")

    folder = MODELS / arguments.name
    folder.mkdir(parents=True, exist_ok=True)
    model = write_model(scratch / "model.gguf", header, stored)
    (folder / "header.gguf").write_bytes(model.read_bytes()[: gguf.GGUFReader(model).data_offset])
    (folder / "logits.f32").write_bytes(logits[positions].astype("<f4").tobytes())
    note = {"tolerance": tolerance, "positions": positions, "tokens": tokens.tolist()}
    (folder / "reference.json").write_text(json.dumps(note) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="the folder to write under tests/data/models")
    parser.add_argument("model", type=Path, help="a tiny GGUF, or only its header")
    add_llama_arguments(parser)
    parser.add_argument("--types", help="types to give to the matrices in turn, as in Q8_0,Q4_K,F16")
    parser.add_argument("--positions", default=POSITIONS, help="those whose logits are kept, in order")
    with tempfile.TemporaryDirectory() as scratch:
        record(parser.parse_args(), Path(scratch))


if __name__ == "__main__":
    main()
