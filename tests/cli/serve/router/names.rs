//! Which models are offered, and under which names.

use serde_json::json;

use super::super::{COMPLETIONS, MESSAGES, Server, chat};
use super::{question, router, two_small_models};
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

#[test]
fn a_folder_offers_its_files_and_its_folders_and_what_arrives_later() {
    let sandbox = two_small_models();
    let file = sandbox.read("model.gguf");
    for name in [
        "Loud.GGUF",
        "vision/v-Q8_0.gguf",
        "vision/mmproj-F16.gguf",
        "vision/v-f16.imatrix.gguf",
        "._a.gguf",
        "c.gguf.part",
        "x/1.gguf",
        "x/2.gguf",
    ] {
        sandbox.write(&format!("models/{name}"), &file);
    }
    std::fs::create_dir(sandbox.path("models/split")).unwrap();
    Model::small().write_shards(&sandbox.path("models/split"), 3);
    let server = router(&sandbox, "");
    assert_eq!(server.listed(None), ["1", "2", "Loud", "a", "b", "split", "vision"]);
    assert_eq!(server.ask("SPLIT:latest")["choices"], server.ask("loud")["choices"]);

    server.post(COMPLETIONS, &question("new", 1, 1)).refusal(404, &["\"new\"", "Loud, a, b"]);
    server.post(MESSAGES, &chat(json!({ "max_tokens": 1 }))).refusal(400, &["`model` is missing", "a, b"]);
    sandbox.write("models/new.gguf", &file);
    assert_eq!(server.ask("new")["model"], "new");
    sandbox.preheat("serve --port 0 --models-dir missing").fails(&["missing", "--models-dir"]);
}

#[test]
fn a_presets_sections_are_models_whose_flags_lose_only_to_the_command_line() {
    let sandbox = two_small_models();
    let preset = "\u{feff}version = 1\n[*]\nc = 256\ntop-k = 5\n\n; the folder's\n[A]\ntemp = 0.25\n\n\
                  [custom]\nmodel = models/b.gguf\nc = 128\ntop-k = 6\nalias = gpt-4, other\n";
    sandbox.write("p.ini", preset.replace('\n', "\r\n"));
    let server = router(&sandbox, "--models-preset p.ini --top-k 7");
    assert_eq!(server.listed(None), ["A", "b", "custom"]);
    let settings = |name: &str| {
        let props = server.get(&format!("/props?model={name}")).json();
        let params = &props["default_generation_settings"]["params"];
        json!([
            props["model_alias"],
            props["plan"]["context"],
            params["temperature"] == 0.25,
            params["top_k"]
        ])
    };
    assert_eq!(settings("a"), json!(["A", 256, true, 7]));
    assert_eq!(settings("b"), json!(["b", 256, false, 7]));
    assert_eq!(settings("other"), json!(["custom", 128, false, 7]));
}

#[test]
fn without_flags_it_offers_what_has_been_downloaded() {
    let sandbox = Sandbox::new(&Model::small());
    let server =
        Server::of(sandbox.preheat(
            "serve --port 0 -t 1 HF_HUB_CACHE=hub HF_HOME=home XDG_CACHE_HOME=home LOCALAPPDATA=home",
        ));
    server.post(COMPLETIONS, &question("any", 1, 1)).refusal(404, &["no models", "preheat pull"]);

    let commit = "1".repeat(40);
    sandbox.write("hub/models--maker--tiny-GGUF/refs/main", &commit);
    for name in ["tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf", "mmproj-F16.gguf", "tiny-Q2_K-00001-of-00002.gguf"] {
        sandbox.write(
            &format!("hub/models--maker--tiny-GGUF/snapshots/{commit}/{name}"),
            sandbox.read("model.gguf"),
        );
    }
    sandbox.add_to_ollama("registry.ollama.ai/library/small/1b", &[("params", r#"{"top_k": 3}"#)]);
    assert_eq!(server.listed(None), ["maker/tiny-GGUF:Q4_K_M", "maker/tiny-GGUF:Q8_0", "small:1b"]);
    assert_eq!(server.ask("hf.co/maker/tiny-GGUF:q8_0")["choices"], server.ask("small:1b")["choices"]);
    assert_eq!(server.get("/props?model=small").json()["default_generation_settings"]["params"]["top_k"], 3);

    // Beside a folder, a download is listed only once it has been asked for.
    sandbox.write("models/a.gguf", sandbox.read("model.gguf"));
    let server = router(&sandbox, "HF_HUB_CACHE=hub");
    assert_eq!(server.listed(None), ["a"]);
    server.ask("small:1b");
    assert_eq!(server.listed(None), ["a", "small:1b"]);
}
