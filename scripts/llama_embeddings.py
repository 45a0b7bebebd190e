"""Build and run llama_embeddings.c, for the scripts that compare embeddings with llama.cpp's."""

import argparse
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# llama.cpp's numbers.
POOLINGS = {"none": 0, "mean": 1, "cls": 2, "last": 3, "rank": 4}


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    batch: int = 512
    sequences: int = 1
    flash_attention: bool = False
    repack: bool = False


def embed(
    runner: Path, model: Path, pooling: str, inputs: list[list[int]], settings: Settings
) -> tuple[NDArray[np.float32], float]:
    """All outputs one after another, not normalized, and the seconds that llama.cpp computed for."""
    words = np.array([word for tokens in inputs for word in [len(tokens), *tokens]], np.int32)
    numbers = [POOLINGS[pooling], *map(int, vars(settings).values())]
    command = [str(word) for word in [runner, model, *numbers]]
    result = subprocess.run(command, input=words.tobytes(), capture_output=True, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{result.stderr.decode(errors='replace')[-3000:]}\nllama.cpp cannot run {model}")
    floats = np.frombuffer(result.stdout, np.float32)
    return floats[:-1], float(floats[-1])


def add_llama_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the flags that say where llama.cpp is, which `compile_runner` needs."""
    parser.add_argument("--llama-source", type=Path, required=True, help="llama.cpp's source folder")
    parser.add_argument("--llama-libraries", type=Path, required=True, help="the folder of libllama.so")


def compile_runner(source: Path, libraries: Path, scratch: Path, name: str = "llama_embeddings") -> Path:
    """Builds NAME.c of this folder against llama.cpp."""
    runner = scratch / name
    program = Path(__file__).resolve().with_name(f"{name}.c")
    includes = [f"-I{source / folder}" for folder in ["include", "ggml/include"]]
    linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries.resolve()}", "-lllama"]
    subprocess.run(["cc", str(program), *includes, *linking, f"-o{runner}"], check=True)
    return runner
