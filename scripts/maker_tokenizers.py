"""The normalizers and patterns of the models' makers, run by Hugging Face's tokenizers or by tiktoken.

Each is written as in the maker's tokenizer.json or tiktoken set-up, and not as preheat writes it.
Those of deepseek-llm, deepseek-coder, lfm2, minicpm5, tekken-num3 and youtu are as llama.cpp's source
gives them.
"""

import unicodedata
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
PREFIX = r"[^\r\n\p{L}\p{N}]?"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def cased(suffix: str, without: str = "") -> str:
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}" + without + "]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}" + without + "]"
    return f"{PREFIX}{upper}*{lower}+{suffix}|{PREFIX}{upper}+{lower}*{suffix}"


LLAMA3 = CONTRACTION + "|" + PREFIX + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN2 = CONTRACTION + "|" + PREFIX + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
QWEN35 = CONTRACTION + "|" + PREFIX + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + SPACES
TEKKEN = cased("") + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
TEKKEN_NUM3 = TEKKEN.replace(r"|\p{N}|", r"|\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}|")
O200K = cased(CONTRACTION + "?") + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
KIMI = (
    r"[\p{Han}]+|"
    + cased(CONTRACTION + "?", r"&&[^\p{Han}]")
    + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    + SPACES
)
YOUTU = [
    "[가-힣ㄱ-ㆎ]+|[！…“”‘’—：；，、-〿︰-﹏]+|[ㄅ-ㄯ]+|[一-龥\u3040-ゟ゠-ヿ]+",
    O200K.replace("{1,3}", ""),
]
DEEPSEEK_CJK = "[一-龥\u0800-一가-\ud7ff]+"
DEEPSEEK_CASED = (
    "A-Za-zµÀ-ÖØ-öø-ƺƼ-ƿǄ-ʓʕ-ʯͰ-ͳͶͷͻ-ͽͿΆΈ-ΊΌΎ-ΡΣ-ϵϷ-ҁҊ-ԯ\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8"
    "-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d"
    "\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc"
    "\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139"
    "\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3"
    "\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13"
    "-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb"
    "\U00010c80-\U00010cb2\U00010cc0-\U00010cf2\U000118a0-\U000118df\U0001e900-\U0001e943"
)
DEEPSEEK_LLM = [
    r"[\r\n]",
    rf"\s?[{DEEPSEEK_CASED}]+",
    "\\s?[!-/:-~！-／：-～‘-‟\u3000-。]+",
    r"\s+$",
    DEEPSEEK_CJK,
    r"\p{N}+",
]
DEEPSEEK_CODER = [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"]
DEEPSEEK_V3 = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+|"""
    r" ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
]


class Pipeline(NamedTuple):
    patterns: list[str]
    nfc: bool = False
    ignore_merges: bool = False
    # A pattern that splits first, and whose matches are merged with the text after them.
    starts: str = ""


# By the names that tokenizer.ggml.pre gives them.
PIPELINES = {
    name: pipeline
    for names, pipeline in {
        "llama-bpe llama3 llama-v3 glm4 glm5 chatglm-bpe lfm2": Pipeline([LLAMA3], ignore_merges=True),
        "minicpm5": Pipeline([r"\p{N}{1,3}", LLAMA3.replace("{1,3}", "+")], ignore_merges=True),
        "qwen2 deepseek-r1-qwen": Pipeline([QWEN2], nfc=True),
        "qwen35": Pipeline([QWEN35], nfc=True),
        "tekken pixtral": Pipeline([TEKKEN], ignore_merges=True),
        "tekken-num3": Pipeline([TEKKEN_NUM3], ignore_merges=True),
        "laguna": Pipeline([QWEN2], starts=r"(?:\r?\n)+(?!\r?\n)"),
        "gpt-4o llama4": Pipeline([O200K], ignore_merges=True),
        "minimax-m2": Pipeline([O200K], nfc=True),
        "kanana2": Pipeline([O200K]),
        "kimi-k2": Pipeline([KIMI], ignore_merges=True),
        "youtu": Pipeline(YOUTU, ignore_merges=True),
        "deepseek-llm": Pipeline(DEEPSEEK_LLM),
        "deepseek-coder": Pipeline(DEEPSEEK_CODER),
        "deepseek-v3": Pipeline(DEEPSEEK_V3),
        "refact": Pipeline([r"\p{N}", GPT2]),
        "command-r": Pipeline([r"\p{N}", GPT2], nfc=True),
        "olmo mpt": Pipeline([GPT2], nfc=True),
    }.items()
    for name in names.split()
}


def read_vocabulary(path: Path) -> tuple[dict[str, int], list[tuple[str, ...]]]:
    """The tokens and the merges of a GGUF file."""
    fields = import_module("gguf").GGUFReader(path).fields
    tokens = {text: index for index, text in enumerate(fields["tokenizer.ggml.tokens"].contents())}
    return tokens, [tuple(merge.split(" ")) for merge in fields["tokenizer.ggml.merges"].contents()]


def build(pipeline: Pipeline, vocabulary: Path) -> Any:
    """A tokenizer that runs this pipeline on a GGUF file's vocabulary. It knows no special tokens."""
    library = import_module("tokenizers")
    steps = library.pre_tokenizers
    model = library.models.BPE(*read_vocabulary(vocabulary), ignore_merges=pipeline.ignore_merges)
    tokenizer = library.Tokenizer(model)
    if pipeline.nfc:
        tokenizer.normalizer = library.normalizers.NFC()
    splits = [steps.Split(library.Regex(pattern), "isolated") for pattern in pipeline.patterns]
    if pipeline.starts:
        splits.insert(0, steps.Split(library.Regex(pipeline.starts), "merged_with_next"))
    tokenizer.pre_tokenizer = steps.Sequence(
        [*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    return tokenizer


def with_tiktoken(pipeline: Pipeline, ranks: dict[bytes, int]) -> Callable[[str], list[int]]:
    """The way from a text to its ids for a maker who ships ranks, and no merges."""
    encoding = import_module("tiktoken").Encoding(
        "maker", pat_str=pipeline.patterns[0], mergeable_ranks=ranks, special_tokens={}
    )
    return lambda text: list(encoding.encode(unicodedata.normalize("NFC", text) if pipeline.nfc else text))
