//! The chat of `preheat run` when a person types it. `docs/chat.md` describes it.

mod commands;
mod conversation;
mod editor;
mod history;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::Value;

use super::{remedy, terminal};
use crate::error::{IoContext, Kind, Result};
use crate::os;
use crate::session::{FinishReason, Generation, PreparedRequest, Preprocessor, RequestOptions};
use commands::Input;
use conversation::{Conversation, Window};
use editor::Editor;

#[derive(clap::Args)]
#[command(next_help_heading = "Chat")]
pub struct ChatFlags {
    /// Neither read nor write the file of typed messages (also PREHEAT_NO_HISTORY=1)
    #[arg(long)]
    no_history: bool,
}

impl ChatFlags {
    fn keeps_history(&self) -> bool {
        let variable = std::env::var_os("PREHEAT_NO_HISTORY");
        !self.no_history && variable.is_none_or(|value| value.is_empty() || value == "0")
    }
}

/// Computes and shows the answer to a request, until it ends or the flag is set.
pub type Answer<'a> = &'a mut dyn FnMut(PreparedRequest, Arc<AtomicBool>) -> Result<Generation>;

pub struct TerminalChat<'a> {
    window: Window<'a>,
    answer: Answer<'a>,
    conversation: Conversation,
    interrupted: Arc<AtomicBool>,
}

impl<'a> TerminalChat<'a> {
    /// `messages` may be a system message, and then a message of the user's that has no answer yet.
    pub fn new(
        preprocessor: &'a Preprocessor,
        options: &'a RequestOptions,
        context: usize,
        messages: Vec<Value>,
        answer: Answer<'a>,
    ) -> Result<Self> {
        Ok(Self {
            window: Window { preprocessor, options, context },
            answer,
            conversation: Conversation::new(messages),
            interrupted: os::catch_interrupts().doing(|| "catch Ctrl-C".into())?,
        })
    }

    /// Answers each message, until the user leaves.
    pub fn run(mut self, flags: &ChatFlags) -> Result<()> {
        let mut editor = Editor::new(flags.keeps_history())?;
        if let Some(conversation) = self.conversation.before_last_answer() {
            self.respond(conversation)?;
        }
        terminal::aside("Type a message. /help lists the commands and keys, and Ctrl-D ends the chat.");
        while let Some(text) = editor.read()? {
            match Input::parse(&text) {
                Input::Nothing => {}
                Input::Exit => break,
                Input::Help => terminal::aside(commands::HELP),
                Input::Message(text) => self.respond(self.conversation.with_message(text))?,
                Input::Regenerate => match self.conversation.before_last_answer() {
                    Some(conversation) => self.respond(conversation)?,
                    None => terminal::aside("There is no message to answer again."),
                },
                Input::Clear => {
                    self.conversation.clear();
                    terminal::aside("The conversation is forgotten.");
                }
                Input::ShowSystem => {
                    terminal::aside(self.conversation.system().unwrap_or("There is no system message."))
                }
                Input::SetSystem(text) => {
                    self.conversation.set_system(text);
                    let outcome = if text.is_empty() { "removed" } else { "set" };
                    terminal::aside(format_args!("The system message is {outcome}."));
                }
            }
        }
        Ok(())
    }

    /// Answers the last message of `conversation`, which then replaces the present one.
    fn respond(&mut self, conversation: Conversation) -> Result<()> {
        match self.try_to_respond(conversation) {
            // A person would rather lose the one message than the whole chat.
            Err(error) if error.kind() == Kind::Input => {
                terminal::aside(format_args!("error: {}", remedy::explain(&error)));
                Ok(())
            }
            result => result,
        }
    }

    fn try_to_respond(&mut self, mut conversation: Conversation) -> Result<()> {
        self.interrupted.store(false, Ordering::Relaxed);
        let (request, dropped) = conversation.fit(&self.window)?;
        if dropped > 0 {
            let turns = if dropped == 1 { "turn is".into() } else { format!("{dropped} turns are") };
            let context = self.window.context;
            terminal::aside(format_args!(
                "The context of {context} tokens is nearly full, so the oldest {turns} dropped; -c makes it larger."
            ));
        }
        let Generation { reply, finish, .. } = (self.answer)(request, Arc::clone(&self.interrupted))?;
        if finish == FinishReason::Cancelled && reply.content.is_empty() {
            terminal::aside("Stopped before the answer began. The conversation is as it was.");
            return Ok(());
        }
        if finish == FinishReason::Cancelled {
            terminal::aside("Stopped.");
        }
        conversation.add_answer(reply.to_message());
        self.conversation = conversation;
        Ok(())
    }
}
