//! What waiting requests and unread answers may take of the server's memory.

use serde_json::json;

use super::{CHAT, COMPLETIONS, Connection, Server, chat, completion, streamed, tokens};
use crate::support::MIB;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;
use crate::support::system::{Memory, Resource, lacks_linux};

pub const RAM_BYTES: u64 = 200 * MIB;

/// A server with one slot, and a context whose prefill takes many minutes.
pub fn small_server(sandbox: &Sandbox) -> Server {
    Server::start(sandbox, &format!("--ram {RAM_BYTES} -c 100000 -ub 4 -np 1"))
}

/// Keeps the slot busy until the connection is dropped, so that other requests have to wait.
pub fn occupy(server: &Server, seed: usize) -> Connection {
    let connection = server.begin(COMPLETIONS, &completion(&tokens(seed, 99_000), -1));
    server.wait_for_metric("requests_running", 1);
    connection
}

#[track_caller]
pub fn assert_healthy_and_within_ram(server: &Server) {
    assert_eq!(server.get("/health").status, 200);
    let peak = server.process.memory_bytes(Memory::Peak);
    assert!(peak <= RAM_BYTES, "the peak was {} MiB", peak / MIB);
}

#[test]
fn waiting_requests_with_large_grammars_fill_their_pool_and_no_more() {
    let sandbox = Sandbox::new(&Model::small());
    let server = small_server(&sandbox);
    let _running = occupy(&server, 0);
    let words: Vec<_> = (0..20_000).map(|index| format!("word {}", index * 7919)).collect();
    let body = streamed(chat(json!({ "json_schema": { "enum": words }, "max_tokens": 2 })));
    let mut waiting = Vec::new();
    loop {
        let mut connection = server.begin(CHAT, &body);
        if connection.status() != 200 {
            connection.read_until("fill the limit");
            break;
        }
        waiting.push(connection);
    }
    assert!(!waiting.is_empty());
    assert_healthy_and_within_ram(&server);

    waiting.clear();
    server.wait_for_metric("requests_waiting", 0);
    assert_eq!(server.begin(CHAT, &body).status(), 200);
}

#[test]
fn unread_answers_fill_their_pool_and_no_more() {
    crate::only_if_thorough!();
    let sandbox = Sandbox::new(&Model::small());
    let server = small_server(&sandbox);
    let text = "x 7,".repeat(MIB as usize / 4);
    for (path, body) in [
        ("/tokenize", json!({ "content": text, "with_pieces": true })),
        ("/apply-template", json!({ "messages": [{ "role": "user", "content": text.repeat(3) }] })),
    ] {
        let mut unread = Vec::new();
        let statuses = [(); 10].map(|()| {
            let mut connection = server.begin(path, &body);
            let status = connection.status();
            unread.push(connection);
            status
        });
        assert!(statuses.contains(&200) && statuses[9] == 429, "{path}: {statuses:?}");
        assert_healthy_and_within_ram(&server);
    }
}

#[test]
fn the_longest_text_is_tokenized_in_a_small_address_space() {
    if lacks_linux() {
        return;
    }
    let sandbox = Sandbox::new(&Model::small());
    let mut server =
        Server::of(sandbox.on_model("serve --port 0 -t 4").limit(Resource::AddressSpace, 600 * MIB));
    server.process.wait_for("ready");
    let answer = server.post("/tokenize", &json!({ "content": "e".repeat(2 * MIB as usize) })).json();
    assert!(answer["tokens"].as_array().unwrap().len() > 100_000);
    server.post(CHAT, &chat(json!({ "max_tokens": 2 }))).json();
}
