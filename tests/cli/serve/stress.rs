//! Seeded random mixes of demanding requests, each of which is within the limits on size and nesting.
//!
//! `PREHEAT_STRESS_SEEDS=N` runs N mixes in place of two.

use std::collections::BTreeMap;
use std::io;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use super::memory::{assert_healthy_and_within_ram, occupy, small_server};
use super::{CHAT, COMPLETIONS, Client, Connection, MESSAGES, chat, completion, tokens, with};
use crate::support::model::Model;
use crate::support::process::wait_until;
use crate::support::sandbox::Sandbox;
use crate::support::system::Memory;

const REQUESTS_PER_MIX: usize = 60;
const CLIENTS: usize = 4;

struct Generator(ChaCha8Rng);

impl Generator {
    /// A number up to `most`. Each order of magnitude is equally likely, but for the limit itself, which is common.
    fn size(&mut self, most: usize) -> usize {
        let exponent: f64 = self.0.random_range(0.0..1.15);
        ((most as f64).powf(exponent) as usize).min(most)
    }

    fn text(&mut self, most_bytes: usize) -> String {
        let unit = ["e", "x 7,", "\u{1}", "\"\\", "ภาษา", "<s>", "\n"].choose(&mut self.0).unwrap();
        // Escapes make the JSON longer than the text.
        let unit_bytes = json!(unit).to_string().len() - 2;
        unit.repeat(self.size(most_bytes).div_ceil(unit_bytes + 1))
    }

    /// Definitions of which each refers to the next. The last is a string, or refers to the first again.
    fn chain(&mut self) -> Value {
        let count = self.size(3000);
        let kind = self.0.random_range(0..6);
        let reference = |index: usize| json!({ "$ref": format!("#/$defs/d{index}") });
        let link = |next: Value| match kind {
            0 => next,
            1 => json!({ "type": "object", "properties": { "a": next }, "required": ["a"] }),
            2 => json!({ "type": "array", "items": next }),
            3 => json!({ "anyOf": [next, next, { "type": "null" }] }),
            4 => json!({ "allOf": [next, next] }),
            _ => json!({ "oneOf": [{ "properties": { "a": next } }, { "properties": { "b": next } }] }),
        };
        let mut definitions: Map<_, _> =
            (0..count).map(|index| (format!("d{index}"), link(reference(index + 1)))).collect();
        let last = if self.0.random() { json!({ "type": "string" }) } else { reference(0) };
        definitions.insert(format!("d{count}"), last);
        json!({ "$defs": definitions, "type": "object", "properties": { "a": reference(0) }, "required": ["a"] })
    }

    fn schema(&mut self) -> Value {
        let name = |index: usize| format!("name {}", index * 7919);
        let inner = match self.0.random_range(0..9) {
            0..3 => return self.chain(),
            3 => json!({ "enum": (0..self.size(20_000)).map(name).collect::<Vec<_>>() }),
            4 => {
                let property = |index| (name(index), json!({ "type": "integer", "maximum": index }));
                json!({ "type": "object", "properties": (0..self.size(3000)).map(property).collect::<Map<_, _>>() })
            }
            5 => {
                let nest = |inner, _| json!({ "type": "array", "items": inner, "minItems": 1 });
                (0..self.size(50)).fold(json!({}), nest)
            }
            6 => {
                let depth = self.size(5000);
                let close = [")", ")*", "|b)", "){9}"].choose(&mut self.0).unwrap();
                json!({ "type": "string", "pattern": format!("{}a{}", "(".repeat(depth), close.repeat(depth)) })
            }
            7 => json!({ "type": "array", "minItems": self.size(1 << 30), "items": { "$ref": "#" } }),
            _ => {
                json!({ "type": "string", "minLength": self.size(1 << 30), "pattern": "^(a|b)*a(a|b){24}$" })
            }
        };
        json!({ "type": "object", "properties": { "a": inner }, "required": ["a"] })
    }

    fn history(&mut self) -> Value {
        let depth = self.size(60);
        let arguments = format!("{{\"a\": {}{}}}", "[".repeat(depth), "]".repeat(depth));
        let call =
            json!({ "id": "c", "type": "function", "function": { "name": "f", "arguments": arguments } });
        let turn = [
            json!({ "role": "assistant", "content": null, "tool_calls": [call] }),
            json!({ "role": "tool", "tool_call_id": "c", "content": "done" }),
            json!({ "role": "user", "content": self.text(100) }),
        ];
        turn.into_iter().cycle().take(3 * self.size(2000)).collect()
    }

    /// A chat whose prefill may take minutes. It has no limit on tokens, which tells the client not to wait for it.
    fn long_chat(&mut self, path: &'static str, body: impl Fn(&mut Self) -> Value) -> (&'static str, Value) {
        (path, with(body(self), json!({ "stream": true, "max_tokens": -1 })))
    }

