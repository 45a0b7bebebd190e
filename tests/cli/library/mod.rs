//! The crate as a library.

mod answers;
mod memory;
pub mod reciting;

use preheat::{Error, Message, Options, Sampling};
use serde_json::json;

use crate::support::assert_mentions;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

/// Options that leave the machine's GPUs and the user's profiles alone.
fn options() -> Options {
    let mut options = Options::default();
    options.context = Some(256);
    options.threads = Some(1);
    options.cpu_only = true;
    options.no_profile = true;
    options
}

/// Checks that an error is about the caller's input, and mentions these parts.
#[track_caller]
fn assert_refused<T>(result: preheat::Result<T>, parts: &[&str]) {
    match result.err() {
        Some(Error::Input(message)) => assert_mentions(&message, parts),
        other => panic!("expected a refusal, not {other:?}"),
    }
}

#[test]
fn the_library_loads_warms_and_answers_as_the_command_does() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let mut model = preheat::Model::load(sandbox.model(), &options()).unwrap();
    let expected = sandbox.on_model("run -sys Hush -p hello -n 12 -s 4 --json").json();
    let sampling = Sampling { seed: Some(4), ..Sampling::default() };
    // The second reuses the first, and the third comes after a warmup has overwritten it.
    for warms in [true, false, true] {
        if warms {
            let report = model.warm().unwrap();
            assert!(report.experts_run == report.experts_total && report.experts_total > 0);
        }
        let chat = [Message::System("Hush"), Message::User("hello")];
        let mut streamed = String::new();
        let answer = model.generate(&chat, sampling, 12, |text| streamed += text).unwrap();
        assert_eq!(json!([answer.tokens, answer.content]), json!([expected["tokens"], expected["content"]]));
        assert!(streamed == answer.content && !answer.is_complete);
        assert_eq!(answer.cached_tokens == 0, warms);
    }
}

#[test]
fn the_default_sampling_is_the_models_own() {
    let mut file = Model::small();
    file.metadata.set("general.sampling.top_k", 1i32);
    let sandbox = Sandbox::new(&file);
    let mut model = preheat::Model::load(sandbox.model(), &options()).unwrap();
    assert_eq!(model.sampling(), Sampling { top_k: 1, ..Sampling::default() });
    let mut tokens = |sampling| {
        let mut request = preheat::Request::new([Message::User("hello")]);
        request.sampling = sampling;
        request.max_tokens = Some(24);
        model.answer(&request).unwrap().tokens
    };
    let usual = Sampling { seed: Some(4), ..Sampling::default() };
    let greedy = tokens(Some(Sampling { temperature: 0.0, ..usual }));
    assert_eq!(tokens(None), greedy);
    assert_ne!(tokens(Some(usual)), greedy);
}

#[test]
fn errors_give_their_remedies_in_the_librarys_terms() {
    let sandbox = Sandbox::new(&Model::small());
    let load = |change: fn(&mut Options)| {
        let mut options = options();
        change(&mut options);
        preheat::Model::load(sandbox.model(), &options)
    };
    let Err(Error::Memory(message)) = load(|options| options.ram_bytes = Some(1 << 20)) else {
        panic!("it fits")
    };
    assert_mentions(&message, &["does not fit", "Options::ram_bytes"]);
    let Err(Error::Memory(message)) = load(|options| options.expert_ram_bytes = Some(1)) else {
        panic!("it fits")
    };
    assert_mentions(&message, &["Options::expert_ram_bytes"]);
    assert_refused(load(|options| options.threads = Some(0)), &["0 threads"]);
    assert_refused(
        load(|options| options.chat_template = Some("absent".into())),
        &["Options::chat_template"],
    );

    let mut model = load(|_| ()).unwrap();
    let long = "#".repeat(300);
    assert_refused(
        model.generate(&[Message::User(&long)], Sampling::default(), 1, |_| ()),
        &["the context holds 256", "Options::context"],
    );
    let sampling = Sampling { top_p: 2.0, ..Sampling::default() };
    assert_refused(sampling.validate(), &["top_p is 2"]);
    assert_refused(model.generate(&[Message::User("hello")], sampling, 1, |_| ()), &["top_p is 2"]);
}
