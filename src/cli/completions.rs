//! `preheat completions`: a script that completes commands and flags in a shell.

use clap::CommandFactory;
use clap_complete::Shell;

use super::terminal;
use crate::error::Result;

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell to write it for
    shell: Shell,
}

pub fn main(Arguments { shell }: Arguments) -> Result<()> {
    // The script is generated into memory, because the generator panics if a write fails, as on a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut super::Arguments::command(), "preheat", &mut script);
    terminal::write(String::from_utf8_lossy(&script))
}
