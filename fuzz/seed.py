#!/usr/bin/env python3
"""Fills fuzz/corpus with a few valid inputs for each target."""

import hashlib
import json
import struct
from itertools import cycle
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
TEXT = "Hello  wörld's 12345 北京\r\n<s> \U0001f600 é\u0301".encode()
GRAMMARS = [
    'root ::= [0-9]{2,3} "x"{1,} ("," root)? | [^a-y\\]"] .',
    '# A list\nroot ::= (item | "\\x41\\u00e9\\t")+ <[5]> !<[6]>\nitem ::= "(" root* ")" |\n  [ぁ-ゟ]',
]
NUMBER = {"type": ["number", "null"], "minimum": -1.5, "exclusiveMaximum": 1e3, "multipleOf": 2}
STRING = {
    "type": "string",
    "pattern": "^a[b-d]+(e|\\d){2,}$",
    "minLength": 1,
    "maxLength": 9,
    "format": "date",
}
SCHEMAS = [
    {"type": "object", "properties": {"a": NUMBER, "b": STRING}, "required": ["a"], "maxProperties": 3},
    {"type": "array", "prefixItems": [{"enum": [1, "x"]}], "items": {"$ref": "#"}, "minItems": 0},
    {"$defs": {"n": {"type": "integer"}}, "oneOf": [{"$ref": "#/$defs/n"}, {"not": {"const": True}}]},
    {
        "allOf": [{"patternProperties": {"^n": STRING}}],
        "additionalProperties": False,
        "propertyNames": STRING,
    },
    {"if": {"required": ["a"]}, "then": {"anyOf": [NUMBER]}, "else": {"dependentRequired": {"b": ["c"]}}},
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


def schemas() -> list[bytes]:
    templates = [reply.split(b"\0")[0] for reply in replies()]
    return [
        template + b"\0" + json.dumps(schema).encode() for template, schema in zip(templates, cycle(SCHEMAS))
    ]


def chats() -> list[bytes]:
    requests = json.loads((DATA / "text/chats.json").read_text())[0]
    return [bytes([index]) + json.dumps(request).encode() for index, request in enumerate(requests * 2)]


def vocabularies() -> list[bytes]:
    paths = [*DATA.glob("text/*.gguf"), *DATA.glob("embeddings/*/*.gguf")]
    return [path.read_bytes() + b"\0TEXT\0" + TEXT for path in paths]


def main() -> None:
    inputs = {
        "chat": chats(),
        "gbnf": [grammar.encode() for grammar in GRAMMARS],
        "schema": schemas(),
        "tokenizer": vocabularies(),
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
