//! The crate as a library.

use preheat::{Error, Message, Options, Sampling};
use serde_json::json;

use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

#[test]
fn the_library_loads_warms_and_answers_as_the_command_does() {
    let sandbox = Sandbox::new(&Model::recorded("qwen35moe"));
    let mut options = Options::default();
    (options.context, options.threads, options.cpu_only, options.no_profile) =
        (Some(256), Some(1), true, true);
    let mut model = preheat::Model::load(sandbox.model(), &options).unwrap();
    let expected = sandbox.on_model("run -sys Hush -p hello -n 12 -s 4 --json").json();
    let sampling = Sampling { seed: Some(4), ..Sampling::default() };
    // The second reuses the first, and the third comes after a warmup has overwritten it.
    for warms in [true, false, true] {
        if warms {
            let report = model.warm().unwrap();
            assert!(report.experts_run == report.experts_total && report.experts_total > 0);
        }
        let (chat, mut streamed) = ([Message::System("Hush"), Message::User("hello")], String::new());
        let answer = model.generate(&chat, sampling, 12, |text| streamed += text).unwrap();
        assert_eq!(json!([answer.tokens, answer.content]), json!([expected["tokens"], expected["content"]]));
        assert!(streamed == answer.content && !answer.is_complete);
    }

    let long = model.generate(&[Message::User(&"#".repeat(300))], sampling, 1, |_| ());
    assert!(matches!(long, Err(Error::Input(why)) if why.contains("the context holds 256")));
    options.ram_bytes = Some(1 << 20);
    assert!(matches!(preheat::Model::load(sandbox.model(), &options), Err(Error::Memory(_))));
    options.threads = Some(0);
    assert!(matches!(preheat::Model::load(sandbox.model(), &options), Err(Error::Input(_))));
}
