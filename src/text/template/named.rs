//! The templates that `--chat-template` knows by name. Each gives the text of llama.cpp's built-in format of that
//! name, so none writes BOS, tools or reasoning.

/// In the expressions below, `text` is a message's content, and `bare` is that without white space around it.
struct Format {
    names: &'static [&'static str],
    /// Comes before the first message.
    start: &'static str,
    /// A Jinja expression for one message.
    turn: &'static str,
    /// Opens the assistant's next turn.
    opening: &'static str,
    /// A marker that only the model writes. Replies are read by the markers that a template's source has.
    marker: &'static str,
}

impl Format {
    const fn new(names: &'static [&'static str], turn: &'static str, opening: &'static str) -> Self {
        Self { names, start: "", turn, opening, marker: "" }
    }
}

#[rustfmt::skip]
const FORMATS: &[Format] = &[
    Format::new(&["chatml"], r"'<|im_start|>' ~ role ~ '\n' ~ text ~ '<|im_end|>\n'", r"<|im_start|>assistant\n"),
    Format {
        start: "[gMASK]<sop>",
        ..Format::new(&["chatglm4"], r"'<|' ~ role ~ '|>\n' ~ text", r"<|assistant|>\n")
    },
    Format::new(
        &["deepseek"],
        r"{'system': text, 'user': '### Instruction:\n' ~ text ~ '\n',
           'assistant': '### Response:\n' ~ text ~ '\n<|EOT|>\n'}[role]",
        r"### Response:\n",
    ),
    Format::new(
        &["deepseek2"],
        r"{'system': text ~ '\n\n', 'user': 'User: ' ~ text ~ '\n\n',
           'assistant': 'Assistant: ' ~ text ~ '<｜end▁of▁sentence｜>'}[role]",
        "Assistant:",
    ),
    Format::new(
        &["deepseek3"],
        r"{'system': text ~ '\n\n', 'user': '<｜User｜>' ~ text,
           'assistant': '<｜Assistant｜>' ~ text ~ '<｜end▁of▁sentence｜>'}[role]",
        "<｜Assistant｜>",
    ),
    Format::new(
        &["gemma"],
        r"'' if role == 'system'
          else '<start_of_turn>model\n' ~ bare ~ '<end_of_turn>\n' if role == 'assistant'
          else '<start_of_turn>' ~ role ~ '\n' ~ (held.system and held.system ~ '\n\n') ~ bare ~ '<end_of_turn>\n'",
        r"<start_of_turn>model\n",
    ),
    Format::new(&["glmedge"], r"'<|' ~ role ~ '|>\n' ~ text", "<|assistant|>"),
    Format {
        marker: "<|channel|>",
        ..Format::new(
            &["gpt-oss"],
            "'<|start|>' ~ role ~ '<|message|>' ~ text ~ ('<|return|>' if role == 'assistant' else '<|end|>')",
            "<|start|>assistant",
        )
    },
    Format::new(
        &["granite", "granite-4.0", "granite-4.1"],
        r"'<|start_of_role|>' ~ role ~ '<|end_of_role|>' ~ text ~ '<|end_of_text|>\n'",
        "<|start_of_role|>assistant<|end_of_role|>",
    ),
    Format::new(
        &["kimi-k2"],
        "'<|im_' ~ ('system' if role == 'tool' else role) ~ '|>' ~ role ~ '<|im_middle|>' ~ text ~ '<|im_end|>'",
        "<|im_assistant|>assistant<|im_middle|>",
    ),
    Format::new(
        &["llama3"],
        r"'<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' ~ bare ~ '<|eot_id|>'",
        r"<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    Format::new(
        &["mistral-v1"],
        r"(' [INST] ' if opens) ~ {'system': text ~ '\n\n', 'user': text ~ ' [/INST]'}.get(role, ' ' ~ text ~ '</s>')",
        "",
    ),
    Format::new(
        &["mistral-v3"],
        r"('[INST] ' if opens) ~ {'system': text ~ '\n\n', 'user': text ~ '[/INST]'}.get(role, ' ' ~ bare ~ '</s>')",
        "",
    ),
    Format::new(
        &["mistral-v3-tekken"],
        r"('[INST]' if opens) ~ text ~ {'system': '\n\n', 'user': '[/INST]'}.get(role, '</s>')",
        "",
    ),
    Format::new(
        &["mistral-v7"],
        "{'system': '[SYSTEM_PROMPT] ' ~ text ~ '[/SYSTEM_PROMPT]', 'user': '[INST] ' ~ text ~ '[/INST]'}
         .get(role, ' ' ~ text ~ '</s>')",
        "",
    ),
    Format::new(
        &["mistral-v7-tekken"],
        "{'system': '[SYSTEM_PROMPT]' ~ text ~ '[/SYSTEM_PROMPT]', 'user': '[INST]' ~ text ~ '[/INST]'}
         .get(role, text ~ '</s>')",
        "",
    ),
];

/// Defines what the turns use. `opens` says that no question is waiting for its answer, and `held.system` is
/// the system's text since the last question, for a format without that role.
const FRAME: &str = r"{# MARKER #}{{ 'START' }}
{%- set held = namespace(system='') %}
{%- for message in messages %}
    {%- set role, text = message.role, message.content %}
    {%- set bare = text.strip(' \t\r\n\u000b\u000c') %}
    {%- set opens = loop.first or loop.previtem.role not in ['system', 'user'] %}
    {{- TURN }}
    {%- if role != 'assistant' %}{% set held.system = held.system ~ bare if role == 'system' else '' %}{% endif %}
{%- endfor %}
{{- 'OPENING' if add_generation_prompt }}";

pub fn names() -> impl Iterator<Item = &'static str> {
    FORMATS.iter().flat_map(|format| format.names).copied()
}

pub fn source(name: &str) -> Option<String> {
    let Format { start, turn, opening, marker, .. } =
        FORMATS.iter().find(|format| format.names.contains(&name))?;
    Some(
        FRAME
            .replace("MARKER", marker)
            .replace("START", start)
            .replace("OPENING", opening)
            .replace("TURN", turn),
    )
}
