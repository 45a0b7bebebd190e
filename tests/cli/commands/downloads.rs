//! `list` and `rm`, on caches in the layouts of Hugging Face's client, llama.cpp and Ollama.

use std::fs;

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::support::assert_mentions;
use crate::support::model::Model;
use crate::support::process::Preheat;
use crate::support::sandbox::Sandbox;
use crate::support::system;

const REPOSITORY: &str = "hf/hub/models--u--m";
const IMPORTS: &str = "hf/assets/preheat/models--u--m";

struct Cache(Sandbox);

fn hash(text: &str) -> String {
    format!("{:x}", Sha256::digest(text))
}

fn blob(content: &str) -> String {
    format!("{REPOSITORY}/blobs/{}", hash(content))
}

impl Cache {
    fn new() -> Self {
        Self(Sandbox::new(&Model::small()))
    }

    /// Stores a file in the commit of a branch, with a hard link where there are no symbolic ones.
    fn add(&self, branch: &str, path: &str, content: &str) {
        self.add_to_commit(&hash(branch)[..40], path, content);
        self.0.write(&format!("{REPOSITORY}/refs/{branch}"), &hash(branch)[..40]);
    }

    fn add_to_commit(&self, commit: &str, path: &str, content: &str) {
        self.0.write(&blob(content), content);
        let link = self.0.path(&format!("{REPOSITORY}/snapshots/{commit}/{path}"));
        fs::create_dir_all(link.parent().unwrap()).unwrap();
        let target = format!("{}blobs/{}", "../".repeat(path.split('/').count() + 1), hash(content));
        if !system::IS_LINUX || !system::symlink(target, &link) {
            fs::hard_link(self.0.path(&blob(content)), link).unwrap();
        }
    }

    fn preheat(&self, line: &str) -> Preheat {
        self.0.preheat(&format!("{line} HF_HOME=hf XDG_CACHE_HOME=xdg"))
    }

    fn has(&self, path: &str) -> bool {
        self.0.path(path).exists()
    }

    /// The name, the kind, the size and the completeness of each entry.
    fn list(&self) -> Value {
        let rows = self.preheat("list --json").json();
        let brief = |row: &Value| {
            assert!(self.has(row["path"].as_str().unwrap()), "{row}");
            json!([row["name"], row["kind"], row["bytes"], row["complete"]])
        };
        rows.as_array().unwrap().iter().map(brief).collect()
    }
}

#[test]
fn rm_takes_one_download_and_leaves_what_others_use() {
    let cache = Cache::new();
    assert_eq!(cache.list(), json!([]));
    cache.add("main", "Q4_0/m-00001-of-00002.gguf", "head");
    cache.add("main", "Q4_0/m-00002-of-00002.gguf", "four bits");
    cache.add("main", "m-Q8_0-00001-of-00003.gguf", "head");
    cache.add("main", "mmproj-Q8_0.gguf", "eyes");
    cache.add("main", "mtp-m-Q4_0.gguf", "next");
    cache.add_to_commit(&"a".repeat(40), "Q4_0/m-00002-of-00002.gguf", "older");
    cache.add("beta", "m-Q4_0.gguf", "beta");
    let expected = json!([
        ["u/m:Q4_0", "download", 18, true],
        ["u/m:Q8_0", "download", 4, false],
        ["u/m:mmproj-Q8_0.gguf", "download", 4, true],
        ["u/m:mtp-m-Q4_0.gguf", "download", 4, true],
        ["u/m@beta:Q4_0", "download", 4, true],
    ]);
    assert_eq!(cache.list(), expected);
    assert_mentions(&cache.preheat("list").succeeds().stdout, &["u/m:Q4_0", "18 B", "1 of 3 files"]);

    cache.preheat("rm u/m").fails(&["several", "u/m:Q4_0", "u/m:Q8_0"]);
    cache.preheat("rm u/m:Q4_0 u/m:Q4").fails(&["u/m:Q4 is not in the cache"]);
    cache.preheat("rm u/other").fails(&["preheat list"]);
    cache.preheat("rm ../hf").fails(&["not a repository"]);
    assert_eq!(cache.list(), expected);

    assert_mentions(&cache.preheat("rm U/m:q4_0").succeeds().stdout, &["u/m:Q4_0 (18 B, of which 4 B stays"]);
    assert_eq!(
        ["head", "four bits", "older", "beta"].map(|it| cache.has(&blob(it))),
        [true, false, false, true]
    );
    assert_eq!(cache.list(), json!(expected.as_array().unwrap()[1..]));

    cache.preheat("rm u/m:Q8_0 u/m:mmproj-Q8_0.gguf u/m:mtp-m-Q4_0.gguf u/m:q8_0").succeeds();
    assert!(!cache.has(&format!("{REPOSITORY}/refs/main")));
    cache.preheat("rm u/m@beta").succeeds();
    assert!(!cache.has(REPOSITORY) && cache.has("hf/hub"));
}

