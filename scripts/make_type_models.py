#!/usr/bin/env python3
"""Write a short model of each quant type, for scripts/compare.py.

Each is the first layers of a floating-point GGUF with all its matrices in one type. Some types take hours to
quantize, so libggml quantizes only a sample, whose blocks then fill the matrices in a seeded order.
The text is noise, and the speed is that of a real model of the type.
"""

import argparse
import ctypes
import re
from math import prod
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

SAMPLE_ROWS = 64


def sample_blocks(library: ctypes.CDLL, kind: Type, weights: NDArray[np.float32]) -> NDArray[np.uint8]:
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.zeros((weights.size // block_weights, block_bytes), np.uint8)
    importance = np.ones(weights.shape[1], np.float32)
    sizes = [ctypes.c_int64(size) for size in (0, *weights.shape)]
    library.ggml_quantize_chunk(int(kind), weights.ctypes, blocks.ctypes, *sizes, importance.ctypes)
    return blocks


def write(source: gguf.GGUFReader, layers: int, kind: Type, blocks: NDArray[np.uint8], path: Path) -> None:
    out = gguf.GGUFWriter(path, source.fields["general.architecture"].contents())
    for key, field in source.fields.items():
        if not key.startswith(("GGUF.", "general.")):
            out.add_key_value(key, layers if key.endswith(".block_count") else field.contents(), *field.types)
    random = np.random.default_rng(0)
    for tensor in source.tensors:
        block = re.match(r"blk\.(\d+)\.", tensor.name)
        shape = [int(size) for size in reversed(tensor.shape)]
        if block and int(block[1]) >= layers:
            continue
        if tensor.tensor_type == Type.F32:
            out.add_tensor(tensor.name, tensor.data)
        else:
            picks = random.integers(len(blocks), size=prod(shape) // gguf.GGML_QUANT_SIZES[kind][0])
            out.add_tensor(tensor.name, blocks[picks].reshape(*shape[:-1], -1), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("library", type=Path, help="libggml-base.so")
    parser.add_argument("source", type=Path, help="a BF16 or F16 model")
    parser.add_argument("folder", type=Path, help="where TYPE.gguf goes")
    parser.add_argument("types", nargs="+", choices=[kind.name for kind in Type], metavar="TYPE")
    parser.add_argument("--layers", type=int, default=6)
    args = parser.parse_args()

    source = gguf.GGUFReader(args.source)
    library = ctypes.CDLL(str(args.library))
    matrix = next(tensor for tensor in source.tensors if tensor.name == "blk.0.attn_q.weight")
    weights = gguf.dequantize(matrix.data[:SAMPLE_ROWS], matrix.tensor_type)
    for kind in (Type[name] for name in args.types):
        write(
            source,
            args.layers,
            kind,
            sample_blocks(library, kind, weights),
            args.folder / f"{kind.name}.gguf",
        )


if __name__ == "__main__":
    main()
