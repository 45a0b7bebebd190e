#!/usr/bin/env python3
"""Records what each family's real chat template writes, under Jinja2, for an assistant's turn.

    scripts/record_replies.py path/to/llama.cpp/models/templates

docs/templates.md says where to find the templates that llama.cpp's folder lacks.
It needs `jinja2`, and writes tests/data/replies.json, from which the parsers must get the messages back.
"""

import importlib
import json
import os.path
import re
import sys
from pathlib import Path
from typing import Any

jinja2 = importlib.import_module("jinja2")

FORMATS = {
    "Qwen-Qwen3-0.6B": "Hermes",
    "Qwen-Qwen2.5-7B-Instruct": "Hermes",
    "ibm-granite-granite-4.0": "Hermes",
    "Qwen3-Coder": "Qwen XML",
    "Qwen3.5-4B": "Qwen XML",
    "ibm-granite-granite-3.3-2B-Instruct": "Granite 3.3",
    "meta-llama-Llama-3.1-8B-Instruct": "Llama 3",
    "meta-llama-Llama-3.3-70B-Instruct": "Llama 3",
    "mistralai-Mistral-Nemo-Instruct-2407": "Mistral list",
    "Mistral-Small-3.2-24B-Instruct-2506": "Mistral",
    "mistralai-Ministral-3-14B-Reasoning-2512": "Mistral",
    "unsloth-mistral-Devstral-Small-2507": "Mistral",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "DeepSeek V3",
    "deepseek-ai-DeepSeek-V3.1": "DeepSeek V3.1",
    "deepseek-ai-DeepSeek-V3.2": "DeepSeek V3.2",
    "deepseek-ai-DeepSeek-V4": "DeepSeek V4",
    "moonshotai-Kimi-K2": "Kimi K2",
    "Kimi-K2-Thinking": "Kimi K2",
    "GLM-4.6": "GLM 4.5",
    "GLM-4.7-Flash": "GLM 4.7",
    "MiniMax-M2": "MiniMax-M2",
    "openai-gpt-oss-120b": "gpt-oss",
    "google-gemma-4-31B-it": "Gemma 4",
    "GigaChat3-10B-A1.8B": "GigaChat 3",
    "GigaChat3.1-10B-A1.8B": "GigaChat 3.1",
    "Apriel-1.6-15b-Thinker-fixed": "Apriel",
    "fireworks-ai-llama-3-firefunction-v2": "FireFunction",
    "meetkai-functionary-medium-v3.1": "Functionary 3.1",
    "openbmb-MiniCPM5-1B": "MiniCPM5",
    "Kimi-K3": "Kimi K3",
    "MiniMax-M3": "MiniMax-M3",
    "tencent-Hy3": "Hy3",
    "poolside-Laguna-XS.2": "Laguna XS.2",
    "poolside-Laguna-S-2.1": "GLM 4.7",
    "StepFun3.5-Flash": "Qwen XML",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "Qwen XML",
    "deepseekv4_1_flash_1017": "DeepSeek V4.1",
    "gemma4_v5": "Gemma 4",
    "lfm2_2_5_v5": "LFM2",
    "mistral_large_4_v2": "Mistral",
    "qwen3_vl": "Hermes",
    "llama4": "Llama 4",
    "MiMo-V2.5": "MiMo V2",
    "ERNIE-4.5-21B-A3B-Thinking": "ERNIE 4.5",
}
END_TOKENS = [
    *("</s>", "<|im_end|>", "<|end_of_text|>", "<|eot_id|>", "<｜end▁of▁sentence｜>", "[e~["),
    *("<|call|>", "<|return|>", "<turn|>", "<|tool_response>", "<|eom_id|>", "<|eot|>"),
    *("<|end_of_msg|>", "<｜hy_eos:opensource｜>", "</assistant>"),
]
QUESTION = "Save it."
REASONING = "Is 1 < 2?\n\nYes: 🦀."
CONTENT = "I will <b>save</b> it & go."
PROPERTIES: dict[str, dict[str, Any]] = {
    "line": {"type": "integer"},
    "options": {"type": "object", "properties": {"depth": {"type": "number"}, "why": {"type": "string"}}},
    "path": {"type": "string"},
    "sync": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "text": {"type": "string"},
}
ARGUMENTS = [
    {
        "line": -3,
        "options": {"depth": 1.5, "why": "a, b}"},
        "path": "007",
        "sync": True,
        "tags": ["é", "x]"],
        "text": '\n  if a < b && c: "\\n" &amp; </tool_call> </parameter> </arg_value> </think>\n\n',
    },
    {"path": "true", "text": ""},
]
PARAMETERS = {
    "type": "object",
    "properties": {key: {**schema, "description": key} for key, schema in PROPERTIES.items()},
    "required": ["path"],
}
TOOL = {"type": "function", "function": {"name": "write", "description": "Writes.", "parameters": PARAMETERS}}


