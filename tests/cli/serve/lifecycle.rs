//! Loading, idling, sleeping and stopping.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, chat, completion, streamed};
use crate::support::cards::column;
use crate::support::machine::{MADE_UP, Machine};
use crate::support::model::Model;
use crate::support::page_cache::PageCache;
use crate::support::process::wait_until;
use crate::support::sandbox::Sandbox;
use crate::support::system::{self, Call, Memory, Resource, Signal, lacks_linux};
use crate::support::{GIB, MIB, assert_mentions, between, number};

#[test]
fn it_is_ready_only_when_warm_and_warms_again_what_is_evicted() {
    let model = Model::with_large_experts(32);
    let sandbox = Sandbox::new(&model);
    let Some(cache) = PageCache::cold(&sandbox.model()) else { return };
    let count = model.expert_count() as usize;
    // Planning reads `meminfo`. Making that file a pipe holds the server in its loading state until the test writes to it.
    let machine = Machine::new(&sandbox, 1);
    let pipe = sandbox.path("machine/proc/meminfo");
    let memory = std::fs::read(&pipe).unwrap();
    std::fs::remove_file(&pipe).unwrap();
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    // Evicting writes the file's bytes again, which the server must not take for a change.
    let command = sandbox.on_model(&format!("serve --port 0 -t 1 {MADE_UP}")).deny(Call::InotifyInit);
    let mut server = Server::of(command);
    let body = server.get("/health").refusal(503, &["loading"]);
    assert_eq!((&body["state"], &body["progress"]["experts"]), (&json!("loading"), &json!(0)));
    server.post(CHAT, &chat(json!({}))).refusal(503, &["/health"]);
    let mut writer = std::fs::File::create(&pipe).unwrap();
    std::fs::remove_file(&pipe).unwrap();
    machine.available(48 * GIB);
    writer.write_all(&memory).unwrap();
    drop(writer);

    wait_until("it is ready", || server.get("/health").status == 200);
    assert_eq!(cache.resident_experts().len(), count);
    let read = server.metric("disk_read_bytes_total");
    let faults = server.process.major_faults();
    assert!(read > model.expert_bytes() as f64 / 2.0);
    server.post(COMPLETIONS, &completion(&[9], 50)).json();
    server.wait_for_metric("requests_running", 0);
    assert_eq!(server.metric("disk_read_bytes_total"), read);
    assert!(server.process.major_faults() < faults + 20);
    let residency = server.get("/residency").json();
    assert_eq!(column(&residency["tiers"], "bytes"), [0, model.expert_bytes()]);
    assert!(residency["layers"][2]["heat"].as_array().unwrap().iter().any(|heat| number(heat) > 1.0));
    let [total, cpu, gpu, link] =
        ["total", "cpu", "gpu", "link"].map(|part| number(&residency["seconds"][part]));
    assert!(0.0 < cpu && cpu < total && gpu + link == 0.0, "{}", residency["seconds"]);
    assert!(number(&residency["resident_bytes"]) > model.expert_bytes() as f64);
    let brief = server.get("/residency?layers=false").json();
    assert!(brief.get("layers").is_none() && brief["load_id"].is_string(), "{brief}");

    server.process.pause();
    assert!(cache.evict() < count);
    server.process.resume();
    server.process.wait_for("evicted experts again");
    wait_until("all are back", || cache.resident_experts().len() == count);
}

#[test]
fn it_sleeps_and_wakes_with_a_new_plan_or_says_what_is_short() {
    let model = Model::with_large_experts(64);
    let sandbox = Sandbox::new(&model);
    let machine = Machine::new(&sandbox, 1);
    let cache = PageCache::cold(&sandbox.model());
    let mut server = Server::start(&sandbox, &format!("{MADE_UP} --no-mmap --sleep-idle-seconds 0.3"));
    let answer = |server: &Server| server.post(COMPLETIONS, &completion(&[9], 20));
    let text = answer(&server).json()["choices"][0]["text"].clone();
    assert!(text.is_string());
    let is_asleep = |server: &Server| server.get("/health").json()["state"] == "sleeping";
    wait_until("it sleeps", || is_asleep(&server));
    let peak = server.process.memory_bytes(Memory::Peak);
    wait_until("the arena is free", || {
        system::is_wine()
            || server.process.memory_bytes(Memory::Resident) < peak - model.expert_bytes() * 3 / 4
    });
    if let Some(cache) = cache {
        wait_until("the page cache has it", || cache.resident_experts().len() as u64 == model.expert_count());
    }
    assert_eq!(server.metric("tier_experts{tier=\"RAM\"}"), 0.0);
    assert!(server.post("/tokenize", &json!({ "content": "a" })).status == 200 && is_asleep(&server));

    if lacks_linux() {
        return assert_eq!(answer(&server).json()["choices"][0]["text"], text);
    }
    machine.available(20 * MIB);
    answer(&server).refusal(503, &["cannot wake", "short", "--ram"]);
    machine.available(GIB);
    assert_eq!(answer(&server).json()["choices"][0]["text"], text);
    assert!(number(&server.get("/props").json()["plan"]["host"]["budget_bytes"]) < GIB as f64);
    server.wait_for_metric("generated_tokens_total", 40);
    server.process.wait_for("cannot wake");
}

