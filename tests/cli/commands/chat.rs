//! The chat of `run`, typed on a pseudo-terminal.

use crate::library::reciting::reciting_model;
use crate::support::sandbox::Sandbox;
use crate::support::system::{self, lacks_linux};
use crate::support::terminal::Terminal;
use crate::support::{assert_mentions, between};

const CTRL_A: &str = "\x01";
const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const UP: &str = "\x1b[A";
const ALT_ENTER: &str = "\x1b\r";
const HISTORY: &str = "cache/chat/history.json";

/// Each byte of a message is a token. The message `?` is refused with an error that shows the others.
const TEMPLATE: &str = "{% if messages[-1].content == '?' %}{% set seen %}\
    {% for turn in messages[:-1] %}{{ turn.role[0] }}={{ turn.content[:40] | replace('\n', '~') }};{% endfor %}\
    {% endset %}{{ raise_exception('<<' ~ seen ~ '>>') }}{% endif %}\
    {% for turn in messages %}<|user|>{{ turn.content }}{% endfor %}<|user|>";

fn answering(text: &str) -> Sandbox {
    let sandbox = Sandbox::new(&reciting_model(&[text.as_bytes()]));
    sandbox.write("template", TEMPLATE);
    sandbox
}

fn start(sandbox: &Sandbox, flags: &str) -> Terminal {
    let line = format!("run --temp 0 -t 1 --chat-template-file template {flags}");
    let mut terminal = sandbox.on_model(&line).on_terminal();
    terminal.wait_for_prompt();
    terminal
}

/// The messages that the model is given, each after the first letter of its role.
fn conversation(terminal: &mut Terminal) -> String {
    between(&terminal.enter("?\r"), "<<", ">>").to_owned()
}

#[test]
fn a_chat_takes_edited_pasted_and_continued_lines_as_one_message_each() {
    if lacks_linux() {
        return;
    }
    let sandbox = answering("Ok");
    let mut chat = start(&sandbox, "");
    assert_mentions(&chat.enter(&format!("bx\x7fc{CTRL_A}a\r")), &["Ok"]);
    chat.enter("\x1b[200~one \\\r/exit\r\x1b[201~end\r");
    chat.enter(&format!("left{ALT_ENTER}right\r"));
    for line in ["up\\\r", "down\r", "\"\"\"in\r", "\r", "quotes\"\"\"\r"] {
        chat.enter(line);
    }
    // Ctrl-C drops the whole message, and not only its last line.
    chat.enter("never\\\r");
    chat.enter(&format!("sent{CTRL_C}"));
    let messages = ["abc", "one \\~/exit~end", "left~right", "up~down", "in~~quotes"];
    assert_eq!(conversation(&mut chat), messages.map(|text| format!("u={text};a=Ok;")).concat());
    chat.leave(CTRL_D);
}

#[test]
fn a_chat_has_commands_and_gives_other_slashes_to_the_model() {
    if lacks_linux() {
        return;
    }
    let sandbox = answering("Ok");
    let mut chat = start(&sandbox, "-sys old -p first -i");
    assert_mentions(&chat.enter("/help\r"), &["/clear", "/regen", "/system", "/exit", "Ctrl-C"]);
    chat.enter("/etc/fstab\r");
    chat.enter("/system new\r");
    assert_mentions(&chat.enter("/regen\r"), &["Ok"]);
    assert_eq!(conversation(&mut chat), "s=new;u=first;a=Ok;u=/etc/fstab;a=Ok;");

    chat.enter("/clear\r");
    assert_mentions(&chat.enter("/regen\r"), &["no message"]);
    assert_mentions(&chat.enter("/system\r"), &["new"]);
    chat.enter("/system \"\"\r");
    chat.enter("/clear it\r");
    assert_eq!(conversation(&mut chat), "u=/clear it;a=Ok;");
    chat.leave("/exit\r");
}

#[test]
fn ctrl_c_in_a_chat_stops_only_the_answer() {
    if lacks_linux() {
        return;
    }
    // The whole answer would be megabytes, far more than a terminal takes before the test reads it.
    let sandbox = answering(&"Z".repeat(1000));
    let mut chat = start(&sandbox, "--ignore-eos -c 4096");
    for keys in ["go\r", "/regen\r"] {
        chat.press(keys);
        chat.wait_for("ZZZZ");
        assert_mentions(&chat.enter(CTRL_C), &["Stopped."]);
        assert_eq!(conversation(&mut chat), format!("u=go;a={};", "Z".repeat(40)));
    }
    chat.leave(CTRL_D);
}

#[test]
fn a_chat_drops_its_oldest_turns_when_the_context_is_full() {
    if lacks_linux() {
        return;
    }
    let sandbox = answering("Ok");
    let mut chat = start(&sandbox, "-c 256 -sys rule");
    // A turn takes 44 tokens. The fifth would leave less than a quarter of the context, and only two fit in half.
    let texts = ["a", "b", "c", "d", "e"].map(|letter| letter.repeat(40));
    for text in &texts[..4] {
        assert!(!chat.enter(&format!("{text}\r")).contains("dropped"));
    }
    assert_mentions(&chat.enter(&format!("{}\r", texts[4])), &["the oldest 3 turns are dropped", "Ok"]);
    let remaining = format!("s=rule;u={};a=Ok;u={};a=Ok;", texts[3], texts[4]);
    assert_eq!(conversation(&mut chat), remaining);

    // A message that could never fit costs no turn.
    let too_long = format!("\x1b[200~{}\x1b[201~\r", "x".repeat(300));
    assert_mentions(&chat.enter(&too_long), &["the context holds 256"]);
    assert_eq!(conversation(&mut chat), remaining);
    chat.leave(CTRL_D);
}

#[test]
fn a_chat_keeps_a_private_history_unless_it_is_told_not_to() {
    if lacks_linux() {
        return;
    }
    let sandbox = answering("Ok");
    sandbox.on_model("run").stdin("piped\n").succeeds();
    let mut chat = start(&sandbox, "");
    chat.enter(&format!("two{ALT_ENTER}lines\r"));
    chat.enter(" secret\r");
    chat.leave(CTRL_D);
    assert_eq!([HISTORY, "cache/chat"].map(|path| system::mode(&sandbox.path(path))), [0o600, 0o700]);

    for off in ["--no-history", "PREHEAT_NO_HISTORY=1"] {
        let mut chat = start(&sandbox, off);
        chat.enter(&format!("{UP}unsaved\r"));
        assert_eq!(conversation(&mut chat), "u=unsaved;a=Ok;");
        chat.leave(CTRL_D);
    }
    assert_eq!(serde_json::from_slice::<Vec<String>>(&sandbox.read(HISTORY)).unwrap(), ["two\nlines"]);

    let mut chat = start(&sandbox, "");
    chat.enter(&format!("{UP}\r"));
    assert_eq!(conversation(&mut chat), "u=two~lines;a=Ok;");
    chat.leave(CTRL_D);
}
