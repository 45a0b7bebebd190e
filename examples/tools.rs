//! Lets a model call a tool: `cargo run --release --example tools -- model.gguf "What is 1234 plus 5678?"`.

use std::io::Write;

use preheat::{ChatMessage, Event, Message, Model, Options, Request, Tool, ToolCall};
use serde_json::{Value, json};

const MAX_TOKENS: usize = 512;
const MAX_TURNS: usize = 4;

fn add(call: &ToolCall) -> String {
    let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
    match (arguments["a"].as_f64(), arguments["b"].as_f64()) {
        (Some(a), Some(b)) => (a + b).to_string(),
        _ => "error: a and b must be numbers".into(),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    preheat::isolate_templates();
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [path, question] = &arguments[..] else { return Err("give a GGUF file and a question".into()) };
    let mut model = Model::load(path, &Options::default())?;

    let parameters = json!({
        "type": "object",
        "properties": { "a": { "type": "number" }, "b": { "type": "number" } },
        "required": ["a", "b"],
    });
    let mut request = Request::new([Message::User(question)]);
    request.tools.push(Tool::new("add", "Adds two numbers.", parameters));
    request.max_tokens = Some(MAX_TOKENS);

    for _ in 0..MAX_TURNS {
        let mut results = Vec::new();
        for event in model.stream(&request)? {
            match event? {
                Event::Content(text) => {
                    print!("{text}");
                    std::io::stdout().flush()?;
                }
                Event::ToolCall(call) => {
                    eprintln!("calling {} with {}", call.name, call.arguments);
                    results.push(ChatMessage::tool_result(&call, &add(&call)));
                }
                Event::Done(answer) => request.messages.push(answer.into()),
                _ => {}
            }
        }
        if results.is_empty() {
            break;
        }
        request.messages.extend(results);
    }
    println!();
    Ok(())
}