#[test]
fn rm_takes_partial_downloads_that_nobody_is_writing() {
    let cache = Cache::new();
    let foreign = [blob("c") + ".incomplete", blob("d") + ".downloadInProgress"];
    foreign.iter().for_each(|path| cache.0.write(path, "theirs"));
    cache.add("main", "model.safetensors", "weights of another program's");
    cache.0.write(&(blob("a") + ".incomplete"), "GGUF");
    cache.0.write(&(blob("b") + ".sparse.incomplete"), [0; 1000]);
    let holes = r#"[{"start":100,"end":900},{"start":1000,"end":5000}]"#;
    cache.0.write(&(blob("b") + ".sparse.json"), holes);
    assert_eq!(cache.list(), json!([["u/m:partial", "partial", 4 + 200 + holes.len(), false]]));

    let lock = format!("hf/hub/.locks/models--u--m/{}.lock", hash("a"));
    cache.0.write(&lock, "");
    let download = fs::File::open(cache.0.path(&lock)).unwrap();
    download.lock().unwrap();
    cache.preheat("rm u/m:partial").fails(&["another process"]);
    assert!(cache.has(&(blob("b") + ".sparse.incomplete")));
    download.unlock().unwrap();

    cache.preheat("rm u/m").succeeds();
    assert_eq!(cache.list(), json!([]));
    assert!(foreign.iter().all(|path| cache.has(path)) && cache.has(&blob("weights of another program's")));
}

#[test]
fn rm_takes_an_import_and_its_safetensors_apart() {
    let cache = Cache::new();
    cache.add("main", "model.safetensors", "weights");
    cache.add("main", "config.json", "{}");
    let current = hash("sources");
    cache.0.write(&format!("{IMPORTS}/import-v1/current"), &current);
    cache.0.write(&format!("{IMPORTS}/import-v1/{current}/m-Q8_0.gguf"), "new");
    cache.0.write(&format!("{IMPORTS}/import-v1/{}/m-Q8_0.gguf", hash("earlier")), "earlier");
    cache.0.write(&format!("{IMPORTS}/import-v0/{current}/F16/m-F16.gguf"), "half");
    let safetensors = json!(["u/m:safetensors", "safetensors", 7, true]);
    assert_eq!(
        cache.list(),
        json!([safetensors, ["u/m:F16", "import", 4, false], ["u/m:Q8_0", "import", 10, true]])
    );
    cache.preheat("rm u/m:Q8_0").succeeds();
    cache.preheat("rm u/m").succeeds();
    assert_eq!(cache.list(), json!([safetensors]));
    cache.preheat("rm u/m").fails(&["u/m:safetensors"]);
    cache.preheat("rm u/m:safetensors").succeeds();
    assert!(!cache.has(&blob("weights")) && cache.has(&blob("{}")));
}

#[test]
fn the_stores_of_ollama_and_of_old_llama_cpp_are_listed_and_never_changed() {
    let cache = Cache::new();
    cache.0.add_to_ollama("registry.ollama.ai/library/tiny/latest", &[]);
    cache.0.write("xdg/llama.cpp/manifest=u=m=latest.json", r#"{"ggufFile":{"rfilename":"m-Q4_0.gguf"}}"#);
    cache.0.write("xdg/llama.cpp/u_m_m-Q4_0.gguf", "flat");
    let foreign = json!([
        ["u/m:Q4_0", "llama.cpp", 4, true],
        ["tiny:latest", "ollama", cache.0.read("model.gguf").len(), true]
    ]);
    // A download that was found in the old cache is a link to the file there.
    cache.add("main", "m-Q4_0.gguf", "flat");
    fs::remove_file(cache.0.path(&blob("flat"))).unwrap();
    fs::hard_link(cache.0.path("xdg/llama.cpp/u_m_m-Q4_0.gguf"), cache.0.path(&blob("flat"))).unwrap();
    cache.preheat("rm u/m:Q4_0").succeeds();

    cache.preheat("rm u/m:Q4_0").fails(&["llama.cpp", "u_m_m-Q4_0.gguf"]);
    cache.preheat("rm tiny").fails(&["`ollama rm tiny`"]);
    assert_eq!(cache.list(), foreign);
    let table = cache.preheat("list").succeeds().stdout;
    for line in ["ls", "-cl", "--cache-list", "run -cl", "serve --cache-list"] {
        assert_eq!(cache.preheat(line).succeeds().stdout, table, "{line}");
    }
}
