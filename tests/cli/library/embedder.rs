//! A program that embeds the library and isolates chat templates. It is a test binary of its own, because that needs
//! control of `main`.

#[path = "../support/fill.rs"]
mod fill;
#[allow(dead_code, reason = "the other binaries use the rest")]
#[path = "../support/model.rs"]
mod model;
#[path = "../support/needs.rs"]
mod needs;

use preheat::{Error, Message, Model, Options, Sampling};

/// Doubles a string up to 2 GiB if the user says so. It goes far beyond the limit for an isolated template.
const TEMPLATE: &str = "{% if messages[0].content == 'grow' %}{% set all = namespace(text='x') %}\
    {% for _ in range(31) %}{% set all.text = all.text ~ all.text %}{% endfor %}{% endif %}{{ messages[0].content }}";

fn main() {
    preheat::isolate_templates();

    let file = tempfile::NamedTempFile::new().unwrap();
    model::Model::small().write(file.path());
    let mut options = Options::default();
    options.context = Some(64);
    options.threads = Some(1);
    options.cpu_only = true;
    options.no_profile = true;
    options.chat_template = Some(TEMPLATE.into());
    let mut model = Model::load(file.path(), &options).unwrap();
    let mut ask = |text| model.generate(&[Message::User(text)], Sampling::default(), 1, |_| ());

    let Err(Error::Input(message)) = ask("grow") else { panic!("the template was not stopped") };
    assert!(message.contains("ran out of memory") && message.contains("Options::chat_template"), "{message}");
    assert!(ask("hello").unwrap().prompt_tokens > 0);
    println!("an embedder outlives a template that exhausts its memory ... ok");
}
