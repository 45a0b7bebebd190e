//! One ledger for all models of a process.
//!
//! The first model to load on a device sets that device's budget. Later models are planned within what the others
//! leave of it, and a model's bytes are free again when its account is dropped.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::Balance;
use crate::error::{BudgetCause, Result};
use crate::size::Size;

/// The memory of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pool {
    Host,
    /// A GPU, by its device name.
    Card(String),
}

/// What one model holds in one pool.
#[derive(Clone, Debug)]
pub struct Entry {
    pub pool: Pool,
    /// The pool's budget. That of a new entry counts only if no other model holds anything in the pool.
    pub budget_bytes: u64,
    pub balance: Balance,
}

/// What all loaded models hold in one pool. It prints as the origin of the next model's budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub budget_bytes: u64,
    pub held: Balance,
}

impl Usage {
    /// The bytes that no model holds. Reclaimable bytes are not free until their model has given them up.
    pub fn free_bytes(self) -> u64 {
        self.budget_bytes.saturating_sub(self.held.total_bytes())
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let budget = Size(self.budget_bytes);
        let reserved = Size(self.held.reserved_bytes());
        let reclaimable = Size(self.held.reclaimable_bytes());
        write!(out, "{budget}, less {reserved} reserved and {reclaimable} reclaimable in other models")
    }
}

#[derive(Debug, Default)]
struct Accounts {
    /// How many accounts have been opened, which is the number of the next one.
    opened: u64,
    /// Each entry with the number of its account.
    entries: Vec<(u64, Entry)>,
}

impl Accounts {
    fn usage(&self, pool: &Pool) -> Option<Usage> {
        let mut entries = self.entries.iter().map(|(_, entry)| entry).filter(|entry| entry.pool == *pool);
        let first = entries.next()?;
        let mut usage = Usage { budget_bytes: first.budget_bytes, held: first.balance };
        for entry in entries {
            usage.held += entry.balance;
        }
        Some(usage)
    }
}

/// A handle to the ledger. Its clones share the same accounts, on any thread.
#[derive(Clone, Debug, Default)]
pub struct SharedLedger(Arc<Mutex<Accounts>>);

impl SharedLedger {
    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        // No update can panic half-way, so the accounts are consistent even if the lock is poisoned.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if no model holds anything in `pool`.
    pub fn usage(&self, pool: &Pool) -> Option<Usage> {
        self.accounts().usage(pool)
    }

    /// Books a model's bytes in all its pools, or in none. It fails if another model has taken the room since this
    /// one was planned.
    pub fn open_account(&self, mut entries: Vec<Entry>) -> Result<Account> {
        entries.retain(|entry| entry.balance.total_bytes() > 0);
        let mut accounts = self.accounts();
        for entry in &mut entries {
            let Some(usage) = accounts.usage(&entry.pool) else { continue };
            let needed_bytes = entry.balance.total_bytes();
            let free_bytes = usage.free_bytes();
            if needed_bytes > free_bytes {
                let device = match &entry.pool {
                    Pool::Host => "the host".into(),
                    Pool::Card(name) => name.clone(),
                };
                return Err(BudgetCause::TakenByOtherModels { device, needed_bytes, free_bytes }.into());
            }
            entry.budget_bytes = usage.budget_bytes;
        }
        let number = accounts.opened;
        accounts.opened += 1;
        accounts.entries.extend(entries.into_iter().map(|entry| (number, entry)));
        Ok(Account { ledger: self.clone(), number })
    }
}

/// One model's entries in a [`SharedLedger`]. Dropping it frees them, which neither allocates nor fails. It must be
/// dropped after the memory that it stands for.
#[derive(Debug)]
pub struct Account {
    ledger: SharedLedger,
    number: u64,
}

impl Drop for Account {
    fn drop(&mut self) {
        self.ledger.accounts().entries.retain(|&(number, _)| number != self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn card(number: usize) -> Pool {
        Pool::Card(format!("GPU{number}"))
    }

    /// An entry in which a fifth is reclaimable.
    fn entry(pool: Pool, budget_bytes: u64, bytes: u64) -> Entry {
        Entry { pool, budget_bytes, balance: Balance::new(bytes, |_| bytes / 10) }
    }

    fn free_bytes(ledger: &SharedLedger) -> [Option<u64>; 3] {
        [Pool::Host, card(0), card(1)].map(|pool| ledger.usage(&pool).map(Usage::free_bytes))
    }

    #[test]
    fn each_pool_keeps_its_first_budget_until_its_last_account_is_dropped() {
        let ledger = SharedLedger::default();
        let first = vec![entry(Pool::Host, 1000, 600), entry(card(0), 100, 100), entry(card(1), 7, 0)];
        let first = ledger.open_account(first).unwrap();
        let second = ledger.open_account(vec![entry(Pool::Host, 400, 300), entry(card(1), 50, 20)]).unwrap();
        assert_eq!(free_bytes(&ledger), [Some(100), Some(0), Some(30)]);
        let held = ledger.usage(&Pool::Host).unwrap().held;
        assert_eq!(held.reserved_bytes(), 720);
        assert_eq!(held.reclaimable_bytes(), 180);

        drop(first);
        assert_eq!(free_bytes(&ledger), [Some(700), None, Some(30)]);
        drop(second);
        assert_eq!(free_bytes(&ledger), [None; 3]);
    }

    #[test]
    fn an_account_that_overdraws_one_pool_is_booked_in_none() {
        let ledger = SharedLedger::default();
        let _first =
            ledger.open_account(vec![entry(Pool::Host, 1000, 600), entry(card(0), 100, 60)]).unwrap();
        let open = |card_bytes| {
            ledger.open_account(vec![entry(Pool::Host, 1000, 400), entry(card(0), 100, card_bytes)])
        };
        let refusal = open(41).unwrap_err().to_string();
        assert!(refusal.contains("41 B on GPU0") && refusal.contains("40 B"), "{refusal}");
        assert_eq!(free_bytes(&ledger), [Some(400), Some(40), None]);
        let _second = open(40).unwrap();
        assert_eq!(free_bytes(&ledger), [Some(0), Some(0), None]);
    }
}