def refuse(message: str) -> None:
    raise jinja2.TemplateError(message)


def turn(name: str, arguments: list[Any]) -> dict[str, Any]:
    """An assistant's message, in the shape that this template wants."""
    message: dict[str, Any] = {"role": "assistant", "content": CONTENT}
    message |= {"reasoning_content": REASONING, "thinking": REASONING, "thoughts": REASONING}
    if "Ministral" in name:
        message["content"] = [{"type": "thinking", "thinking": REASONING}, {"type": "text", "text": CONTENT}]
    if arguments:
        if "gpt-oss" in name:
            message["content"] = ""
        functions = [{"name": "write", "arguments": each} for each in arguments]
        message["tool_calls"] = [{"id": "abcdefghi", "type": "function", "function": f} for f in functions]
    return message


def record(folder: Path, name: str, count: int) -> dict[str, Any]:
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.add_extension("jinja2.ext.loopcontrols")
    environment.filters["tojson"] = lambda value, **more: json.dumps(value, **{"ensure_ascii": False, **more})
    # A `generation` block of transformers is only a scope.
    source = re.sub(r"(\{%-? (?:end)?)generation\b", r"\1with", (folder / f"{name}.jinja").read_text())
    template = environment.from_string(source)

    def render(turns: list[dict[str, Any]]) -> str:
        text = template.render(
            messages=[{"role": "user", "content": QUESTION}, *turns],
            tools=[TOOL],
            functions=json.dumps([TOOL]),
            datetime="2025-01-01",
            add_generation_prompt=not turns,
            enable_thinking=True,
            **({"reasoning_effort": "high"} if "Hy3" in name else {}),
            bos_token="<s>",
            eos_token="</s>",
            raise_exception=refuse,
            strftime_now=lambda _: "2025-01-01",
        )
        return str(text.split(QUESTION)[1])

    # These write one call a turn, and Granite 3 writes none.
    limits = {"Llama 3": 1, "gpt-oss": 1, "GigaChat 3": 1, "GigaChat 3.1": 1, "Granite 3.3": 0}
    most = limits.get(FORMATS[name], count)
    arguments = ARGUMENTS[: min(count, most)]
    prompt = render([])
    whole = render([turn(name, arguments)])
    if not whole.startswith(prompt):
        # R1's prompt opens a block of reasoning that its history leaves out.
        start = os.path.commonprefix([prompt, whole]).removesuffix("<")
        if "Apriel" in name:
            # Its history has the reasoning, and leaves out only the sentence that opens it.
            whole = prompt + whole[len(start) :]
        else:
            prompt = start
    text = re.split("|".join(map(re.escape, END_TOKENS)), whole[len(prompt) :])[0]
    return {
        "template": name,
        "format": FORMATS[name],
        "prompt": prompt,
        "text": text,
        "reasoning": REASONING if REASONING in text else "",
        "content": CONTENT if CONTENT in text else "",
        "arguments": arguments,
    }


def main() -> None:
    samples = [record(Path(sys.argv[1]), name, count) for name in FORMATS for count in (0, 2)]
    lines = ",\n".join(dict.fromkeys(json.dumps(sample, ensure_ascii=False) for sample in samples))
    path = Path(__file__).parent.parent / "tests/data/replies.json"
    path.write_text(f'{{"tool": {json.dumps(TOOL)}, "samples": [\n{lines}\n]}}\n')


if __name__ == "__main__":
    main()
