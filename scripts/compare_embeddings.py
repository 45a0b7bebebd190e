#!/usr/bin/env python3
"""Compare embeddings with transformers', and their speed with llama.cpp's.

`accuracy` serves each repository with -hf, and checks its token ids, and its cosines or its ranking.
`speed` times whole requests to preheat, with tokenizing and JSON, against only the batches of llama.cpp on
the same GGUF and the same tokens. llama.cpp gets the best of its settings for each case, and the two take
turns. Both commands exit with 1 if a target is missed.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_embeddings import Settings, add_llama_arguments, compile_runner, embed
from serving import Server, started

EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
LEAST_COSINE = 0.999
LEAST_SPEEDUP = 1.5
# The fewest and the most words of a text in each case.
CASES = {"queries": (5, 20), "passages": (40, 120), "chunks": (220, 300)}
PROSE = Path(__file__).resolve().parent.parent / "LICENSE-APACHE"

TEXTS = [
    "",
    "a",
    "How many people live in Berlin?",
    "query: how much protein should a female eat",
    "Café Zürich, naïve façade, e\u0301 and İstanbul; STRASSE ΟΔΟΣ ß",
    "東京は日本の首都です。北京是中国的首都。서울은 한국의 수도입니다.",
    "Привет, мир! مرحبا بالعالم नमस्ते दुनिया สวัสดีชาวโลก",
    "  tabs\tand\r\nline ends\u00a0and\u200bzero\u00adwidths \x07  ",
    "ｆｕｌｌ ｗｉｄｔｈ ① ﬁ ™ ½ … “quotes” — 👩‍👩‍👧 🦀",
    'fn main() { println!("{}", x_1 + 0x2F); } // don\'t $5.00 <b>#1</b>',
    "[CLS] special [SEP] tokens [MASK] <s> in </s> a <mask> text",
    "x" * 150 + " supercalifragilisticexpialidocious",
]
QUERIES = ["How many people live in Berlin?", "who may grant a patent license", "what is a derivative work"]
DOCUMENTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Berlin is well known for its museums.",
    "New York City is famous for the Metropolitan Museum of Art.",
]


def post(server: Server, path: str, body: dict[str, Any]) -> Any:
    with server.call(path, body) as response:
        answer = json.load(response)
        if response.status != 200:
            sys.exit(f"{path} gave {response.status}: {answer}")
    return answer


def tokens_of(server: Server, text: str) -> list[int]:
    return list(post(server, "/tokenize", {"content": text, "add_special": True})["tokens"])


def excerpts(count: int, fewest_words: int, most_words: int) -> list[str]:
    words = PROSE.read_text().split()
    draw = random.Random(0)
    starts = [draw.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[start : start + draw.randint(fewest_words, most_words)]) for start in starts]


def cosines(left: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    lengths = np.linalg.norm(left, axis=1) * np.linalg.norm(right, axis=1)
    return np.asarray((left * right).sum(axis=1) / lengths)


def vectors_of(answer: Any) -> NDArray[Any]:
    return np.array([item["embedding"] for item in answer["data"]])


def check_embedder(server: Server, repository: str) -> bool:
    """The reference is the mean of the last hidden states, which is the pooling of all of these models."""
    library = import_module("transformers")
    tokenizer = library.AutoTokenizer.from_pretrained(repository)
    model = library.AutoModel.from_pretrained(repository).requires_grad_(False)
    texts = TEXTS + excerpts(12, 3, 300)
    wrong = [text for text in texts if tokens_of(server, text) != tokenizer(text)["input_ids"]]
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in texts]
    expected = np.array([each[0].mean(0).numpy() for each in states])
    least = cosines(vectors_of(post(server, "/v1/embeddings", {"input": texts})), expected).min()
    print(f"  {len(texts)} texts: least cosine {least:.6f}; other token ids for {wrong or 'none'}")
    return bool(least >= LEAST_COSINE) and not wrong


def check_reranker(server: Server, repository: str) -> bool:
    library = import_module("transformers")
    tokenizer = library.AutoTokenizer.from_pretrained(repository)
    model = library.AutoModelForSequenceClassification.from_pretrained(repository).requires_grad_(False)
    # The last is too long for the model, so both sides cut it.
    documents = DOCUMENTS + excerpts(12, 10, 120) + excerpts(1, 600, 700)
    is_right = True
    for query in QUERIES:
        pairs = [tokenizer(query, each, truncation=True, return_tensors="pt") for each in documents]
        expected = np.array([model(**pair).logits.item() for pair in pairs])
        body = {"query": query, "documents": documents, "truncate": True}
        results = post(server, "/v1/rerank", body)["results"]
        is_same = [result["index"] for result in results] == np.argsort(-expected).tolist()
        error = np.abs([result["relevance_score"] - expected[result["index"]] for result in results]).max()
        print(f"  {query!r}: {'the same' if is_same else 'ANOTHER'} order, scores within {error:.4f}")
        is_right &= is_same
    return is_right


def accuracy(arguments: argparse.Namespace) -> bool:
    results = []
    for repository in [*EMBEDDERS, RERANKER]:
        print(f"{repository}:{arguments.quant}")
        with started(arguments.preheat, "serve", "-hf", f"{repository}:{arguments.quant}") as server:
            check = check_reranker if repository == RERANKER else check_embedder
            results.append(check(server, repository))
    return all(results)


def fastest_settings(runner: Path, model: Path, inputs: list[list[int]], threads: int) -> Settings:
    """Its attention takes all of a batch's tokens by all of them, so a small batch can be the fastest."""
    sample = inputs[: max(4, len(inputs) // 4)]
    longest = max(map(len, inputs))
    batches = [batch for batch in [64, 128, 256, 512, 1024] if batch >= longest]
    base = Settings(threads=threads, repack=True)
    candidates = [
        replace(base, batch=batch, sequences=sequences, flash_attention=flash_attention)
        for batch, flash_attention in product(batches, [False, True])
        for sequences in ([1, 64] if batch == batches[0] else [64])
    ]

    def seconds(settings: Settings) -> float:
        return min(embed(runner, model, "mean", sample, settings)[1] for _ in range(2))

    best = min(candidates, key=seconds)
    return min([best, replace(best, repack=False)], key=seconds)


def time_case(server: Server, runner: Path, model: Path, case: str, arguments: argparse.Namespace) -> bool:
    texts = excerpts(2 * arguments.words // sum(CASES[case]), *CASES[case])
    inputs = [tokens_of(server, text) for text in texts]
    settings = fastest_settings(runner, model, inputs, arguments.threads)
    ours, theirs = [], []
    for _ in range(arguments.rounds):
        start = time.perf_counter()
        with server.call("/v1/embeddings", {"input": texts}) as response:
            answer = response.read()
        ours.append(time.perf_counter() - start)
        outputs, seconds = embed(runner, model, "mean", inputs, settings)
        theirs.append(seconds)
    least = cosines(vectors_of(json.loads(answer)), outputs.reshape(len(texts), -1)).min()
    tokens = sum(map(len, inputs))
    speed, their_speed = (tokens / statistics.median(each) for each in [ours, theirs])
    print(
        f"  {case} of {tokens // len(texts)} tokens: {speed:.0f} tokens/s against {their_speed:.0f}, "
        f"{speed / their_speed:.2f}x; least cosine {least:.5f}; {settings}",
        flush=True,
    )
    return bool(speed >= LEAST_SPEEDUP * their_speed and least >= 0.99)


def speed(arguments: argparse.Namespace) -> bool:
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        runner = compile_runner(arguments.llama_source, arguments.llama_libraries, Path(scratch))
        for repository, quant in product(arguments.models, arguments.quants):
            print(f"{repository}:{quant}")
            pull = [arguments.preheat, "pull", f"{repository}:{quant}"]
            model = Path(subprocess.run(pull, check=True, capture_output=True, text=True).stdout.strip())
            with started(arguments.preheat, "serve", "-m", model, "-t", arguments.threads) as server:
                results += [time_case(server, runner, model, case, arguments) for case in arguments.cases]
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preheat", type=Path, help="the program")
    commands = parser.add_subparsers(required=True)
    command = commands.add_parser("accuracy", help="needs torch and transformers")
    command.add_argument("--quant", default="F16")
    command.set_defaults(run=accuracy)
    command = commands.add_parser("speed", help="needs a build of llama.cpp, and a C compiler")
    add_llama_arguments(command)
    command.add_argument("--models", nargs="+", default=EMBEDDERS[:2], help="repositories with mean pooling")
    command.add_argument("--quants", nargs="+", default=["F16", "Q8_0"])
    command.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    command.add_argument("--words", type=int, default=4000, help="about so many in a request")
    command.add_argument("--rounds", type=int, default=5)
    command.add_argument("--threads", type=int, default=2)
    command.set_defaults(run=speed)
    arguments = parser.parse_args()
    sys.exit(0 if arguments.run(arguments) else 1)


if __name__ == "__main__":
    main()
