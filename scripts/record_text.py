#!/usr/bin/env python3
"""Record in tests/data/text what llama.cpp and the makers' libraries make of the text tests' inputs.

Usage: record_text.py PATH/TO/llama-tokenize    (needs gguf, mistral-common and transformers)

The small vocabularies are trained on their sample without cutting it into words. Their merges
therefore cross word boundaries, so that a wrong cut shows in the ids.
"""

import ctypes
import json
import subprocess
import sys
import tempfile
from collections import Counter
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

from maker_tokenizers import PIPELINES, build, read_vocabulary, with_tiktoken

DATA = Path(__file__).resolve().parent.parent / "tests/data/text"

SAMPLE = (
    "Hello, world! It's 2024; they'LL pay $1234567.89 for I'M we'Ve o'clock 'tis.\n\n"
    "fn parseHTTPRequest(x_1: &str) -> u8 {\r\n\treturn a/b;//\n/ }  \n   \n    #include <a.h>\n"
    "naïve ÉcoleÉté cafe\u0301s Привет МИР ½²٣٤٥٦ 中文abc漢字，かなカナ。한국어 नमस्ते สวัสดี\n"
    "🦀🦀 👩\u200d🚀 a\u00a0\u00a0b\u3000\u3000c “d” ~+^`|x \x01\x7f aaaaaaaaa =======\n\n\n"
    "<s>one</s> two<|im_end|>\n<think>three<<think>> <ab<abcdef> 12  3   "
)
# Marks, letter case beyond ASCII, rare Han, wide spaces, text that NFC changes, numbers and line breaks.
MAKERS_SAMPLE = (
    "Hello, they'LL pay 1234567 for it'\u017f I'M o'clock parseHTTPRequest a/b;//\n/ x  \n\n  y\n"
    "नमस्ते दुनिया \u0958लम สวัสดีครับ مَرْحَبًا שָׁלוֹם தமிழ் Tiếng Vie\u0323\u0302t cafe\u0301's \u0301a\n"
    "ÉcoleÉté приветМИРмир ΑθήναΩ \u01c5ab a\u02b0B \u212b\u2126 \u1112\u1161\u11ab 한국어 \uf900 ½²٣٤٥٦\n"
    "中文abc漢字，人々〇\U00030000a\u2e80かなカナ。ㄅㄆ\u3000\u3000c!\u3000!\u2003\u2003中 "
    "“d”… 👩\u200d🚀 ❤\ufe0f 1\ufe0f\u20e3  "
    "12345 123456:\r\n\r\n \n\tz;\r\r\n \rw "
)
TEKKEN_TEXTS = [
    "नमस्ते, आप कैसे हैं? आज मौसम बहुत अच्छा है।",
    "สวัสดีครับ วันนี้อากาศดีมาก",
    "مَرْحَبًا வணக்கம் Tie\u0302\u0301ng Việt приветМир",
]
# Those that are recorded from llama.cpp. The others are recorded only from their makers' pipelines.
PRE_TOKENIZERS = (
    "default gpt-2 granite-docling refact starcoder smollm llama-bpe llama3 llama-v3 dbrx smaug-bpe "
    "deepseek-v3 joyai-llm phi-2 gigachat stablelm2 hunyuan solar-open grok-2 megrez "
    "hunyuan-dense falcon3 midm-2.0 minerva-7b trillion mellum kormo seed-coder viking lfm2"
)
NORMAL = 1
UNKNOWN = 2
CONTROL = 3
USER_DEFINED = 4
BYTE = 6
SPECIAL = {
    "<unk>": UNKNOWN,
    "<s>": CONTROL,
    "</s>": CONTROL,
    "<|im_end|>": NORMAL,  # as some converters wrongly have it
    "<think>": USER_DEFINED,
    "<ab<a": USER_DEFINED,  # overlaps the next, which is longer
    "<abcdef>": USER_DEFINED,
}
UNREACHABLE = ["Hello", "\n\n\n"]  # tokens that no merge makes

