"""Write a GGUF file of seeded random weights at the speed of the disk, with only the standard library."""

import os
import random
import struct
from array import array
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import BinaryIO

ALIGNMENT = 32
# Tensors are cut from a pool of random blocks. Its length is prime, so that nearby rows and experts differ.
POOL_BLOCKS = 65521

Value = int | float | str | list[int] | list[bool] | list[str]
# GGUF's numbers for the types of metadata values.
UINT32, INT32, FLOAT32, BOOL, STRING, ARRAY = range(4, 10)


@dataclass(frozen=True)
class TensorType:
    ggml_id: int
    block_weights: int
    block_bytes: int
    # The offset of each f16 scale in a block, and its value for which random codes have a variance of 1.
    scales: tuple[tuple[int, float], ...] = ()


F32 = TensorType(0, 1, 4)
Q5_0 = TensorType(6, 32, 22, ((0, 1 / 9.2),))
Q8_0 = TensorType(8, 32, 34, ((0, 1 / 74),))
Q4_K = TensorType(12, 256, 144, ((0, 1 / 258), (2, 7.5 / 258)))
Q6_K = TensorType(14, 256, 210, ((208, 1 / 1367),))


@dataclass(frozen=True)
class Tensor:
    name: str
    # The length of a row comes first, as in ggml.
    shape: tuple[int, ...]
    kind: TensorType
    deviation: float
    # Only F32 tensors can have a mean other than 0.
    mean: float = 0.0

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) // self.kind.block_weights * self.kind.block_bytes


def encode_string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def encode_value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", STRING) + encode_string(value)
    if isinstance(value, float):
        return struct.pack("<If", FLOAT32, value)
    if isinstance(value, bool):
        return struct.pack("<I?", BOOL, value)
    if isinstance(value, int):
        return struct.pack("<II", UINT32, value)
    if isinstance(value[0], str):
        return struct.pack("<IIQ", ARRAY, STRING, len(value)) + b"".join(map(encode_string, map(str, value)))
    if isinstance(value[0], bool):
        return struct.pack(f"<IIQ{len(value)}?", ARRAY, BOOL, len(value), *value)
    return struct.pack(f"<IIQ{len(value)}i", ARRAY, INT32, len(value), *value)


def encode_header(metadata: dict[str, Value], tensors: list[Tensor]) -> bytes:
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts.append(encode_string(key) + encode_value(value))
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        parts.append(encode_string(tensor.name))
        parts.append(struct.pack(f"<I{rank}QIQ", rank, *tensor.shape, tensor.kind.ggml_id, offset))
        offset += tensor.size_bytes + -tensor.size_bytes % ALIGNMENT
    return b"".join(parts)


@cache
def block_pool(kind: TensorType, mean: float, deviation: float) -> bytes:
    # Each pool has its own seed. A matrix row that is a multiple of an embedding gives a huge activation.
    draw = random.Random(f"{kind.ggml_id} {mean} {deviation}")
    if kind == F32:
        return array("f", (draw.gauss(mean, deviation) for _ in range(POOL_BLOCKS))).tobytes()
    # Apart from its scales, every byte of a quantized block may have any value.
    blocks = bytearray(draw.randbytes(POOL_BLOCKS * kind.block_bytes))
    for offset, scale in kind.scales:
        for index, byte in enumerate(struct.pack("<e", scale * deviation)):
            blocks[offset + index :: kind.block_bytes] = bytes([byte]) * POOL_BLOCKS
    return bytes(blocks)


def write_weights(file: BinaryIO, tensor: Tensor) -> None:
    """Go round the pool from a block that the tensor's name chooses."""
    pool = memoryview(block_pool(tensor.kind, tensor.mean, tensor.deviation))
    start = random.Random(tensor.name).randrange(POOL_BLOCKS) * tensor.kind.block_bytes
    left = tensor.size_bytes
    while left > 0:
        left -= file.write(pool[start : start + left])
        start = 0


def pad(file: BinaryIO) -> None:
    file.write(bytes(-file.tell() % ALIGNMENT))


def write(path: Path, metadata: dict[str, Value], tensors: list[Tensor], header_only: bool) -> None:
    """The file appears under `path` only once it is whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(encode_header(metadata, tensors))
            if not header_only:
                pad(file)
                for tensor in tensors:
                    write_weights(file, tensor)
                    pad(file)
            # Otherwise the kernel would write the pages back during the benchmark that follows.
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
