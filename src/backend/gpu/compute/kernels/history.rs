//! The twin of `history.cuh`: the rings in which sequences keep their last rows.

use super::{Address, BatchView};

structs! {
    History { rows: Address, rings: Address, length: u32, width: u32 }
    HistoryArguments { batch: BatchView, history: History, output: Address, distance: u32, unused: u32 }
}
