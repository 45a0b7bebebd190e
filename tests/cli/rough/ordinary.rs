//! Text files as editors save them, and paths as people name them.

use std::os::unix::fs::symlink;

use super::shell;
use crate::support::model::Model;
use crate::support::sandbox::Sandbox;

/// The same text with a byte-order mark, with CRLF, in UTF-16, and with no last line end.
fn saved_otherwise(text: &str) -> [Vec<u8>; 5] {
    let windows = format!("\u{FEFF}{}", text.replace('\n', "\r\n"));
    let utf16 = |bytes: fn(u16) -> [u8; 2]| windows.encode_utf16().flat_map(bytes).collect();
    [
        format!("\u{FEFF}{text}").into(),
        text.replace('\n', "\r\n").into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        text.trim_end().into(),
    ]
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let sandbox = Sandbox::new(&Model::small());
    let prose = "Un café?\nTwo more, 北京.\n";
    // Each command writes the file `out`, whose contents depend on every token of the text.
    for (text, command) in [
        (prose, "run -n 2 --temp 0 --no-profile --trace out -f"),
        (prose, "warmup -n 0 --profile out -f"),
        (
            "é\n{{ messages[0].content }}\n",
            "run -p hi -n 2 --temp 0 --no-profile --trace out --chat-template-file",
        ),
        ("[1,\n2]\n", "logits --no-profile --out out --tokens"),
    ] {
        let result = |bytes: &[u8]| {
            sandbox.write("text", bytes);
            _ = std::fs::remove_file(sandbox.path("out"));
            sandbox.on_model(&format!("{command} text -t 1")).succeeds();
            sandbox.read("out")
        };
        let expected = result(text.as_bytes());
        assert!(!expected.is_empty(), "{command}");
        for (index, bytes) in saved_otherwise(text).iter().enumerate() {
            assert!(result(bytes) == expected, "{command}: form {index}");
        }
        for (bytes, cause) in [(&b"caf\xE9\n"[..], "byte 3 is 0xE9"), (b"h\0i\0", "UTF-16 without")] {
            sandbox.write("text", bytes);
            sandbox.on_model(&format!("{command} text")).fails(&["text", cause, "save it as UTF-8"]);
        }
    }
}

#[test]
fn paths_may_have_spaces_accents_and_links() {
    let sandbox = Sandbox::new(&Model::small());
    sandbox.write("Mes modèles/ma question.txt", "hello");
    sandbox.write("ailleurs/ça chauffe.json", "");
    let shards = Model::small().write_shards(&sandbox.path("Mes modèles"), 3);
    for (target, link) in [
        ("Mes modèles", "le lien"),
        (&*format!("Mes modèles/{}", shards[1]), "un modèle.gguf"),
        ("ailleurs/ça chauffe.json", "le profil"),
    ] {
        symlink(target, sandbox.path(link)).unwrap();
    }
    let run = "$preheat run --raw -n 8 -t 1 --temp 0 --ignore-eos";
    let expected = shell(&sandbox, &format!("{run} -m model.gguf -p hello")).exits_with(&[0]).stdout;
    let files = "-f 'le lien/ma question.txt' --profile 'le profil' --trace 'le lien/tracé 1.npy'";
    // The last name is in Latin-1.
    let latin = r#"ln -s model.gguf "$(printf 'mod\350le')" && "#;
    for (before, model) in
        [("", &*format!("'le lien/{}'", shards[0])), ("", "'un modèle.gguf'"), (latin, "mod?le")]
    {
        assert_eq!(
            shell(&sandbox, &format!("{before}{run} -m {model} {files}")).exits_with(&[0]).stdout,
            expected
        );
        let replay = "$preheat replay 'Mes modèles/tracé 1.npy' --disk-speed 1G --memory-speed 9G";
        assert!(shell(&sandbox, replay).exits_with(&[0]).stdout.contains("With the disk at"), "{model}");
    }
    assert!(sandbox.path("le profil").is_symlink() && !sandbox.read("ailleurs/ça chauffe.json").is_empty());

    symlink("gone.gguf", sandbox.path("broken.gguf")).unwrap();
    sandbox.preheat("plan -m broken.gguf").fails(&["broken.gguf", "link", "gone.gguf"]);
}
