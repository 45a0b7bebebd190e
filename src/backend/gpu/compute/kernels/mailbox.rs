//! The twin of `mailbox.cuh`: exchanging activations through mapped host memory.

use super::{Address, FusedAdd, Module, TypeUse};

pub(super) const MODULE: Module =
    Module { name: "mailbox", types: TypeUse::None, layouts: &[super::LAYOUTS, LAYOUTS], kernels: NAMES };

pub const MESSAGE_PARTS: usize = 3;
/// What a kernel that has waited in vain writes to the mailbox's word of failure.
pub const TIMED_OUT: u32 = 1;

structs! {
    MessagePart { words: Address, count: u32, unused: u32 }
    InputEntry { low: u32, high: u32, start: u32, count: u32 }
    InputsArguments { list: Address }
    SendArguments {
        parts: [MessagePart; MESSAGE_PARTS], contents: Address, flag: Address, counter: Address, number: u32,
        unused: u32
    }
    ReceiveArguments {
        parts: [MessagePart; MESSAGE_PARTS], contents: Address, flag: Address, failure: Address, fused_add: FusedAdd,
        patience_nanoseconds: u64, number: u32, adds: u32
    }
}

kernels! {
    in Mailbox;
    FETCH_INPUTS = c"fetch_inputs", 512 threads, InputsArguments;
    SEND = c"send", 512 threads, SendArguments;
    RECEIVE = c"receive", 512 threads, ReceiveArguments;
}
