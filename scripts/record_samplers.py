#!/usr/bin/env python3
"""Record in tests/data/options the probabilities that llama.cpp's samplers leave of one row of logits."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from llama_embeddings import add_llama_arguments, compile_runner

DATA = Path(__file__).resolve().parent.parent / "tests/data"
VOCABULARY = DATA / "models/llama/header.gguf"
SIZE = 320
USUAL_BREAKERS = '\n|:|"|*'
LOOP = "qzxj vqzxk wqzxj, zxv qzx"
LINES = "a: qzxj\nb: qzxk\nqzxj\nb: qzx"
# Each case has a text, DRY's breakers, and the samplers in the form that llama_samplers.c reads.
CASES = [
    ("", "", "y0.3"),
    ("", "", "k40 y0.6 p0.9 m0.05 t0.8"),
    ("", "", "k20 y0.2 t0"),
    ("", "", "s0.8 t2"),
    ("", "", "k30 s1.5"),
    ("", "", "k12 x1,0.08 t0.7"),
    ("", "", "k12 x1,0.08 t0"),
    ("", "", "k5 x1,0.45"),
    ("", "", "t0.5 p0.7"),
    ("", "", "m0.3 p0.6 k9"),
    ("", "", "t2 m0.6 k10"),
    (LOOP, "", "k12 t0.5 e64,1.3,0.1,0.2"),
    (LOOP, "", "d0.8,1.75,2,64 e64,1.3,0,0 k24"),
    (LOOP, "", "e64,1.3,0,0 d0.8,1.75,2,64 s2 k30 y0.9 p0.95 m0.05 x1,0.07 t0.8"),
    (LOOP, "", "k24 d0.3,1.2,0,64"),
    (LOOP, "", "d0.5,1.5,1,14 k24"),
    (LOOP, "j", "d-0.5,1,2,64 k24"),
    ("zq" * 20, "", "d0.1,1.05,2,33 k24"),
    (LINES, USUAL_BREAKERS, "d0.2,1.3,2,64 k24"),
    (LINES, "", "d0.2,1.3,2,64 k24"),
    (LINES, "b: q|zz", "d0.2,1.3,1,64 k24"),
    (LINES, "qzx", "d0.2,1.3,1,64 k24"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_llama_arguments(parser)
    arguments = parser.parse_args()

    # No two logits are equal, and the tokens of the texts are among the best.
    logits = np.sort(np.random.default_rng(0).normal(0, 1.5, SIZE)).round(4)[::-1].astype(np.float32)
    cases = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        runner = compile_runner(arguments.llama_source, arguments.llama_libraries, scratch, "llama_samplers")
        # llama.cpp wants room for the tensors that a header lists.
        vocabulary = scratch / "vocabulary.gguf"
        vocabulary.write_bytes(VOCABULARY.read_bytes().ljust(1 << 23, b"\0"))

        def run(row: NDArray[np.float32], text: str, breakers: str, samplers: str) -> NDArray[np.float32]:
            command = [str(runner), str(vocabulary), text, breakers, *samplers.split()]
            output = subprocess.run(command, input=row.tobytes(), capture_output=True, check=True).stdout
            return np.frombuffer(output, np.float32)

        # A presence penalty shows which tokens a text has.
        absence = run(np.zeros(SIZE, np.float32), LOOP + LINES, "", "e64,1,0,1")
        logits[np.argsort(absence, kind="stable")] = logits.copy()
        for text, breakers, samplers in CASES:
            left = run(logits, text, breakers, samplers)
            shares = [[int(token), round(float(left[token]), 6)] for token in np.flatnonzero(left)]
            cases.append({"text": text, "breakers": breakers, "samplers": samplers, "left": shares})
    lines = ",\n".join(map(json.dumps, cases))
    row = [round(float(logit), 4) for logit in logits]
    (DATA / "options/samplers.json").write_text(f'{{"logits": {row}, "cases": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
