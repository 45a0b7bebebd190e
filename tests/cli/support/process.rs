//! Running the built program: to its end or alongside the test, as another user, or with system calls denied.

use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use assert_cmd::assert::Assert;

use super::system::{self, Call, Memory, Resource, Signal};
use super::terminal::Terminal;
use super::{assert_mentions, between};

/// This only turns a hang into a failure. No test measures time.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);

pub fn program() -> PathBuf {
    super::bundle().map_or(env!("CARGO_BIN_EXE_preheat").into(), |bundle| bundle.join("preheat"))
}

#[track_caller]
pub fn wait_until(what: &str, holds: impl Fn() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A command line of the program that has not been started yet.
pub struct Preheat {
    command: Command,
    input: String,
}

pub struct Output {
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    fn of(finished: &Assert) -> Self {
        let text = |bytes: &[u8]| str::from_utf8(bytes).unwrap().to_owned();
        Self { stdout: text(&finished.get_output().stdout), stderr: text(&finished.get_output().stderr) }
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap()
    }

    /// The only warning that is about `subject`.
    #[track_caller]
    pub fn warning(&self, subject: &str) -> &str {
        let about = |line: &&str| {
            line.starts_with("warning: ") && line.contains(&super::cards::in_terms_of_make(subject))
        };
        let warnings: Vec<_> = self.stderr.lines().filter(about).collect();
        assert_eq!(warnings.len(), 1, "warnings about {subject:?} in:\n{}", self.stderr);
        warnings[0]
    }
}

impl Preheat {
    pub(super) fn new(folder: &Path, variables: &[(String, String)], line: &str) -> Self {
        let mut command = system::command(&program());
        command.current_dir(folder).env("PREHEAT_CACHE", "cache");
        command.envs(variables.iter().cloned());
        for word in line.split_whitespace() {
            match word.split_once('=').filter(|_| word.starts_with(char::is_uppercase)) {
                Some((name, value)) => command.env(name, value),
                None => command.arg(word),
            };
        }
        Self { command, input: String::new() }
    }

    pub fn stdin(self, text: &str) -> Self {
        Self { input: text.into(), ..self }
    }

    /// Adds words that may have spaces in them.
    pub fn words(mut self, words: &[&str]) -> Self {
        self.command.args(words);
        self
    }

    /// Runs the program as the user `nobody` if the tests run as root, and otherwise as the present user.
    pub fn unprivileged(mut self) -> Self {
        if system::is_root() {
            system::give_up_root(&mut self.command);
        }
        self
    }

    /// Sets the soft and the hard limit on a resource, as `ulimit` does.
    pub fn limit(mut self, resource: Resource, value: u64) -> Self {
        system::limit(&mut self.command, resource, value);
        self
    }

    /// Makes a system call fail.
    pub fn deny(mut self, call: Call) -> Self {
        system::deny(&mut self.command, call);
        self
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Output {
        let mut command = assert_cmd::Command::from_std(self.command);
        Output::of(&command.timeout(TIMEOUT).write_stdin(self.input).assert().code(code))
    }

    #[track_caller]
    pub fn succeeds(self) -> Output {
        self.exits_with(0)
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        self.succeeds().json()
    }

    /// Asserts that the program exits with 1, prints no result, and gives one error that contains all of `parts`.
    /// Returns that error.
    #[track_caller]
    pub fn fails(self, parts: &[&str]) -> String {
        let Output { stdout, stderr } = self.exits_with(1);
        assert_eq!((&*stdout, stderr.matches("error: ").count()), ("", 1), "{stderr}");
        let message = format!("{}\n", between(&stderr, "error: ", "\n"));
        assert_mentions(&message, parts);
        message
    }

    /// Runs it with a standard output that nobody reads any more.
    pub fn into_closed_pipe(mut self) -> std::process::Output {
        let (_, writer) = io::pipe().unwrap();
        self.command.stdout(writer).output().unwrap()
    }

    pub fn on_terminal(self) -> Terminal {
        Terminal::start(self.command)
    }

    pub fn start(self) -> Running {
        let mut command = self.command;
        system::restore_interrupt(&mut command);
        let (reader, writer) = io::pipe().unwrap();
        let child = command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn();
        let (sender, lines) = channel();
        let forward = move || {
            BufReader::new(reader).lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        };
        std::thread::spawn(forward);
        Running { child: child.unwrap(), lines }
    }
}

/// The program while it runs. It is killed when this is dropped.
pub struct Running {
    child: Child,
    /// The lines of its standard output and standard error together.
    lines: Receiver<String>,
}

impl Running {
    /// Waits for the next line that contains `part`, and returns it.
    #[track_caller]
    pub fn wait_for(&mut self, part: &str) -> String {
        let mut passed = Vec::new();
        loop {
            match self.lines.recv_timeout(TIMEOUT) {
                Ok(line) if line.contains(part) => return line,
                Ok(line) => passed.push(line),
                Err(why) => panic!("{part:?} never came ({why}), after {passed:#?}"),
            }
        }
    }

    pub fn type_line(&mut self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    pub fn signal(&self, signal: Signal) {
        system::send(&self.child, signal);
    }

    /// Stops it until [`resume`](Self::resume).
    pub fn pause(&self) {
        system::pause(&self.child);
    }

    pub fn resume(&self) {
        system::resume(&self.child);
    }

    pub fn memory_bytes(&self, measure: Memory) -> u64 {
        system::memory_bytes(&self.child, measure)
    }

    /// The page faults that had to start a read.
    pub fn major_faults(&self) -> u64 {
        system::major_faults(&self.child)
    }

    /// Closes its input and waits for its end. Returns what it wrote that has not been waited for.
    pub fn finish(mut self) -> (ExitStatus, String) {
        drop(self.child.stdin.take());
        let mut rest = String::new();
        loop {
            match self.lines.recv_timeout(TIMEOUT) {
                Ok(line) => rest += &(line + "\n"),
                Err(RecvTimeoutError::Disconnected) => return (self.child.wait().unwrap(), rest),
                Err(RecvTimeoutError::Timeout) => panic!("it does not end, after:\n{rest}"),
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
