//! The built-in templates, which are chosen by name. Each gives the same text as llama.cpp's built-in template of
//! that name, so none writes BOS, tools or reasoning. Tools and calls reach them as text in the messages.

/// The parts in which the built-in templates differ. [`SKELETON`] has the rest.
struct Builtin {
    names: &'static [&'static str],
    /// The text before the first message.
    prefix: &'static str,
    /// A Jinja expression for one message, which may use the variables that [`SKELETON`] sets.
    message: &'static str,
    /// The text that opens the assistant's next turn.
    generation_prompt: &'static str,
    /// A marker that the model writes but the template does not. It goes into a comment, because the format of
    /// replies is detected from the markers in a template's source.
    reply_marker: &'static str,
}

impl Builtin {
    const fn new(
        names: &'static [&'static str],
        message: &'static str,
        generation_prompt: &'static str,
    ) -> Self {
        Self { names, prefix: "", message, generation_prompt, reply_marker: "" }
    }
}

#[rustfmt::skip]
const BUILTINS: &[Builtin] = &[
    Builtin::new(&["chatml"], r"'<|im_start|>' ~ role ~ '\n' ~ text ~ '<|im_end|>\n'", r"<|im_start|>assistant\n"),
    Builtin {
        prefix: "[gMASK]<sop>",
        ..Builtin::new(&["chatglm4"], r"'<|' ~ role ~ '|>\n' ~ text", r"<|assistant|>\n")
    },
    Builtin::new(
        &["deepseek"],
        r"{'system': text, 'user': '### Instruction:\n' ~ text ~ '\n',
           'assistant': '### Response:\n' ~ text ~ '\n<|EOT|>\n'}[role]",
        r"### Response:\n",
    ),
    Builtin::new(
        &["deepseek2"],
        r"{'system': text ~ '\n\n', 'user': 'User: ' ~ text ~ '\n\n',
           'assistant': 'Assistant: ' ~ text ~ '<｜end▁of▁sentence｜>'}[role]",
        "Assistant:",
    ),
    Builtin::new(
        &["deepseek3"],
        r"{'system': text ~ '\n\n', 'user': '<｜User｜>' ~ text,
           'assistant': '<｜Assistant｜>' ~ text ~ '<｜end▁of▁sentence｜>'}[role]",
        "<｜Assistant｜>",
    ),
    Builtin::new(
        &["gemma"],
        r"'' if role == 'system'
          else '<start_of_turn>model\n' ~ trimmed ~ '<end_of_turn>\n' if role == 'assistant'
          else '<start_of_turn>' ~ role ~ '\n' ~ (pending.system and pending.system ~ '\n\n')
               ~ trimmed ~ '<end_of_turn>\n'",
        r"<start_of_turn>model\n",
    ),
    Builtin::new(&["glmedge"], r"'<|' ~ role ~ '|>\n' ~ text", "<|assistant|>"),
    Builtin {
        reply_marker: "<|channel|>",
        ..Builtin::new(
            &["gpt-oss"],
            // A tool call comes as text with a header of its own, after any content.
            r"'<|start|>' ~ role ~ '<|message|>' ~ text ~ '<|end|>' if role != 'assistant'
              else '<|start|>assistant' ~ text ~ '<|call|>' if text.startswith('<|channel|>')
              else '<|start|>assistant<|message|>' ~ text.replace('\n\n<|channel|>', '<|end|><|start|>assistant<|channel|>')
                   ~ ('<|call|>' if '<|channel|>' in text else '<|return|>')",
            "<|start|>assistant",
        )
    },
    Builtin::new(
        &["granite", "granite-4.0", "granite-4.1"],
        r"'<|start_of_role|>' ~ role ~ '<|end_of_role|>' ~ text ~ '<|end_of_text|>\n'",
        "<|start_of_role|>assistant<|end_of_role|>",
    ),
    Builtin::new(
        &["kimi-k2"],
        "'<|im_' ~ ('system' if role == 'tool' else role) ~ '|>' ~ role ~ '<|im_middle|>' ~ text ~ '<|im_end|>'",
        "<|im_assistant|>assistant<|im_middle|>",
    ),
    Builtin::new(
        &["llama3"],
        r"'<|start_header_id|>' ~ role ~ '<|end_header_id|>\n\n' ~ trimmed ~ '<|eot_id|>'",
        r"<|start_header_id|>assistant<|end_header_id|>\n\n",
    ),
    Builtin::new(
        &["mistral-v1"],
        r"(' [INST] ' if starts_turn)
          ~ {'system': text ~ '\n\n', 'user': text ~ ' [/INST]'}.get(role, ' ' ~ text ~ '</s>')",
        "",
    ),
    Builtin::new(
        &["mistral-v3"],
        r"('[INST] ' if starts_turn)
          ~ {'system': text ~ '\n\n', 'user': text ~ '[/INST]'}.get(role, ' ' ~ trimmed ~ '</s>')",
        "",
    ),
    Builtin::new(
        &["mistral-v3-tekken"],
        r"('[INST]' if starts_turn) ~ text ~ {'system': '\n\n', 'user': '[/INST]'}.get(role, '</s>')",
        "",
    ),
    Builtin::new(
        &["mistral-v7"],
        "{'system': '[SYSTEM_PROMPT] ' ~ text ~ '[/SYSTEM_PROMPT]', 'user': '[INST] ' ~ text ~ '[/INST]'}
         .get(role, ' ' ~ text ~ '</s>')",
        "",
    ),
    Builtin::new(
        &["mistral-v7-tekken"],
        "{'system': '[SYSTEM_PROMPT]' ~ text ~ '[/SYSTEM_PROMPT]', 'user': '[INST]' ~ text ~ '[/INST]'}
         .get(role, text ~ '</s>')",
        "",
    ),
];

