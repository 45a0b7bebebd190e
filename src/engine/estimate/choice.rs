//! Which of a model's quants to take: the one with the most bits that is fast enough.

use std::ops::RangeInclusive;

/// Below these bits a weight, a model loses much. Above them it gains nothing.
const WORTHWHILE_BITS: RangeInclusive<f64> = 2.0..=9.0;
/// From these on, it loses little.
const USUAL_BITS: f64 = 4.0;
/// Tokens a second. Below the first it is worth giving up bits for speed, and above the second, speed for bits.
const WANTED_SPEEDS: RangeInclusive<f64> = 10.0..=30.0;
/// A quant with this share of another's speed counts as being as fast.
const NEARLY: f64 = 0.8;

#[derive(Clone, Copy)]
pub struct Contender {
    pub bits_per_weight: f64,
    pub decode_per_second: f64,
}

/// The index of the one to take.
pub fn recommend(contenders: &[Contender]) -> Option<usize> {
    let mut order = Vec::from_iter(contenders.iter().copied().enumerate());
    // Among equals, the earliest comes last, and so wins.
    order.reverse();
    order.sort_by(|a, b| a.1.bits_per_weight.total_cmp(&b.1.bits_per_weight));
    let is_worthwhile = |(_, quant): &(usize, Contender)| WORTHWHILE_BITS.contains(&quant.bits_per_weight);
    if order.iter().any(is_worthwhile) {
        order.retain(is_worthwhile);
    }
    let (_, usual) = order.iter().find(|(_, quant)| quant.bits_per_weight >= USUAL_BITS).or(order.last())?;
    let fastest = order.iter().map(|(_, quant)| quant.decode_per_second).fold(0.0, f64::max);
    let wanted = (NEARLY * usual.decode_per_second).clamp(*WANTED_SPEEDS.start(), *WANTED_SPEEDS.end());
    let enough = wanted.min(NEARLY * fastest);
    order.iter().rfind(|(_, quant)| quant.decode_per_second >= enough).map(|&(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_are_given_up_only_for_a_speed_that_is_needed() {
        const BITS: [f64; 7] = [16.0, 8.5, 5.7, 4.8, 4.3, 2.8, 1.7];
        let bits_taken = |speeds: [f64; 7]| {
            let contender =
                |index: usize| Contender { bits_per_weight: BITS[index], decode_per_second: speeds[index] };
            BITS[recommend(&std::array::from_fn::<_, 7, _>(contender)).unwrap()]
        };
        // All are fast; all fit in RAM; the usual ones are paged; all are paged.
        assert_eq!(bits_taken([40.0, 70.0, 95.0, 110.0, 120.0, 150.0, 170.0]), 8.5);
        assert_eq!(bits_taken([5.0, 10.0, 15.0, 18.0, 20.0, 28.0, 35.0]), 4.8);
        assert_eq!(bits_taken([0.2, 0.6, 1.5, 2.5, 4.0, 14.0, 18.0]), 2.8);
        assert_eq!(bits_taken([0.1, 0.3, 0.5, 0.7, 0.9, 1.1, 2.0]), 4.3);
        assert_eq!(recommend(&[Contender { bits_per_weight: 16.0, decode_per_second: 1.0 }; 2]), Some(0));
        assert_eq!(recommend(&[]), None);
    }
}
