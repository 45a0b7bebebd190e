#!/usr/bin/env python3
"""OpenAI's and Anthropic's own clients against Granite. The arguments are the server's command line."""

import json
import sys
import warnings
from pathlib import Path

import anthropic
import openai
from pydantic import BaseModel

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
from serving import started

KEY = "a-key"
CAPITAL = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
PERSON = [{"role": "user", "content": "Ada is 36 years old. Give her name and her age as JSON."}]
TOOL = {"name": "get_weather", "description": "Get the current weather in a city"}
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
RESULT = '{"temperature_celsius": 17, "sky": "cloudy"}'


class Person(BaseModel):
    name: str
    age: int


def expect_error(kind: type[Exception], call: object) -> None:
    try:
        call()
    except kind:
        return
    raise AssertionError(f"no {kind.__name__}")


def check_openai(client: openai.OpenAI) -> None:
    model = client.models.list().data[0].id
    chat = client.chat.completions
    usual = {"model": model, "max_tokens": 60}
    whole = chat.create(messages=CAPITAL, logprobs=True, top_logprobs=2, **usual).choices[0]
    assert "Paris" in whole.message.content and whole.finish_reason == "stop", whole
    assert "".join(token.token for token in whole.logprobs.content) == whole.message.content, whole

    *chunks, last = chat.create(
        messages=CAPITAL, stream=True, stream_options={"include_usage": True}, **usual
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.message.content, chunks
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1, last

    tools = [{"type": "function", "function": TOOL | {"parameters": PARAMETERS}}]
    with chat.stream(messages=WEATHER, tools=tools, **usual) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls", choice
    (call,) = choice.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"}), (
        call
    )
    # Left to itself, Granite writes the name last, so only a required call comes in pieces.
    with chat.stream(messages=WEATHER, tools=tools, tool_choice="required", **usual) as stream:
        assert sum(event.type == "tool_calls.function.arguments.delta" for event in stream) > 1
        (joined,) = stream.get_final_completion().choices[0].message.tool_calls
    assert json.loads(joined.function.arguments) == {"city": "Paris"}, joined
    history = [*WEATHER, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = chat.create(messages=history, tools=tools, **usual).choices[0].message
    assert "17" in answer.content, answer

    person = chat.parse(messages=PERSON, response_format=Person, **usual).choices[0].message.parsed
    assert person == Person(name="Ada", age=36), person
    text = client.completions.create(prompt="1, 2, 3, 4,", stop=", 8", **usual).choices[0].text
    assert text == " 5, 6, 7", text
    with chat.stream(messages=CAPITAL, n=2, **usual) as stream:
        choices = stream.get_final_completion().choices
    assert ["Paris" in choice.message.content for choice in choices] == [True, True], choices

    # This is how lm-evaluation-harness compares two endings.
    prompts = [f"The capital of France is {city}" for city in ("Paris", "Rome")]
    scored = client.completions.create(
        model=model, prompt=prompts, echo=True, logprobs=1, max_tokens=0
    ).choices
    right, wrong = (sum(choice.logprobs.token_logprobs[1:]) for choice in scored)
    assert [choice.text for choice in scored] == prompts and right > wrong, scored
    expect_error(openai.BadRequestError, lambda: chat.create(messages=CAPITAL, modalities=["audio"], **usual))
    expect_error(openai.AuthenticationError, client.with_options(api_key="another").models.list)


def check_anthropic(client: anthropic.Anthropic) -> None:
    messages = client.messages
    usual = {"model": "granite", "max_tokens": 60}
    whole = messages.create(messages=CAPITAL, system="Be brief.", **usual)
    assert "Paris" in whole.content[0].text and whole.stop_reason == "end_turn", whole
    with messages.stream(messages=CAPITAL, system="Be brief.", **usual) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
        usage = stream.get_final_message().usage
    count = messages.count_tokens(messages=CAPITAL, system="Be brief.", model="granite").input_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, count - 1), usage

    tools = [TOOL | {"input_schema": PARAMETERS}]
    with messages.stream(messages=WEATHER, tools=tools, tool_choice={"type": "any"}, **usual) as stream:
        assert sum(event.type == "input_json" for event in stream) > 1
        asked = stream.get_final_message()
    (call,) = asked.content
    assert (asked.stop_reason, call.name, call.input) == ("tool_use", "get_weather", {"city": "Paris"}), asked
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [{"type": "text", "text": RESULT}, image],
    }
    history = [
        *WEATHER,
        {"role": "assistant", "content": asked.content},
        {"role": "user", "content": [result]},
    ]
    answer = messages.create(messages=history, tools=tools, **usual)
    assert "17" in answer.content[0].text, answer

    person = messages.parse(messages=PERSON, output_format=Person, **usual).parsed_output
    assert person == Person(name="Ada", age=36), person
    expect_error(anthropic.BadRequestError, lambda: messages.create(messages=[], **usual))


def main() -> None:
    if not __debug__:
        sys.exit("these checks are assertions, which `python -O` leaves out")
    # OpenAI has deprecated text completions, but local servers still offer them.
    warnings.simplefilter("ignore", DeprecationWarning)
    with started(*sys.argv[1:], "--api-key", KEY, "--temp", 0, "-c", 2048, "--no-profile") as server:
        check_openai(openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0))
        print("openai passed")
        check_anthropic(anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0))
        print("anthropic passed")


if __name__ == "__main__":
    main()