/// The Jinja that all built-in templates share. The words in capitals are replaced by a [`Builtin`]'s parts.
///
/// It sets these variables for each message:
/// - `role`, and `text`, which is the content.
/// - `trimmed` is the content without the whitespace around it.
/// - `starts_turn` is true for the first message, and after any message that is not the system's or the user's.
/// - `pending.system` is the system text since the last user message, for a template without a system role.
const SKELETON: &str = r"{# MARKER #}{{ 'PREFIX' }}
{%- set pending = namespace(system='') %}
{%- for message in messages %}
    {%- set role, text = message.role, message.content %}
    {%- set trimmed = text.strip(' \t\r\n\u000b\u000c') %}
    {%- set starts_turn = loop.first or loop.previtem.role not in ['system', 'user'] %}
    {{- MESSAGE }}
    {%- if role != 'assistant' %}
        {%- set pending.system = pending.system ~ trimmed if role == 'system' else '' %}
    {%- endif %}
{%- endfor %}
{{- 'GENERATION_PROMPT' if add_generation_prompt }}";

/// Templates with tools and reasoning, for the families whose files from Ollama have no template. Each comes with the
/// family's architecture, and with a token of its format that the vocabulary must have.
pub const FAMILIES: [(&str, &str, &str); 3] = [
    ("gemma4", "<|turn>", include_str!("families/gemma4.jinja")),
    ("gpt-oss", "<|channel|>", include_str!("families/gpt-oss.jinja")),
    ("mistral3", "[SYSTEM_PROMPT]", include_str!("families/mistral3.jinja")),
];

/// The same for the families that a named template suits.
pub const NAMED_FAMILIES: [(&str, &str, &str); 3] = [
    ("gemma3", "<start_of_turn>", "gemma"),
    ("granite", "<|start_of_role|>", "granite"),
    ("granitehybrid", "<|start_of_role|>", "granite-4.0"),
];

pub fn names() -> impl Iterator<Item = &'static str> {
    BUILTINS.iter().flat_map(|builtin| builtin.names).copied()
}

pub fn source(name: &str) -> Option<String> {
    let builtin = BUILTINS.iter().find(|builtin| builtin.names.contains(&name))?;
    Some(
        SKELETON
            .replace("MARKER", builtin.reply_marker)
            .replace("PREFIX", builtin.prefix)
            .replace("GENERATION_PROMPT", builtin.generation_prompt)
            .replace("MESSAGE", builtin.message),
    )
}
