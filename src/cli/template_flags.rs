//! The flags that replace a model's chat template.

use std::path::PathBuf;

use super::input;
use crate::error::Result;

#[derive(clap::Args)]
pub struct TemplateFlags {
    /// A chat template in place of the model's: a name such as chatml or deepseek3, or Jinja
    #[arg(long, value_name = "NAME|JINJA", overrides_with = "chat_template_file")]
    chat_template: Option<String>,
    /// A file that holds one
    #[arg(long, value_name = "PATH")]
    chat_template_file: Option<PathBuf>,
}

impl TemplateFlags {
    /// The name or the Jinja that was given, for `ChatTemplate::choose`.
    pub fn choice(&self) -> Result<Option<String>> {
        let from_file = self.chat_template_file.as_deref().map(input::read_text).transpose()?;
        Ok(from_file.or_else(|| self.chat_template.clone()))
    }
}
