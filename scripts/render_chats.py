#!/usr/bin/env python3
"""Print as JSON what transformers makes of some chats with each template in a folder.

Usage: render_chats.py FOLDER    (needs the package transformers)

The chats are written as OpenAI's clients send them. preheat detects each template's
capabilities; here a table gives them by the file's name. tests/data/text/chats.json is the output for
tests/data/text/templates.
"""

import hashlib
import json
import re
import sys
from copy import deepcopy
from importlib import import_module
from pathlib import Path
from typing import Any

Json = dict[str, Any]

# The templates to render: those of the supported families, and those in tests/data.
WANTED = (
    "(?i)deepseek|kimi-k2|mistral|qwen|gpt-oss|glm|minimax-m2|google-gemma-4|granite|meta-llama"
    "|kimi-k3|minimax-m3|hy3|laguna|lfm2|stepfun|nemotron.3|llama4|mimo-v2|ernie|^gemma[34]|smollm2"
    "|^(objects|text-arguments|thinking-field|thinking-part|queue)$"
)
# Each template capability, and a pattern for the names of the templates that have it.
CAPABILITIES = {
    "string arguments": "Distill-Llama|^text-arguments",
    "null content": "Distill|^text-arguments",
    "short ids": "Mistral-Small|Nemo|^thinking-part",
    "tool defaults": "gpt-oss|^thinking-field",
    "typed content": "GLM|Kimi|MiniMax|Mistral-Small|Ministral|Devstral|Qwen3.[5-9]|gemma-4|granite-4"
    "|Hy3|StepFun|MiMo|llama4|gemma[34]|deepseekv4_1|mistral_large|qwen3_vl|Qwen3-VL"
    "|lfm2_(2_5|v3)|LFM2.5-(8B|VL)|^objects|^thinking-part",
    "developer role": "gpt-oss|gemma-?4|DeepSeek-V4|MiniMax-M3|mistral_large_4_v2|^objects",
    "thinking field": "gpt-oss|LFM2.5-8B|^lfm2_2_5$|^thinking-field",
    "thoughts field": "ERNIE",
    "thinking part": "Ministral|^thinking-part",
}

