//! Page-locked host memory, which the cards copy to and from by DMA while the host goes on.

use std::collections::BTreeMap;
use std::sync::{Arc, Once, PoisonError, RwLock};

use super::card::Card;
use super::driver::{Context, open_cards, wait_for_all_cards};
use crate::error::{GpuCause, notice};

/// The end address of each range that is locked, by its start address.
static LOCKED_RANGES: RwLock<BTreeMap<usize, usize>> = RwLock::new(BTreeMap::new());

/// Whether all of `memory` lies within one lock, as a copy by DMA requires.
pub fn is_page_locked(memory: &[u8]) -> bool {
    let start = memory.as_ptr().addr();
    let ranges = LOCKED_RANGES.read().unwrap_or_else(PoisonError::into_inner);
    ranges.range(..=start).next_back().is_some_and(|(_, &end)| start + memory.len() <= end)
}

/// Keeps a range of host memory allocated and page-locked for all cards that are open.
///
/// Dropping it waits for every card first, so the memory outlives all copies that were started while it was locked.
pub struct PageLock {
    /// The cards that have locked it: one of each family.
    lockers: Vec<Arc<Context>>,
    start: *mut u8,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: the pointer is only handed to the driver, which any thread may call.
unsafe impl Send for PageLock {}
// SAFETY: a shared reference gives access to nothing.
unsafe impl Sync for PageLock {}

impl PageLock {
    /// Locks `memory`. If the driver refuses, copies still work but make the host wait, and the first refusal in the
    /// process gives a warning.
    ///
    /// # Safety
    /// `memory` must stay mapped for as long as `owner` lives.
    pub unsafe fn new(card: &Card, owner: Arc<dyn Send + Sync>, memory: *mut [u8]) -> Option<Self> {
        static WARNING: Once = Once::new();
        let start = memory.cast::<u8>();
        let mut lock = Self { lockers: Vec::new(), start, _owner: owner };
        for context in [Arc::clone(&card.context)].into_iter().chain(open_cards()) {
            if lock.lockers.iter().any(|locker| locker.family == context.family) {
                continue;
            }
            // SAFETY: the lock holds the owner until it has unlocked the memory.
            if unsafe { context.driver.page_lock(memory) }.is_err() {
                WARNING.call_once(|| notice(GpuCause::PageLockRefused));
                return None;
            }
            lock.lockers.push(context);
        }
        let mut ranges = LOCKED_RANGES.write().unwrap_or_else(PoisonError::into_inner);
        ranges.insert(start.addr(), start.addr() + memory.len());
        Some(lock)
    }
}

impl Drop for PageLock {
    fn drop(&mut self) {
        LOCKED_RANGES.write().unwrap_or_else(PoisonError::into_inner).remove(&self.start.addr());
        wait_for_all_cards();
        for locker in &self.lockers {
            // SAFETY: this card locked the range, and every copy has ended.
            unsafe { locker.driver.page_unlock(self.start) };
        }
    }
}