CHAT = [
    {"role": "system", "content": " Be <brief> & kind.\n"},
    {"role": "user", "content": 'Say "é🦀"\t\x7f'},
    {"role": "assistant", "content": "<think>hm</think>\nNo."},
]
TEMPLATES = [
    (
        "{{ bos_token }}\n  {% for m in messages %}\n\t{{ m.role }}: {{ m['content'] | trim }}"
        "{{ eos_token }}\n  {% endfor %}\n{% if add_generation_prompt %}go{% endif %}\nend\n"
    ),
    "a\r\n{% if true %}\r\nb\r{% endif %}\r\n{{ 'c\\r\\n' }}",
    "a {%- generation -%} b {% endgeneration %}\n{%generation%}c{%+ endgeneration %} generation %}",
    "{{ messages | tojson }} {{ messages[1] | tojson(ensure_ascii=true, sort_keys=true) }}",
    "{{ {'b': [1, [], {}], 2: none, 'a': true} | tojson(indent=2) }}",
    "{{ {'a': [1.0, 0.1, 1e16, 1.5e-7]} | tojson(separators=(',', ':'), indent=none) }}",
    "{% for x in [none, 'a', [], {}, 1, missing] %}{{ x is iterable }} {{ x is sequence }},{% endfor %}",
    "{{ tools is defined }} {{ tools }} {{ documents is none }} {{ messages[0].name is defined }}",
    "{{ messages[-1].content.split('</think>')[-1].lstrip('\\n') }} {{ messages[0].get('x', 1) }}",
    (
        "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% if m.role == 'system' %}"
        "{% break %}{% endif %}{% set ns.n = ns.n + 1 %}{% endfor %}{{ ns.n }} {{ ['a', 1, none] }}"
    ),
    "{{ strftime_now('%Y-%m-%d') | length }}",
    "{{ 0.00001 }} {{ 1e16 | string }} {{ 2.0 }} {{ true is number }} {{ '1' is number }}",
]
NAMES = (
    "chatml chatglm4 deepseek deepseek2 deepseek3 gemma glmedge gpt-oss granite granite-4.0 granite-4.1 "
    "kimi-k2 llama3 mistral-v1 mistral-v3 mistral-v3-tekken mistral-v7 mistral-v7-tekken"
)
NAMED_CHAT = [
    {"role": role, "content": f" \v{index}\u00a0\n"}
    for index, role in enumerate(
        ["system", "user", "assistant", "system", "user", "assistant", "tool", "user"]
    )
]


def train(symbols: list[str]) -> list[tuple[str, str]]:
    """Merge the most frequent pair, as long as a short token comes of it."""
    merges: list[tuple[str, str]] = []
    while counts := Counter(pair for pair in pairwise(symbols) if len("".join(pair)) <= 7):
        best = counts.most_common(1)[0][0]
        merges.append(best)
        joined: list[str] = []
        for symbol in symbols:
            if joined and (joined[-1], symbol) == best:
                joined[-1] += symbol
            else:
                joined.append(symbol)
        symbols = joined
    return merges


