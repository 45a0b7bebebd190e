//! Chooses each draft's length: the one that promises the most tokens for the time. It has no clock of its own.

use super::guesser::{Guesser, Origin};
use super::prices::{Estimate, Prices};
use crate::settings::{DraftLengths, Speculation};

/// What a draft adds to a pass is counted so much dearer, so that a doubtful one is left out.
const SHYNESS: f64 = 1.1;
/// Each choice earns this share of a token, to spend on lengths that seem worse but whose price may have changed.
const PROBING: f64 = 1.0 / 128.0;
const FIRST_CREDIT: f64 = 1.0;

/// The next pass, as far as it is settled.
#[derive(Clone, Copy, Debug)]
pub struct Outlook {
    sequences: usize,
    tokens: usize,
    /// How many of them are likely to be kept.
    expected: f64,
    /// For further drafted tokens.
    room: usize,
}

impl Outlook {
    /// A token of each of so many sequences, in a pass of up to `most_tokens`.
    pub fn new(sequences: usize, most_tokens: usize) -> Self {
        let room = most_tokens.saturating_sub(sequences);
        Self { sequences, tokens: sequences, expected: sequences as f64, room }
    }
}

#[derive(Clone, Copy)]
struct Offer {
    origin: Origin,
    length: usize,
    /// For the whole pass.
    expected: f64,
    price: f64,
}

impl Offer {
    fn rate(&self) -> f64 {
        self.expected / self.price
    }
}

pub struct Controller {
    settings: Speculation,
    pub measured: Prices,
    /// For seeded requests. A pass's size changes its rounding, so their drafts must not depend on the clock.
    estimated: Prices,
    /// In tokens.
    credit: f64,
    probes_longer: bool,
}

impl Controller {
    pub fn new(settings: Speculation, estimate: Estimate) -> Self {
        let prices = Prices::new(estimate);
        Self {
            settings,
            measured: prices.clone(),
            estimated: prices,
            credit: FIRST_CREDIT,
            probes_longer: true,
        }
    }

    /// Where a sequence's draft of up to `most` tokens comes from, and its length, which is added to `outlook`.
    pub fn choose(
        &mut self,
        guesser: &Guesser,
        is_seeded: bool,
        most: usize,
        outlook: &mut Outlook,
    ) -> (Origin, usize) {
        let (Speculation { lookup, head, is_fixed }, before) = (self.settings, *outlook);
        let origins = [
            lookup.filter(|_| guesser.has_match()).map(|lookup| (Origin::Lookup, lookup.lengths)),
            head.map(|head| (Origin::Head, head.lengths)),
        ];
        let prices = if is_seeded { &self.estimated } else { &self.measured };
        let plain = prices.of_pass(before.tokens);
        let none = Offer { origin: Origin::Lookup, length: 0, expected: before.expected, price: plain };
        let offers_of = |(origin, lengths): (Origin, DraftLengths)| {
            // The sequences share the head's passes.
            let each = if origin == Origin::Head { prices.of_head() / before.sequences as f64 } else { 0.0 };
            let lengths_and_sums = (1..=lengths.most.min(most).min(before.room)).scan(
                (1.0, before.expected),
                move |(chance, expected), length| {
                    *chance *= guesser.chance(origin, length - 1);
                    *expected += *chance;
                    Some((length, *expected))
                },
            );
            lengths_and_sums.filter(move |&(length, _)| length >= lengths.least).map(
                move |(length, expected)| {
                    let added =
                        (prices.of_pass(before.tokens + length) - plain).max(0.0) + each * length as f64;
                    Offer { origin, length, expected, price: plain + SHYNESS * added }
                },
            )
        };
        let origins = origins.into_iter().flatten();
        let offers = origins.clone().flat_map(offers_of);
        let better = |best: Offer, offer: Offer| if offer.rate() > best.rate() { offer } else { best };

        let chosen = if is_fixed {
            origins.into_iter().find_map(|origin| offers_of(origin).last()).unwrap_or(none)
        } else if is_seeded {
            offers.fold(none, better)
        } else if prices.have_a_pace() {
            let best = offers.clone().fold(none, better);
            let longer = offers.filter(|offer| offer.length > 2 * best.length).reduce(better);
            let probe =
                if best.length == 0 { longer } else { longer.filter(|_| self.probes_longer).or(Some(none)) };
            self.credit += PROBING;
            match probe.filter(|probe| (best.rate() * probe.price - probe.expected).max(1.0) <= self.credit) {
                Some(probe) => {
                    (self.credit, self.probes_longer) = (0.0, probe.length == 0);
                    probe
                }
                None => best,
            }
        } else {
            none
        };
        let (tokens, room) = (before.tokens + chosen.length, before.room - chosen.length);
        *outlook = Outlook { tokens, room, expected: chosen.expected, ..before };
        (chosen.origin, chosen.length)
    }
}
