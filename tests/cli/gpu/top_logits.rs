//! A card picks the best logits, and the sampler chooses from those what it would have chosen from all.

use super::or_skip;
use crate::support::sandbox::Sandbox;
use crate::support::shaped::{GPT_OSS, Shaped};

#[test]
fn the_best_logits_give_the_same_text_as_all_for_a_small_download() {
    // That is three parts of unequal lengths.
    const VOCABULARY: usize = 16_400;
    const TOKENS: u64 = 12;
    let model = Shaped::narrow(GPT_OSS).blocks(1).experts(4).vocabulary(VOCABULARY).model();
    let sandbox = or_skip!(Sandbox::new(&model).with_fake_cards("64M"));
    let run = |flags: &str| {
        let flags =
            format!("--temp 4 --min-p 0 --repeat-penalty 2 --seed 1 --no-profile -n {TOKENS} {flags}");
        let text = sandbox.generate(&flags).json()["text"].as_str().unwrap().to_owned();
        let report = sandbox.report();
        let card = &report.0["cards"][0];
        let bytes = ["bytes_downloaded", "mapped_bytes_written"].iter().filter_map(|key| card[key].as_u64());
        (text, bytes.sum::<u64>())
    };
    let (text, bytes) = run("");
    // A bias needs all logits, even if it changes nothing.
    let (expected, all_bytes) = run("--logit-bias 5+0");
    assert!(text.len() > 20 && text == expected, "{text:?} and {expected:?}");
    assert!(all_bytes - bytes >= TOKENS * (4 * VOCABULARY as u64 - 2048), "{bytes} and {all_bytes}");
}
