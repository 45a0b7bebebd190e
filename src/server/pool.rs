//! A count of what is in use, such as bytes or connections, with a limit that can change.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::{Mutex, Notify};

#[derive(Default)]
pub struct Pool {
    limit: AtomicUsize,
    used: AtomicUsize,
    freed: Notify,
    /// Those who wait take turns, so that small shares cannot starve a large one.
    turn: Mutex<()>,
}

/// A part of a pool, which is given back when this is dropped.
pub struct Share {
    pool: Arc<Pool>,
    amount: usize,
}

impl Pool {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), ..Self::default() })
    }

    pub fn limit(&self) -> usize {
        self.limit.load(SeqCst)
    }

    pub fn used(&self) -> usize {
        self.used.load(SeqCst)
    }

    /// The shares that exist stay, even if they exceed the new limit.
    pub fn set_limit(&self, amount: usize) {
        self.limit.store(amount, SeqCst);
        self.freed.notify_one();
    }

    pub fn empty_share(self: &Arc<Self>) -> Share {
        Share { pool: Arc::clone(self), amount: 0 }
    }

    pub fn try_take(self: &Arc<Self>, amount: usize) -> Option<Share> {
        // No share is made on a failure, since dropping it would wake those who wait.
        self.try_add(amount).then(|| Share { pool: Arc::clone(self), amount })
    }

    fn try_add(&self, amount: usize) -> bool {
        let limit = self.limit();
        let add = |used: usize| used.checked_add(amount).filter(|&total| total <= limit);
        self.used.fetch_update(SeqCst, SeqCst, add).is_ok()
    }

    /// Waits until the pool has this much free, or is wholly free if it is smaller.
    pub async fn take(self: &Arc<Self>, amount: usize) -> Share {
        let _turn = self.turn.lock().await;
        loop {
            if let Some(share) = self.try_take(amount.min(self.limit())) {
                return share;
            }
            self.freed.notified().await;
        }
    }
}

impl Share {
    pub fn amount(&self) -> usize {
        self.amount
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// Returns whether the pool had that much more.
    pub fn try_grow(&mut self, amount: usize) -> bool {
        let has_grown = self.pool.try_add(amount);
        if has_grown {
            self.amount += amount;
        }
        has_grown
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.pool.used.fetch_sub(self.amount, SeqCst);
        self.pool.freed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_large_share_is_not_overtaken_by_small_ones() {
        let pool = Pool::new(10);
        let held = pool.try_take(4).unwrap();
        assert!(pool.try_take(7).is_none() && pool.try_take(usize::MAX).is_none());
        let mut large = pin!(pool.take(99));
        let mut small = pin!(pool.take(1));
        assert!((&mut large).now_or_never().is_none() && (&mut small).now_or_never().is_none());

        drop(held);
        assert!((&mut small).now_or_never().is_none());
        let large = large.now_or_never().unwrap();
        assert_eq!((large.amount(), pool.used()), (10, 10));
        assert!((&mut small).now_or_never().is_none());
        pool.set_limit(11);
        assert_eq!(small.now_or_never().unwrap().amount(), 1);
    }
}
