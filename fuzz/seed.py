#!/usr/bin/env python3
"""Fills fuzz/corpus with a few valid inputs for each target."""

import hashlib
import json
import struct
from pathlib import Path

FUZZ = Path(__file__).resolve().parent
DATA = FUZZ.parent / "tests/data"
# Markers by which a format is detected in a template, where its replies do not contain them.
MARKERS = {"Llama 3": "<|start_header_id|> ipython", "Granite 3.3": "<|tool_call|> <response>"}
EXPERT_BYTES = 3 * 64 * 32 * 4
COMMAND_LINES = [
    "-c 512 -b 64 -ub=7 -t 2 --ram 1.5GiB --expert-ram 8M --io pread --load-mode mmap --numa distribute",
    r"-ngl 99 -dev CUDA0,CUDA1 -ts 3,1 -mg 0 -ot blk\.[0-9]\.ffn_.*_exps=CPU -ncmoe 2 --vram 8G,4G -fitt 512",
    "--temp 0.7 --top_k 40 --top-p 0.9 --repeat-last-n -1 -s 1 -fa on -ctk q8_0 --mirostat 0 -hf a/b:Q8_0",
    "--spec-type ngram-simple --spec-draft-n-max 4 --fit off --profile heat.json",
]


def trace() -> bytes:
    header = b"{'descr': '<u2', 'fortran_order': False, 'shape': (6, 2, 2), }\n"
    choices = struct.pack("<24H", *(index * 3 % 7 for index in range(24)))
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + choices


def profile() -> bytes:
    """A profile that matches the recorded Granite's header, with zeros for its weights."""
    sizes = b"".join(struct.pack("<3Q", block, 8, EXPERT_BYTES) for block in range(3))
    model = hashlib.sha256(sizes + bytes(1024)).hexdigest()[:16]
    stored = {"format": "preheat-profile", "version": 1, "model": model, "tokens": 9, "uses": [[3] * 8] * 3}
    return json.dumps(stored, separators=(",", ":")).encode()


def replies() -> list[bytes]:
    samples = json.loads((DATA / "replies.json").read_text())["samples"]
    texts = [f"{MARKERS.get(s['format'], '')}{s['text']}{s['prompt']}\0{s['text']}" for s in samples]
    return [text.encode() for text in texts]


def main() -> None:
    inputs = {
        "flags": [line.encode() for line in COMMAND_LINES],
        "gguf": [path.read_bytes() for path in DATA.glob("models/*/header.gguf")],
        "profile": [profile()],
        "reply": replies(),
        "trace": [trace()],
    }
    for target, contents in inputs.items():
        folder = FUZZ / "corpus" / target
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(contents):
            (folder / f"seed-{number}").write_bytes(content)


if __name__ == "__main__":
    main()
