#!/usr/bin/env python3
"""Compare preheat's token ids with those of the models' makers, on real vocabularies.

Usage: compare_makers.py PATH/TO/preheat PATH/TO/llama.cpp TEXT_FILE [NAME=FILE]...

It needs the packages mistral-common, sentencepiece, tiktoken and transformers. The text is compared
as it is and decomposed (NFD), together with short runs from many scripts. Mistral's vocabularies
come with its package, and others with llama.cpp. Each NAME=FILE adds a tokenizer.json, or a file of
tiktoken's ranks, as the pre-tokenizer NAME.
"""

import base64
import json
import re
import shutil
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from compare_tokens import corpus
from maker_tokenizers import PIPELINES, build, read_vocabulary, with_tiktoken
from record_text import MAKERS_SAMPLE, USER_DEFINED, finish

# A name for the report, a GGUF file, and the maker's way from a text to its ids.
Case = tuple[str, Path, Callable[[str], list[int]]]


def write(path: Path, pre: str, tokens: list[Any], merges: list[str]) -> Path:
    writer = import_module("gguf").GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    finish(writer)
    return path


def ids_of(tokenizer: Any) -> Callable[[str], list[int]]:
    return lambda text: list(tokenizer.encode(text, add_special_tokens=False).ids)


def from_json(path: Path, pre: str, tokenizer: Any) -> Path:
    """Converts a tokenizer.json as llama.cpp does, but for its added tokens."""
    model = json.loads(tokenizer.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    return write(path, pre, tokens, [" ".join(pair) for pair in model["merges"]])


def mistral_cases(folder: Path) -> Iterator[Case]:
    """Each vocabulary as llama.cpp converts Mistral's format, and Tekken also through a tokenizer.json."""
    gguf = import_module("gguf")
    data = Path(import_module("mistral_common").__path__[0]) / "data"
    path = folder / "vocabulary.gguf"
    for source, name in [
        ("tekken_240718.json", "tekken.json"),
        ("tekken_240911.json", "tekken.json"),
        ("tokenizer.model.v1", "tokenizer.model.v1"),
        ("mistral_instruct_tokenizer_240323.model.v3", "tokenizer.model.v3"),
    ]:
        (folder / source).mkdir()
        shutil.copy(data / source, folder / source / name)
        vocabulary = gguf.vocab.MistralVocab(folder / source)

        def encode(text: str, tokenizer: Any = vocabulary.tokenizer) -> list[int]:
            return list(tokenizer.encode(text, bos=False, eos=False))

        tokens, scores, types = zip(*vocabulary.all_tokens(), strict=True)
        writer = gguf.GGUFWriter(path, "llama")
        writer.add_tokenizer_model(vocabulary.gguf_tokenizer_model)
        writer.add_token_list(tokens)
        writer.add_token_scores(list(map(float, scores)))
        writer.add_token_types(types)
        if name == "tekken.json":
            writer.add_tokenizer_pre("tekken")
            writer.add_token_merges(vocabulary.extract_vocab_merges_from_model())
        finish(writer)
        yield source, path, encode
        if name == "tekken.json":
            converter = import_module("transformers.integrations.mistral")
            converted = converter.convert_tekken_tokenizer(str(data / source)).backend_tokenizer
            yield f"{source} through transformers", from_json(path, "pixtral", converted), encode


def shipped_case(path: Path, tokenizer: Any) -> Case:
    """Gives the tokenizer the file's added tokens, which are matched before anything else is done."""
    fields = import_module("gguf").GGUFReader(path).fields
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    tokenizer.add_tokens([text for text, kind in zip(tokens, types, strict=True) if kind == USER_DEFINED])
    return path.name, path, ids_of(tokenizer)


def shipped_cases(models: Path) -> Iterator[Case]:
    for name in ["llama-bpe", "qwen2", "deepseek-llm", "deepseek-coder", "refact", "command-r"]:
        path = models / f"ggml-vocab-{name}.gguf"
        yield shipped_case(path, build(PIPELINES[name], path))
    path = models / "ggml-vocab-gemma-4.gguf"
    gemma = import_module("transformers").GemmaTokenizer(*read_vocabulary(path))
    yield shipped_case(path, gemma.backend_tokenizer)


def given_case(folder: Path, pre: str, source: Path) -> Case:
    path = folder / "vocabulary.gguf"
    if source.suffix == ".json":
        tokenizer = import_module("tokenizers").Tokenizer.from_file(str(source))
        return f"{source} as {pre}", from_json(path, pre, tokenizer), ids_of(tokenizer)
    lines = map(str.split, source.read_text().splitlines())
    ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
    alphabet = import_module("transformers.convert_slow_tokenizer").bytes_to_unicode()
    texts = {token: "".join(alphabet[byte] for byte in token) for token in ranks}
    # As in the tokenizer.json that transformers makes of ranks, any two halves of a token are a merge.
    merges: list[str] = []
    for token in ranks:
        halves = [(token[:cut], token[cut:]) for cut in range(1, len(token))]
        pairs = sorted((ranks[a], ranks[b], a, b) for a, b in halves if a in ranks and b in ranks)
        merges += [f"{texts[a]} {texts[b]}" for _, _, a, b in pairs]
    write(path, pre, list(texts.values()), merges)
    return f"{source} as {pre}", path, with_tiktoken(PIPELINES[pre], ranks)


def cases(folder: Path, llama_cpp: Path, given: list[str]) -> Iterator[Case]:
    """The cases share one file, so each is made only when the last is done."""
    yield from mistral_cases(folder)
    yield from shipped_cases(llama_cpp / "models")
    for argument in given:
        pre, _, source = argument.partition("=")
        yield given_case(folder, pre, Path(source))


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    llama_cpp = Path(sys.argv[2])
    sys.path.insert(0, str(llama_cpp / "gguf-py"))
    prose = Path(sys.argv[3]).read_text()
    text = prose + unicodedata.normalize("NFD", prose) + MAKERS_SAMPLE + corpus()
    # The makers' libraries differ among themselves on when the text of a special token is that token.
    text = re.sub(r"<(?=[^\s<>]*>)|\[(?=[^\s\[\]]*\])", "(", text)
    all_equal = True
    with tempfile.TemporaryDirectory() as name:
        text_path = Path(name) / "text.txt"
        text_path.write_bytes(text.encode())
        for label, path, encode in cases(Path(name), llama_cpp, sys.argv[4:]):
            command = [sys.argv[1], "tokenize", "--no-parse-special", "-m", str(path), "-f", str(text_path)]
            found = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
            wanted = encode(text)
            all_equal &= found == wanted
            differences = (at for at, (a, b) in enumerate(zip(found, wanted, strict=False)) if a != b)
            at = next(differences, min(len(found), len(wanted)))
            verdict = (
                "equal" if found == wanted else f"{found[at : at + 5]} at {at}, not {wanted[at : at + 5]}"
            )
            print(f"{label}: {len(wanted)} ids, {verdict}", flush=True)
    sys.exit(0 if all_equal else 1)


if __name__ == "__main__":
    main()
