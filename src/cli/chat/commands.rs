//! Tells a command from a message.

/// What opens and closes a text of several lines, as in Ollama.
pub const QUOTES: &str = r#"""""#;

pub const HELP: &str = r#"Commands:
  /clear         Forget the conversation, but not the system message
  /regen         Answer the last message again
  /system TEXT   Set the system message. /system shows it, and /system "" removes it
  /exit          End the chat (also /bye and Ctrl-D)
  /help          Show this (also /?)
Anything else goes to the model, even if it begins with a slash.

Keys:
  Ctrl-C         Stop the answer, or clear the line
  Alt-Enter      Begin a new line. So does \ before Enter, or put the text between """ and """
  Up, Ctrl-R     Recall or search earlier messages. One that begins with a space is not kept"#;

#[derive(Debug, PartialEq)]
pub enum Input<'a> {
    Nothing,
    Message(&'a str),
    Clear,
    Regenerate,
    ShowSystem,
    SetSystem(&'a str),
    Exit,
    Help,
}

impl<'a> Input<'a> {
    pub fn parse(text: &'a str) -> Self {
        match (text.trim_end(), system_argument(text)) {
            ("/clear", _) => Self::Clear,
            ("/regen", _) => Self::Regenerate,
            ("/exit" | "/bye" | "/quit", _) => Self::Exit,
            ("/help" | "/?", _) => Self::Help,
            (_, Some("")) => Self::ShowSystem,
            (_, Some(r#""""#)) => Self::SetSystem(""),
            (_, Some(argument)) => Self::SetSystem(unquote(argument)),
            _ if unquote(text).trim().is_empty() => Self::Nothing,
            _ => Self::Message(unquote(text)),
        }
    }
}

/// What follows `/system`, or Ollama's `/set system`.
fn system_argument(text: &str) -> Option<&str> {
    let rest = ["/system", "/set system"].iter().find_map(|command| text.strip_prefix(command))?;
    rest.chars().next().is_none_or(char::is_whitespace).then(|| rest.trim())
}

/// Whether the first thing that was entered begins a quoted text and does not end it.
pub fn opens_quotes(text: &str) -> bool {
    system_argument(text).unwrap_or(text).strip_prefix(QUOTES).is_some_and(|rest| !rest.contains(QUOTES))
}

fn unquote(text: &str) -> &str {
    let inner = text.trim_end().strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES));
    inner.unwrap_or(text).trim_matches('\n')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_command_is_one() {
        for text in ["/etc/fstab is what?", "/clear the table", "/system/bin", "/", " /exit", "/exit\nmore"] {
            assert_eq!(Input::parse(text), Input::Message(text));
        }
        for (text, expected) in [
            ("/clear ", Input::Clear),
            ("/system", Input::ShowSystem),
            ("/set system Be brief.", Input::SetSystem("Be brief.")),
            ("/system \"\"", Input::SetSystem("")),
            ("/system \"\"\"\na\nb\n\"\"\"", Input::SetSystem("a\nb")),
            ("\"\"\"/exit\"\"\"", Input::Message("/exit")),
            ("\"\"\"\n\"\"\"", Input::Nothing),
            (" \t", Input::Nothing),
        ] {
            assert_eq!(Input::parse(text), expected, "{text:?}");
        }
    }

    #[test]
    fn pasted_code_that_begins_with_a_docstring_is_left_alone() {
        let code = "\"\"\"A module.\"\"\"\nimport os";
        assert!(!opens_quotes(code) && opens_quotes("\"\"\"A") && opens_quotes("/system \"\"\""));
        assert_eq!(Input::parse(code), Input::Message(code));
    }
}
