//! Loads a model, warms it and answers: `cargo run --release --example generate -- model.gguf "A question"`.

use std::io::Write;

use preheat::{Message, Model, Options};

const MAX_TOKENS: usize = 512;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    preheat::isolate_templates();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, question] = &arguments[..] else { return Err("give a GGUF file and a question".into()) };

    let mut model = Model::load(path, &Options::default())?;
    let report = model.warm()?;
    eprintln!("warmed {} of {} experts", report.experts_run, report.experts_total);

    model.generate(&[Message::User(question)], model.sampling(), MAX_TOKENS, |text| {
        print!("{text}");
        _ = std::io::stdout().flush();
    })?;
    println!();
    Ok(())
}
