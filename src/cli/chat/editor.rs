//! Reads one message from the terminal, with line editing and history.

use std::io::{self, IsTerminal};

use rustyline::error::ReadlineError;
use rustyline::history::MemHistory;
use rustyline::{Behavior, Cmd, Config, KeyCode, KeyEvent, Modifiers};

use super::commands::{QUOTES, opens_quotes};
use super::history::{self, HistoryFile};
use crate::cli::terminal;
use crate::error::{IoContext, Result};

const PROMPT: &str = "> ";
const CONTINUATION_PROMPT: &str = ". ";

pub struct Editor {
    lines: rustyline::Editor<(), MemHistory>,
    file: Option<HistoryFile>,
}

impl Editor {
    pub fn new(keeps_history: bool) -> Result<Self> {
        let file = keeps_history.then(HistoryFile::locate).flatten();
        let earlier = file.as_ref().map(HistoryFile::read).unwrap_or_default();
        Ok(Self { lines: explained(line_editor(earlier))?, file })
    }

    /// The next thing that the user enters, which may have several lines. It is `None` at the end of the input.
    pub fn read(&mut self) -> Result<Option<String>> {
        loop {
            terminal::aside("");
            match self.read_lines() {
                Err(ReadlineError::Eof) => return Ok(None),
                Err(ReadlineError::Interrupted) => terminal::aside("Ctrl-D or /exit ends the chat."),
                Err(ReadlineError::Io(error)) if error.kind() == io::ErrorKind::InvalidData => {
                    terminal::aside("error: the input is not UTF-8; set the terminal to that encoding")
                }
                result => {
                    let text = explained(result)?;
                    self.remember(&text)?;
                    return Ok(Some(text));
                }
            }
        }
    }

    /// A paste comes as one line of the editor's, so only a backslash at its very end continues it.
    fn read_lines(&mut self) -> rustyline::Result<String> {
        let mut text = self.lines.readline(PROMPT)?;
        let mut is_quoted = opens_quotes(&text);
        while is_quoted || text.ends_with('\\') {
            if !is_quoted {
                text.pop();
            }
            let line = self.lines.readline(CONTINUATION_PROMPT)?;
            is_quoted &= !line.trim_end().ends_with(QUOTES);
            text = text + "\n" + &line;
        }
        Ok(text)
    }

    fn remember(&mut self, text: &str) -> Result<()> {
        let is_kept = explained(self.lines.add_history_entry(text))?;
        if is_kept && let Some(Err(error)) = self.file.as_ref().map(|file| file.append(text)) {
            tracing::warn!("the history is not saved: {error}; --no-history does without it");
            self.file = None;
        }
        Ok(())
    }
}

fn line_editor(earlier: Vec<String>) -> rustyline::Result<rustyline::Editor<(), MemHistory>> {
    // If the answers go to a file, the editor must not draw there.
    let behavior = if io::stdout().is_terminal() { Behavior::Stdio } else { Behavior::PreferTerm };
    let builder = Config::builder().behavior(behavior).history_ignore_space(true);
    let config = builder.max_history_size(history::MAX_ENTRIES)?.build();
    let history = MemHistory::with_config(&config);
    let mut lines = rustyline::Editor::with_history(config, history)?;
    lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    lines.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::SHIFT), Cmd::Newline);
    // There is nothing to complete, and a terminal without bracketed paste sends a pasted tab as this key.
    lines.bind_sequence(KeyEvent(KeyCode::Tab, Modifiers::NONE), Cmd::Insert(1, "\t".into()));
    for entry in earlier {
        lines.add_history_entry(entry)?;
    }
    Ok(lines)
}

fn explained<T>(result: rustyline::Result<T>) -> Result<T> {
    result.map_err(io::Error::other).doing(|| "read from the terminal".into())
}