#[test]
fn sleep_gives_the_cards_back() {
    let Some(sandbox) = Sandbox::new(&Model::small()).with_fake_cards("16M") else { return };
    let server = Server::start(&sandbox, "-c 128 --sleep-idle-seconds 0.3");
    let plans = [(); 2].map(|()| {
        wait_until("it sleeps", || server.get("/props").json()["is_sleeping"] == true);
        server.post(COMPLETIONS, &completion(&[9], 2)).json();
        server.get("/props").json()["plan"]["gpus"].clone()
    });
    assert!(plans[0] == plans[1] && number(&plans[0][0]["experts"]) > 0.0, "{plans:?}");
    server.process.signal(Signal::Terminate);
    assert!(server.process.finish().0.success());
    assert!(sandbox.report().by_card("peak_bytes")[0] < 2 * column(&plans[0], "total_bytes")[0]);
}

#[test]
fn a_lost_card_fails_the_request_with_its_cause_and_ends_the_server() {
    crate::only_if_thorough!();
    let sandbox = || Sandbox::new(&Model::recorded("qwen3moe-mixed"));
    let on_hip = "FAKE_CUDA_CAPABILITY=gfx906 FAKE_CUDA_FAIL=cuGraphLaunch:60";
    for (sandbox, flags, cause) in [
        (sandbox().with_fake_cards("64M"), on_hip, "hipErrorLaunchFailure"),
        (sandbox().with_watched_lavapipe(), "WATCHED_LOSS=60", "VK_ERROR_DEVICE_LOST"),
    ] {
        let Some(sandbox) = sandbox else { continue };
        let server = Server::start(&sandbox, &format!("{flags} -c 256"));
        server.post(COMPLETIONS, &completion(&[9], 2)).json();
        server.post(COMPLETIONS, &completion(&[9], 100)).refusal(500, &[cause]);
        let (status, said) = server.process.finish();
        assert!(status.code() == Some(1) && said.contains(cause), "{said}");
    }
}

#[test]
fn a_signal_drains_and_saves_the_profile() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 4096 --profile heat.json");
    let mut connection = server.begin(COMPLETIONS, &streamed(completion(&[9], 1500)));
    connection.read_until("data:");
    let _idle = TcpStream::connect(&server.address).unwrap();
    server.process.signal(Signal::Terminate);
    let Server { mut process, client } = server;
    process.wait_for("stopping");
    assert!(TcpStream::connect(&client.address).is_err());
    assert!(connection.read_until("[DONE]").contains("\"completion_tokens\":1500"));
    assert!(process.finish().0.success());
    assert_eq!(serde_json::from_slice::<Value>(&sandbox.read("heat.json")).unwrap()["tokens"], 1500);
}

#[test]
fn a_model_that_cannot_load_ends_it_with_the_cause() {
    let sandbox = Sandbox::new(&Model::small());
    let output = sandbox.on_model("serve --port 0 --ram 1M").exits_with(1);
    assert!(output.stderr.contains("error: the model does not fit"), "{}", output.stderr);
}

#[test]
fn with_few_open_files_it_either_answers_or_names_the_limit() {
    if lacks_linux() {
        return;
    }
    let sandbox = Sandbox::new(&Model::small());
    let command = |files| sandbox.on_model("serve --port 0 -t 1").limit(Resource::OpenFiles, files);
    for files in [8, 10, 12, 14, 16, 20] {
        let said = command(files).exits_with(1).stderr;
        assert!(
            between(&said, "error: ", "\n").contains("ulimit -n") && !said.contains("ready"),
            "{files}: {said}"
        );
    }

    let mut server = Server::of(command(40));
    assert_mentions(&server.process.wait_for("connected at once"), &["ulimit -n"]);
    server.process.wait_for("ready");
    let body = chat(json!({ "max_tokens": 2 }));
    let connections: Vec<_> = (0..40).map(|_| server.begin(CHAT, &body)).collect();
    let statuses: Vec<_> = connections.into_iter().map(|mut connection| connection.status()).collect();
    assert!(
        statuses.contains(&200) && statuses.iter().all(|status| [200, 429].contains(status)),
        "{statuses:?}"
    );
}

#[test]
fn a_client_that_stops_sending_is_given_up_after_the_timeout() {
    let sandbox = Sandbox::new(&Model::small());
    let server = Server::start(&sandbox, "-c 256 --timeout 1");
    let mut stream = TcpStream::connect(&server.address).unwrap();
    stream.write_all(b"POST /tokenize HTTP/1.0\r\ncontent-length: 9\r\n\r\n{").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert_mentions(&answer, &[" 408 ", "within 1 s"]);
}
