//! Clients that leave, lag, crowd and compete for the context.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Client, MESSAGES, Server, chat, completion, streamed, tokens, with};
use crate::support::model::Model;
use crate::support::process::wait_until;
use crate::support::sandbox::Sandbox;
use crate::support::system::Memory;
use crate::support::{assert_mentions, number};

/// With this, a whole context takes many minutes.
const LONG: &str = "-c 200000 -ub 4";

#[test]
fn work_stops_when_the_client_leaves_the_queue_a_prefill_or_a_decode() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, &format!("{LONG} -np 1 --queue 1 --sse-ping-interval 0.05"));
    let mut left = 0;
    for (prompt, is_streamed) in [(150_000, true), (150_000, false), (3, true), (3, false)] {
        let body = |seed| with(completion(&tokens(seed, prompt), -1), json!({ "stream": is_streamed }));
        let mut running = server.begin(COMPLETIONS, &body(left as usize));
        server.wait_for_metric("requests_running", 1);
        if is_streamed && prompt > 3 {
            let head =
                running.read_until("\r\n") + &running.read_until("event-stream") + &running.read_until(":\n");
            assert!(head.contains("200 OK") && !head.contains("data:"), "{head}");
        }
        let queued = server.begin(COMPLETIONS, &body(left as usize + 1));
        server.wait_for_metric("requests_waiting", 1);
        let full = server.post(CHAT, &chat(json!({})));
        full.refusal(429, &["2 requests", "--queue"]);
        assert_eq!((full.header("retry-after"), server.get("/health").status), (Some("1"), 200));

        for (connection, gauge) in [(queued, "requests_waiting"), (running, "requests_running")] {
            drop(connection);
            left += 1;
            server.wait_for_metric("abandoned_requests_total", left);
            server.wait_for_metric(gauge, 0);
        }
    }
    assert!(server.metric("computed_tokens_total") < 150_000.0);
    assert_eq!(server.metric("kv_pages_in_use"), 0.0);
}

#[test]
fn a_reader_that_lags_stalls_nobody_and_is_cut_off() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, LONG);
    let mut slow =
        server.begin(COMPLETIONS, &streamed(with(completion(&[9], -1), json!({ "logprobs": 64 }))));
    wait_until("it has begun", || server.metric("generated_tokens_total") > 0.0);
    assert_eq!(server.post(COMPLETIONS, &completion(&[8], 50)).json()["usage"]["completion_tokens"], 50);
    server.wait_for_metric("requests_running", 0);
    assert!(server.metric("generated_tokens_total") < 5000.0);
    assert_mentions(&slow.read_until("\"error\""), &["256.0 KiB behind"]);
}

#[test]
fn two_requests_that_fit_only_alone_both_finish() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 1024 --cache-ram 0");
    let text =
        |client: &Client, body: &Value| client.post(COMPLETIONS, body).json()["choices"][0]["text"].clone();
    // First their prompts do not fit together, and then their answers.
    for (prompt, count) in [(700, 300), (10, 900)] {
        let bodies = [1, 2].map(|seed| completion(&tokens(seed + prompt, prompt), count));
        let client = &server.client;
        let together = std::thread::scope(|scope| {
            bodies
                .each_ref()
                .map(|body| scope.spawn(|| client.post(COMPLETIONS, body).json()))
                .map(|it| it.join().unwrap())
        });
        for (answer, body) in together.iter().zip(&bodies) {
            assert_eq!(answer["usage"]["completion_tokens"], count);
            assert_eq!(answer["choices"][0]["text"], text(client, body));
        }
    }
    assert!(server.metric("preemptions_total") > 0.0);
}

/// Sends the request of this number, and returns its status, or 0 if it left.
fn send_mixed(client: &Client, index: usize) -> u16 {
    let length = 1 + index * 7 % 40;
    let is_streamed = (index / 10).is_multiple_of(2);
    let talk = json!([{ "role": "system", "content": "be short" }, { "role": "user", "content": index.to_string() }]);
    let talk = chat(json!({ "messages": talk, "max_tokens": 4, "temperature": 1, "seed": index }));
    let spoiled = ["messages", "tools", "top_k", "stop"][index / 20 % 4];
    let (path, body, expected) = match index % 10 {
        0 => (CHAT, talk, 200),
        1 => (MESSAGES, talk, 200),
        2 => (CHAT, with(talk, json!({ "json_schema": { "type": "object" } })), 200),
        3 => (COMPLETIONS, with(completion(&tokens(index, length), 4), json!({ "logprobs": 3 })), 200),
        4 => (COMPLETIONS, completion(&tokens(index % 3, 253 + index / 20 % 4), -1), 200),
        5 => (COMPLETIONS, completion(&tokens(index, 256 + length), 1), 400),
        6 => (CHAT, with(talk, json!({ spoiled: [[index]] })), 400),
        7 => {
            let cut = &talk.to_string().into_bytes()[..length];
            return client.call("POST", CHAT, &[], cut).status;
        }
        kind => {
            let body = with(completion(&tokens(index, length), -1), json!({ "stream": is_streamed }));
            let mut connection = client.begin(COMPLETIONS, &body);
            if kind == 8 && is_streamed {
                connection.read_until("\r\n");
            }
            return 0;
        }
    };
    let response = client.post(path, &with(body, json!({ "stream": is_streamed })));
    assert_eq!(response.status, expected, "request {index}: {}", response.text);
    assert!(
        expected != 200 || response.text.contains("\"usage\"") && !response.text.contains("\"error\""),
        "{response:?}"
    );
    response.status
}

#[test]
fn two_thousand_mixed_requests_leave_it_healthy_and_within_its_plan() {
    crate::only_if_thorough!();
    const CLIENTS: usize = 7;
    let model = Model::small();
    let sandbox = Sandbox::new(&model);
    let server =
        Server::start(&sandbox, &format!("-c 256 --cache-ram 1 --expert-ram {}", model.expert_bytes() / 2));
    let client = &server.client;
    let mut statuses = BTreeMap::new();
    std::thread::scope(|scope| {
        let share =
            |first| move || (first..2000).step_by(CLIENTS).map(|index| send_mixed(client, index)).collect();
        let threads: Vec<_> = (0..CLIENTS).map(|first| scope.spawn(share(first))).collect();
        let all = threads.into_iter().flat_map(|thread| -> Vec<u16> { thread.join().unwrap() });
        for status in all {
            *statuses.entry(status).or_insert(0) += 1;
        }
    });
    assert_eq!(statuses, [(0, 400), (200, 1000), (400, 600)].into());
    wait_until("all work has ended", || {
        client.metric("requests_running") + client.metric("requests_waiting") == 0.0
    });
    assert!(!client.get("/metrics").text.contains("status=\"500\"") && client.get("/health").status == 200);
    assert!(client.metric("tier_hits_total{tier=\"disk\"}") > 0.0 && client.metric("kv_pages_in_use") == 0.0);
    assert!(client.metric("prompt_cache_bytes") <= f64::from(1 << 20));
    let planned = number(&client.get("/props").json()["plan"]["host"]["total_bytes"]) as u64;
    let peak = server.process.memory_bytes(Memory::Peak);
    assert!(peak <= planned, "{peak} of {planned}");
}
