//! Finding the driver, and an NVRTC that knows the card.

use super::{assert_agrees_with_the_cpu, or_skip, small_on};
use crate::support::assert_mentions;
use crate::support::cards::numbers;
use crate::support::sandbox::Sandbox;

/// Where pip puts NVRTC in a virtual environment.
const WHEEL: &str = "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib";
/// Makes the program search for NVRTC, for a card that no real one knows. So one that is installed is passed over.
const SEARCH: &str = "PREHEAT_NVRTC= FAKE_CUDA_CAPABILITY=99";

/// Puts a copy of the fake NVRTC that knows these compute capabilities into a folder of the sandbox.
fn install_nvrtc(sandbox: &Sandbox, folder: &str, capabilities: &str) {
    sandbox.write(&format!("{folder}/libnvrtc.so.12"), sandbox.fake_nvrtc());
    sandbox.write(&format!("{folder}/architectures"), capabilities);
}

/// Fails unless a run with an empty cache compiles for these targets in this order, and then uses every card.
#[track_caller]
fn assert_compiles_for(sandbox: &Sandbox, flags: &str, targets: &[&str]) {
    _ = std::fs::remove_dir_all(sandbox.path("cache/kernels"));
    let output = sandbox.generate(flags).succeeds();
    let announcements = output.stderr.split("compiling the GPU kernels for ").skip(1);
    let found: Vec<_> = announcements.map(|rest| rest.split(';').next().unwrap()).collect();
    assert_eq!(found, targets, "{flags}: {}", output.stderr);
    let uses = numbers(&output.json()["experts"]["uses"]);
    assert!(!uses.is_empty() && !uses.contains(&0), "{flags}: {}", output.stderr);
}

#[test]
fn each_card_gets_an_nvrtc_that_knows_it() {
    let sandbox = or_skip!(small_on("64M,64M"));
    install_nvrtc(&sandbox, "new/lib64", "75,86,120");
    install_nvrtc(&sandbox, &format!("old/{WHEEL}"), "61,75,86");
    let flags = "PREHEAT_NVRTC= CUDA_HOME=new VIRTUAL_ENV=old FAKE_CUDA_CAPABILITY=61,120";
    assert_compiles_for(&sandbox, flags, &["sm_61", "sm_120"]);
}

#[test]
fn an_nvrtc_that_fails_gives_way_to_the_next() {
    let sandbox = or_skip!(small_on("64M"));
    install_nvrtc(&sandbox, "first/lib", "99");
    install_nvrtc(&sandbox, "second/lib", "99");
    sandbox.write("first/lib/broken", "");
    assert_compiles_for(&sandbox, &format!("{SEARCH} CUDA_HOME=first CONDA_PREFIX=second"), &["sm_99"; 2]);

    std::fs::remove_dir_all(sandbox.path("cache/kernels")).unwrap();
    let output = sandbox.generate("FAKE_CUDA_CAPABILITY=99 PREHEAT_NVRTC=first/lib").succeeds();
    assert_mentions(output.warning("leaving CUDA0 out"), &["cannot compile", "this copy is broken"]);
}

#[test]
fn a_card_that_is_newer_than_every_nvrtc_gets_ptx() {
    let sandbox = or_skip!(small_on("64M"));
    install_nvrtc(&sandbox, "old", "61,75,86,90");
    let flags = "PREHEAT_NVRTC=old FAKE_CUDA_CAPABILITY=120";
    assert_compiles_for(&sandbox, flags, &["compute_90"]);
    assert!(!sandbox.generate(flags).succeeds().stderr.contains("compiling"));
    assert_agrees_with_the_cpu(&sandbox, flags);
}

#[test]
fn a_card_that_is_older_than_every_nvrtc_is_left_out_with_what_to_install() {
    let sandbox = or_skip!(small_on("64M,64M"));
    install_nvrtc(&sandbox, "new", "75,86");
    let output = sandbox.generate("PREHEAT_NVRTC=new FAKE_CUDA_CAPABILITY=70,86").succeeds();
    assert_mentions(output.warning("leaving CUDA0 out"), &["sm_70", "nvidia-cuda-nvrtc-cu12"]);
    assert!(matches!(numbers(&output.json()["experts"]["uses"])[..], [0, (1..)]));
}

#[test]
fn a_virtual_environment_need_not_be_activated() {
    for environment in ["home/.venv", "home/.virtualenvs/models", "tools"] {
        let mut sandbox = or_skip!(small_on("64M"));
        install_nvrtc(&sandbox, &format!("{environment}/{WHEEL}"), "99");
        sandbox.write(&format!("{environment}/pyvenv.cfg"), "");
        sandbox.put_first_in("HOME", "home");
        sandbox.put_first_in("PATH", "tools/bin");
        assert_compiles_for(&sandbox, SEARCH, &["sm_99"]);
    }
}

#[test]
fn an_nvrtc_in_the_working_directory_is_pointed_out_and_not_loaded() {
    let sandbox = or_skip!(small_on("64M"));
    install_nvrtc(&sandbox, &format!(".venv/{WHEEL}"), "99");
    let stderr = sandbox.generate(SEARCH).succeeds().stderr;
    assert!(!stderr.contains("kernels for sm_99"), "{stderr}");
    let setting = format!("PREHEAT_NVRTC=./.venv/{WHEEL}/libnvrtc.so.12");
    let machine_has_its_own = stderr.contains("kernels for compute_");
    assert!(stderr.contains(&setting) || machine_has_its_own, "{stderr}");
    assert_compiles_for(&sandbox, &format!("{SEARCH} {setting}"), &["sm_99"]);
}

#[test]
fn the_driver_is_preferred_to_a_toolkits_stub() {
    let mut sandbox = or_skip!(small_on("64M"));
    // Any library that loads, and is not the driver, can play the stub.
    sandbox.write("stubs/libcuda.so", sandbox.fake_nvrtc());
    sandbox.put_first_in("LD_LIBRARY_PATH", "stubs");
    assert_compiles_for(&sandbox, "", &["sm_86"]);
}