PROPERTIES = {
    "city": {"type": "string", "description": 'Such as "Zürich" <b>'},
    "unit": {"type": "string", "enum": ["C", "F"], "default": "C"},
    "days": {"type": "array", "items": {"type": "integer"}},
    "tags": {"type": "array"},
    "note": {"type": ["string", "null"], "nullable": True},
    "near": {
        "type": "object",
        "properties": {"Lat": {"type": "number", "default": 0.5}},
        "required": ["Lat"],
    },
    "when": {"oneOf": [{"type": "string"}, {"type": "number", "description": "Seconds"}]},
    "exact": {"type": "boolean", "default": False},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
WEATHER = {
    "type": "function",
    "function": {"name": "weather", "description": "Rain & sun", "parameters": SCHEMA},
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ARGUMENTS = (
    '{"city":"Zürich <\\"&\'>\\n","days":[1,2.0,"it\'s"],"near":{"Lat":-0.5,"a":null},'
    '"exact":true,"note":null,"When":1e-7,"big":1e20}'
)


def turn(role: str, content: object, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def call(number: int, name: str, arguments: str) -> Json:
    return {
        "id": f"call_abcdef{number}",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def result(number: int, text: str) -> Json:
    return turn("tool", text, tool_call_id=f"call_abcdef{number}")


def chat(messages: list[Json], tools: tuple[Json, ...] = (), opens: bool = True, **variables: object) -> Json:
    return {"messages": messages, "tools": list(tools), "variables": variables, "opens": opens}


SYSTEM = turn("system", " Be brief.\n")
QUESTION = turn("user", " Is it <wet> in 北京?\n")
ANSWER = turn("assistant", "No. ", reasoning_content="\nLet me see.\n", tool_calls=[])
FIRST = call(1, "weather", ARGUMENTS)
SECOND = call(2, "clock", "")
ROUND = [turn("assistant", None, tool_calls=[FIRST], reasoning_content="Ask."), result(1, '{"mm": 0}')]
BOTH = [
    turn("assistant", "Wait.", tool_calls=[FIRST, SECOND], reasoning_content="Two."),
    result(1, "0"),
    result(2, "é"),
]
PARTS = [{"type": "text", "text": "One"}, {"type": "text", "text": "two"}]
CHATS = [
    chat([QUESTION]),
    chat([SYSTEM, QUESTION], enable_thinking=True, reasoning_effort="high"),
    chat([SYSTEM, QUESTION, ANSWER, QUESTION], enable_thinking=False),
    chat([QUESTION, turn("assistant", "<think>\nHm.\n</think>\n\nNo.", tool_calls=None), QUESTION]),
    chat([QUESTION, ANSWER], opens=False),
    chat([turn("developer", PARTS), turn("user", PARTS)]),
    chat([QUESTION], (WEATHER, CLOCK)),
    chat([SYSTEM, QUESTION, *ROUND], (WEATHER,), enable_thinking=True),
    chat([QUESTION, *ROUND, *ROUND, ANSWER, QUESTION], (WEATHER,)),
    chat([SYSTEM, QUESTION, *BOTH], (WEATHER, CLOCK)),
    chat([SYSTEM, QUESTION, *ROUND, ANSWER, QUESTION], (WEATHER,)),
]
# Words that only one part of a chat has: the system message, each tool, the arguments, a result, a preamble.
PIECES = ["Be brief", "Rain & sun", "clock", "-0.5", "mm", "Wait."]
# How llama-server tells a template to keep past reasoning, which it does by default.
PRESERVE = {
    "preserve_thinking": True,
    "clear_thinking": False,
    "truncate_history_thinking": False,
    "drop_thinking": False,
}


def short(name: str) -> str:
    return "".join(chr(ord("a") + byte % 26) for byte in hashlib.sha256(name.encode()).digest()[:9])


def adapt(given: Json, capabilities: set[str]) -> Json:
    message = {name: value for name, value in deepcopy(given).items() if value}
    role = given["role"]
    content = given["content"] or ""
    calls = message.get("tool_calls", [])
    if isinstance(content, list) and not (role == "user" and "typed content" in capabilities):
        content = "\n".join(part["text"] for part in content)
    if role == "developer" and "developer role" not in capabilities:
        message["role"] = "system"
    for each in calls:
        text = each["function"]["arguments"] or "{}"
        each["function"]["arguments"] = text if "string arguments" in capabilities else json.loads(text)
    for holder, key in [(message, "tool_call_id"), *((each, "id") for each in calls)]:
        if "short ids" in capabilities and key in holder:
            holder[key] = short(holder[key])
    if reasoning := message.get("reasoning_content"):
        for field in ("thinking", "thoughts"):
            if f"{field} field" in capabilities:
                message[field] = message.pop("reasoning_content")
        if "thinking part" in capabilities:
            content = [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]
    message["content"] = None if "null content" in capabilities and calls and not content else content
    return message


def left_out(text: str, given: Json) -> list[str]:
    """Return the pieces of a chat that the text does not show, or shows in the wrong place."""
    sent = json.dumps(given)
    missing = [piece for piece in PIECES if piece in sent and piece not in text]
    return missing + ["Wait."] * (text.find("Wait.") > text.find("-0.5"))


def own_names(name: str, variables: Json) -> Json:
    """Return a chat's settings for reasoning, under the names that this family's template has for them."""
    thinks = variables.get("enable_thinking")
    effort = variables.get("reasoning_effort")
    if name == "Kimi-K3":
        return {"thinking": thinks is not False} | ({"thinking_effort": effort} if effort else {})
    if "Hy3" in name and thinks is not None:
        return {"reasoning_effort": effort or ("high" if thinks else "no_think")}
    return {"thinking_mode": "disabled"} if name == "MiniMax-M3" and thinks is False else {}


def render(path: Path, given: Json) -> Json:
    """Return the rendered text, or the reason why there is none that has the whole chat."""
    source = path.read_text()
    can_reason = re.search(r"</think>|<channel\|>", source)
    variables = PRESERVE | ({"enable_thinking": True} if can_reason else {}) | given["variables"]
    variables |= own_names(path.stem, given["variables"])
    capabilities = {capability for capability, names in CAPABILITIES.items() if re.search(names, path.stem)}
    tools = deepcopy(given["tools"])
    for tool in tools if "tool defaults" in capabilities else []:
        tool["function"].setdefault("description", "")
        tool["function"].setdefault("parameters", {"type": "object", "properties": {}})
    jinja2 = import_module("jinja2")
    try:
        texts, _ = import_module("transformers.utils.chat_template_utils").render_jinja_template(
            [[adapt(message, capabilities) for message in given["messages"]]],
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=given["opens"],
            bos_token="<s>",
            eos_token="</s>",
            **variables,
        )
    except (jinja2.TemplateError, TypeError) as error:
        return {"failure": str(error)}
    missing = left_out(texts[0], given)
    return {"failure": f"it leaves out {missing}"} if missing else {"text": texts[0]}


def main() -> None:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    # The templates in Kimi's GGUF files change a list, which the sandbox forbids.
    vars(import_module("jinja2.sandbox"))["modifies_known_mutable"] = lambda *_: False
    paths = sorted(path for path in Path(sys.argv[1]).glob("*.jinja") if re.search(WANTED, path.stem))
    cases = [json.dumps([path.name, [render(path, each) for each in CHATS]]) for path in paths]
    print(f"[{json.dumps(CHATS)}, [", ",\n".join(cases), "]]", sep="\n")


if __name__ == "__main__":
    main()
