//! The readers of untrusted input, for `cargo fuzz`. `docs/testing.md` says how to run them.
//!
//! They are private to preheat, so its modules are included by path. Only what a check reaches is compiled to
//! code, which leaves out the kernels.
#![allow(dead_code, unused_imports)]

mod checks;
pub use checks::*;

#[path = "../../src"]
mod preheat {
    pub mod backend;
    pub mod error;
    pub mod gguf;
    pub mod host;
    pub mod ledger;
    pub mod quant;
    pub mod residency;
    pub mod settings;
    pub mod size;
    pub mod storage;

    pub mod cli {
        pub mod flags;
        pub mod gpu_flags;
        pub mod llama_flags;
        pub mod npy;
    }
    pub mod engine {
        pub mod sampling;
    }
    pub mod hub {
        mod reference;
        pub use reference::Reference;
    }
    pub mod text {
        pub mod reply;
    }
}
use preheat::*;
