#!/usr/bin/env python3
"""Compare preheat's token ids with llama.cpp's, on a varied text of about 100 kB.

Usage: compare_tokens.py PATH/TO/preheat PATH/TO/llama-tokenize PATH/TO/llama.cpp/models

Each vocabulary that llama.cpp ships is tried as it is. The other pre-tokenizers are tried on
Llama 3's vocabulary, renamed. Those on which llama.cpp differs from their makers are left to
compare_makers.py.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from record_text import SAMPLE

ROOT = Path(__file__).resolve().parent.parent
SHIPPED = "gemma-4 llama-bpe llama-spm refact"
RENAMED = "falcon3 deepseek-v3 glm4 dbrx seed-coder viking"
# Latin, marks, Greek, Cyrillic, Arabic, Devanagari, Thai, signs, kana, Han, Hangul, wide forms, emoji
BLOCKS = (
    "20-7E 20-7E 9-D A0-17F 300-36F 391-3A1 410-44F 621-669 901-939 E01-E3A 2000-2064 3000-303F "
    "3041-3096 4E00-9FA5 AC00-D7A3 FF01-FF9F 1F600-1F64F 20000-200FF"
)
SPECIAL = "<bos> <|turn> <turn|> <|im_start|> <|eot_id|> <|EOT|> <｜end▁of▁sentence｜> <unk> <table> ▁ 's 'RE"


def corpus() -> str:
    """Prose, code, long runs, and short runs from many scripts side by side."""
    draw = random.Random(0)
    parts = [SAMPLE, (ROOT / "README.md").read_text(), (ROOT / "src/text/tokenizer/mod.rs").read_text()]
    parts += [unit * 700 for unit in ["a", " ", "7", "\n", "中", "ab", "=", " \n", "\t", "Aa"]]
    for _ in range(10_000):
        low, high = (int(end, 16) for end in draw.choice(BLOCKS.split()).split("-"))
        parts += [chr(draw.randint(low, high)) for _ in range(draw.randint(1, 4))]
        parts += draw.choices(["", " ", "  ", "\n", "Word", "123", draw.choice(SPECIAL.split())])
    return "".join(parts)


def rename(vocabulary: bytes, name: str) -> bytes:
    """Changes the value of tokenizer.ggml.pre in a file without tensors."""
    before, key, after = vocabulary.partition(b"tokenizer.ggml.pre")
    rest = after[12 + int.from_bytes(after[4:12], "little") :]
    return before + key + after[:4] + len(name).to_bytes(8, "little") + name.encode() + rest + bytes(32)


def main() -> None:
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    ours = sys.argv[1]
    theirs = sys.argv[2]
    models = Path(sys.argv[3])
    all_equal = True
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder) / "text.txt"
        text.write_bytes(corpus().encode())
        paths = {name: models / f"ggml-vocab-{name}.gguf" for name in SHIPPED.split()}
        for name in RENAMED.split():
            paths[name] = Path(folder) / f"{name}.gguf"
            paths[name].write_bytes(rename(paths["llama-bpe"].read_bytes(), name))
        for name, path in paths.items():
            found, wanted = (
                json.loads(
                    subprocess.run(
                        [*command, "-m", str(path), "-f", str(text)], capture_output=True, check=True
                    ).stdout
                )
                for command in ([ours, "tokenize"], [theirs, "--ids", "--no-escape", "--no-bos"])
            )
            all_equal &= found == wanted
            print(f"{name}: {len(wanted)} ids, {'equal' if found == wanted else 'DIFFERENT'}", flush=True)
    sys.exit(0 if all_equal else 1)


if __name__ == "__main__":
    main()