def write_vocabulary(path: Path, model: str, pre: str = "default", sample: str = SAMPLE) -> None:
    if model == "gpt2":
        alphabet = import_module("transformers.convert_slow_tokenizer").bytes_to_unicode()
        text = [alphabet[byte] for byte in sample.encode()]
        types = SPECIAL | dict.fromkeys(alphabet.values(), NORMAL)
    else:
        text = [character for character in sample.replace(" ", "▁") if character not in "🦀ส"]
        types = SPECIAL | {f"<0x{byte:02X}>": BYTE for byte in range(256)}
    # Last come any two neighbouring characters, so that fewer cuts go unnoticed.
    merges = list(dict.fromkeys([*train(text), *pairwise(text)]))
    for token in [*text, *map("".join, merges), *UNREACHABLE]:
        types.setdefault(token, NORMAL)

    writer = import_module("gguf").GGUFWriter(path, "llama")
    writer.add_tokenizer_model(model)
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(list(types))
    writer.add_token_types(list(types.values()))
    if model != "gpt2":
        writer.add_token_scores([-float(index // 8) for index in range(len(types))])  # with ties
    writer.add_token_merges([" ".join(pair) for pair in merges if "".join(pair) not in UNREACHABLE])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    finish(writer)


def finish(writer: Any) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()


def record_ids(program: str) -> list[dict[str, Any]]:
    """One case for each distinct result, with the pre-tokenizers that give it."""
    runs = [("gpt2", pre, True) for pre in PRE_TOKENIZERS.split()]
    runs += [("gpt2", "gpt-2", False), ("llama", "default", True), ("gemma4", "default", True)]
    cases: dict[bytes, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vocabulary.gguf"
        for model, pre, parse in runs:
            write_vocabulary(path, model, pre)
            command = [program, "-m", str(path), "--stdin", "--ids", "--no-escape"]
            command += [] if parse else ["--no-parse-special"]
            ids = subprocess.run(command, input=SAMPLE.encode(), capture_output=True, check=True).stdout
            case = {"model": model, "names": [], "parse": parse, "ids": json.loads(ids)}
            cases.setdefault(ids, case)["names"].append(pre)
    return list(cases.values())


def record_makers() -> list[tuple[str, list[int]]]:
    path = DATA / "scripts.gguf"
    write_vocabulary(path, "gpt2", sample=MAKERS_SAMPLE)
    ids = {name: build(pipeline, path).encode(MAKERS_SAMPLE).ids for name, pipeline in PIPELINES.items()}
    alphabet = import_module("transformers.convert_slow_tokenizer").bytes_to_unicode()
    byte_of = {character: byte for byte, character in alphabet.items()}
    tokens, _ = read_vocabulary(path)
    ordinary = (text for text in tokens if text not in SPECIAL and set(text) <= byte_of.keys())
    ranks = {bytes(byte_of[character] for character in text): tokens[text] for text in ordinary}
    ids["kimi-k2"] = with_tiktoken(PIPELINES["kimi-k2"], ranks)(MAKERS_SAMPLE)
    return list(ids.items())


def record_tekken() -> list[list[int]]:
    """Tekken's own tokens for some texts. The file keeps only the tokens that occur in them."""
    tekken = import_module("mistral_common.tokens.tokenizers.mistral").MistralTokenizer.v3(is_tekken=True)
    tokenizer = tekken.instruct_tokenizer.tokenizer
    alphabet = import_module("transformers.convert_slow_tokenizer").bytes_to_unicode()
    all_text = "\n".join(TEKKEN_TEXTS).encode()
    pieces = map(tokenizer.id_to_byte_piece, range(tokenizer.num_special_tokens, tokenizer.n_words))
    kept = {piece: index for index, piece in enumerate(piece for piece in pieces if piece in all_text)}
    texts = {piece: "".join(alphabet[byte] for byte in piece) for piece in kept}
    merges: list[str] = []
    for piece in kept:
        halves = [(piece[:cut], piece[cut:]) for cut in range(1, len(piece))]
        pairs = sorted((kept[a], kept[b], a, b) for a, b in halves if a in kept and b in kept)
        merges += [f"{texts[a]} {texts[b]}" for _, _, a, b in pairs]

    writer = import_module("gguf").GGUFWriter(DATA / "tekken.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("tekken")
    writer.add_token_list(list(texts.values()))
    writer.add_token_merges(merges)
    finish(writer)
    encoded = (tokenizer.encode(text, bos=False, eos=False) for text in TEKKEN_TEXTS)
    return [[kept[tokenizer.id_to_byte_piece(token)] for token in ids] for ids in encoded]


def render(template: str) -> str:
    module = import_module("transformers.utils.chat_template_utils")
    texts, _ = module.render_jinja_template(
        [CHAT], chat_template=template, add_generation_prompt=True, bos_token="<s>", eos_token="</s>"
    )
    return str(texts[0])


def render_named(library: Path, name: str, add_generation_prompt: bool) -> str:
    """Calls llama.cpp's built-in format. A message there is two pointers to text."""
    texts = [text.encode() for message in NAMED_CHAT for text in message.values()]
    messages = (ctypes.c_char_p * len(texts))(*texts)
    out = ctypes.create_string_buffer(4096)
    length = ctypes.CDLL(str(library)).llama_chat_apply_template(
        name.encode(), messages, ctypes.c_size_t(len(NAMED_CHAT)), add_generation_prompt, out, len(out)
    )
    return out.raw[:length].decode()


def save(name: str, inputs: object, cases: list[Any]) -> None:
    lines = ",\n".join(json.dumps(case, separators=(",", ":")) for case in cases)
    (DATA / name).write_text(f"[{json.dumps(inputs)}, [\n{lines}\n]]\n")


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write_vocabulary(DATA / "bytes.gguf", "gpt2", "gpt-2")
    write_vocabulary(DATA / "characters.gguf", "llama")
    save("ids.json", SAMPLE, record_ids(sys.argv[1]))
    save("makers.json", MAKERS_SAMPLE, record_makers())
    save("tekken.json", TEKKEN_TEXTS, record_tekken())
    save("templates.json", CHAT, [(template, render(template)) for template in TEMPLATES])
    library = Path(sys.argv[1]).with_name("libllama.so")
    named = [(name, [render_named(library, name, add) for add in (False, True)]) for name in NAMES.split()]
    save("named.json", NAMED_CHAT, named)


if __name__ == "__main__":
    main()
