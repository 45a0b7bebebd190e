//! GPUs for the program in a sandbox: fake ones, or under `scripts/gpu-check` the machine's own.

use std::process::Command;

use serde_json::Value;

use super::needs::Need;
use super::sandbox::Sandbox;
use super::{bundle, number, project_path};

/// The three orders in which the fake driver can run work, as words for a command line.
pub const SCHEDULES: [&str; 3] = ["FAKE_CUDA_SCHEDULE=laziest", "FAKE_CUDA_SCHEDULE=newest-first", FREE];
/// The only one under which kernels may wait for flags.
pub const FREE: &str = "FAKE_CUDA_SCHEDULE=free";

/// Whether the tests are running on the machine's own cards.
pub fn are_real() -> bool {
    bundle().is_some() && std::env::var_os("FAKE_CUDA_CARDS").is_none()
}

impl Sandbox {
    /// Gives the program fake cards of these sizes. Without a C++ compiler it says so, and returns `None`.
    pub fn with_fake_cards(mut self, sizes: &str) -> Option<Self> {
        if Command::new(std::env::var_os("CXX").unwrap_or("c++".into())).arg("--version").output().is_err() {
            Need::CxxCompiler.skip();
            return None;
        }
        let listing =
            Command::new(project_path("scripts/fake-gpus")).args([sizes, "env", "-0"]).output().unwrap();
        assert!(listing.status.success(), "{}", String::from_utf8_lossy(&listing.stderr));
        let is_needed = |name: &str| {
            name.starts_with("FAKE_CUDA_")
                || ["LD_LIBRARY_PATH", "PREHEAT_NVRTC", "PATH", "CXX", "TMPDIR"].contains(&name)
        };
        let variables =
            str::from_utf8(&listing.stdout).unwrap().split('\0').filter_map(|entry| entry.split_once('='));
        self.variables = variables
            .filter(|(name, _)| is_needed(name))
            .map(|(name, value)| (name.into(), value.into()))
            .collect();
        self.variables.push(("FAKE_CUDA_REPORT".into(), "report.json".into()));
        Some(self)
    }

    /// Fake cards of these sizes, or all of the machine's own.
    pub fn with_any_cards(mut self, sizes: &str) -> Option<Self> {
        let Some(bundle) = bundle() else { return self.with_fake_cards(sizes) };
        self.variables = std::env::vars().filter(|(name, _)| name != "PREHEAT_CACHE").collect();
        self.variables.push(("FAKE_CUDA_REPORT".into(), "report.json".into()));
        // So that the kernels are compiled once, and not for each sandbox.
        std::fs::create_dir_all(bundle.join("kernels")).unwrap();
        std::fs::create_dir_all(self.path("cache")).unwrap();
        std::os::unix::fs::symlink(bundle.join("kernels"), self.path("cache/kernels")).unwrap();
        Some(self)
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.variables.iter().rfind(|(known, _)| known == name).map(|(_, value)| value.as_str())
    }

    /// The bytes of the fake NVRTC's library. The sandbox must have fake cards.
    pub fn fake_nvrtc(&self) -> Vec<u8> {
        std::fs::read(self.variable("PREHEAT_NVRTC").unwrap()).unwrap()
    }

    /// Puts a folder of the sandbox at the start of a variable that lists folders, or sets the variable to it.
    pub fn put_first_in(&mut self, name: &str, folder: &str) {
        let mut value = self.path(folder).display().to_string();
        if let Some(rest) = self.variable(name) {
            value = format!("{value}:{rest}");
        }
        self.variables.push((name.into(), value));
    }

    /// What the fake driver counted in the last command.
    pub fn report(&self) -> Report {
        Report(serde_json::from_slice(&self.read("report.json")).unwrap())
    }
}

#[derive(Debug)]
pub struct Report(pub Value);

impl Report {
    pub fn count(&self, key: &str) -> u64 {
        number(&self.0[key]) as u64
    }

    pub fn by_card(&self, key: &str) -> Vec<u64> {
        column(&self.0["cards"], key)
    }

    /// By card: the launches of the kernels whose names start with one of these.
    pub fn launches_of(&self, prefixes: &[&str]) -> Vec<u64> {
        let launches = |card: &Value| {
            let kernels = card["kernels"].as_object().unwrap().iter();
            let chosen = kernels.filter(|(name, _)| prefixes.iter().any(|prefix| name.starts_with(prefix)));
            chosen.map(|(_, count)| number(count) as u64).sum()
        };
        self.0["cards"].as_array().unwrap().iter().map(launches).collect()
    }
}

/// One number from each object of a list.
pub fn column(list: &Value, key: &str) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|item| number(&item[key]) as u64).collect()
}

pub fn numbers(list: &Value) -> Vec<u64> {
    list.as_array().unwrap().iter().map(|item| number(item) as u64).collect()
}
