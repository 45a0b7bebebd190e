//! Where each expert is, how hot it is, and what moves next.
//!
//! The [`policy`] decides and the [`Pager`] acts. One routed layer is [`Pager::request`], then
//! [`Pager::serve`].

mod governor;
mod heat;
mod pager;
mod policy;
mod profile;
mod promoter;
mod replay;
mod slots;
mod store;
mod table;
#[cfg(test)]
mod tests;
mod victims;
mod vram;
mod vram_slots;

pub use heat::Counts;
pub use pager::{Pager, Tally};
pub use policy::Policy;
pub use profile::Profile;
pub use promoter::Promoter;
pub use replay::Trace;
pub use slots::Slots;
pub use store::{Arena, Store};
pub use table::{ExpertId, ExpertTable, Grid, RoutedLayer};
pub use vram_slots::{LayerCards, SlotSize, VramSlots};