    fn request(&mut self) -> (&'static str, Value) {
        let question = |text: String| json!({ "messages": [{ "role": "user", "content": text }] });
        let short = chat(json!({ "max_tokens": self.size(24), "temperature": 1 }));
        let (path, body) = match self.0.random_range(0..12) {
            0 | 1 => (CHAT, with(short, json!({ "json_schema": self.schema() }))),
            2 => {
                let tool =
                    json!({ "type": "function", "function": { "name": "f", "parameters": self.schema() } });
                (CHAT, with(short, json!({ "tools": [tool], "tool_choice": "required" })))
            }
            3 => {
                let tool =
                    json!({ "name": "f", "input_schema": self.schema(), "strict": self.0.random_bool(0.5) });
                (MESSAGES, with(short, json!({ "tools": [tool], "tool_choice": { "type": "any" } })))
            }
            4 => return self.long_chat(CHAT, |generator| json!({ "messages": generator.history() })),
            5 => return self.long_chat(MESSAGES, |generator| question(generator.text(5 << 20))),
            6 => {
                let stops: Vec<_> = (0..self.size(64)).map(|_| self.text(1000)).collect();
                (
                    CHAT,
                    with(
                        short,
                        json!({ "stop": stops, "repeat_last_n": self.size(1 << 22), "repeat_penalty": 1.1 }),
                    ),
                )
            }
            7 => {
                let body = completion(&tokens(0, self.size(2000)), self.size(400) as i64);
                (
                    COMPLETIONS,
                    with(body, json!({ "logprobs": 64, "n": self.size(4), "echo": self.0.random_bool(0.3) })),
                )
            }
            8 | 9 => return ("/tokenize", json!({ "content": self.text(2 << 20), "with_pieces": true })),
            10 => return ("/detokenize", json!({ "tokens": tokens(0, self.size(150_000)) })),
            _ => return ("/apply-template", question(self.text(5 << 20))),
        };
        (path, with(body, json!({ "stream": self.0.random_bool(0.7) })))
    }
}

/// Sends one client's requests, and reads none of the answers. Each connection comes with whether it has no end.
fn send(server: &Client, seed: u64) -> Vec<(Connection, bool)> {
    let mut generator = Generator(ChaCha8Rng::seed_from_u64(seed));
    let mut connections = Vec::new();
    for _ in 0..REQUESTS_PER_MIX / CLIENTS {
        let (path, body) = generator.request();
        let connection = server.begin(path, &body);
        if generator.0.random_bool(0.1) {
            continue;
        }
        // These are answered, or their headers are sent, while the slot is taken.
        if body["stream"] != false {
            connection.0.get_ref().peek(&mut [0]).unwrap();
        }
        connections.push((connection, body["max_tokens"] == -1));
    }
    connections
}

#[test]
fn it_stays_up_and_within_its_ram() {
    crate::only_if_thorough!();
    let seeds = std::env::var("PREHEAT_STRESS_SEEDS").map_or(2, |count| count.parse().unwrap());
    let sandbox = Sandbox::new(&Model::small());
    let server = &small_server(&sandbox);
    let mut statuses = BTreeMap::new();
    for seed in 0..seeds {
        eprintln!("seed {seed}");
        let running = occupy(server, seed);
        let connections: Vec<_> = std::thread::scope(|scope| {
            let client = &server.client;
            let start = |index| scope.spawn(move || send(client, (seed * CLIENTS + index) as u64));
            let clients: Vec<_> = (0..CLIENTS).map(start).collect();
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
        });
        assert_healthy_and_within_ram(server);

        // The endless requests leave, and the others run. Every second answer is read.
        let (endless, finite): (Vec<_>, Vec<_>) =
            connections.into_iter().partition(|&(_, is_endless)| is_endless);
        drop(running);
        for (index, (mut connection, is_endless)) in endless.into_iter().chain(finite).enumerate() {
            *statuses.entry(connection.status()).or_insert(0) += 1;
            if index % 2 == 0 && !is_endless {
                io::copy(&mut connection.0, &mut io::sink()).unwrap();
            }
        }
        wait_until("all work has ended", || {
            server.metric("requests_running") + server.metric("requests_waiting") == 0.0
        });
        assert_healthy_and_within_ram(server);
        wait_until("all memory is given back", || server.metric("request_bytes") == 0.0);
    }
    eprintln!("statuses: {statuses:?}; peak: {} MiB", server.process.memory_bytes(Memory::Peak) >> 20);
    assert!(statuses.keys().all(|status| [200, 400, 413, 429].contains(status)), "{statuses:?}");
    assert!(statuses[&200] > seeds * REQUESTS_PER_MIX / 4, "{statuses:?}");
}
