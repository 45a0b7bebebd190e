//! Regexes for the numbers in a range. Their length is bounded, or a greedy model might write digits for ever.

use llguidance::derivre::RegexAst::{self, And, Concat, Literal, Not, Regex};
use serde_json::{Value, json};

use super::regexes::any_of;
use crate::text::reply::schema::Types;

/// The limits on the digits before the point, which suffice for any 64-bit integer, and after it.
const MAX_WHOLE_DIGITS: usize = 20;
const MAX_FRACTION_DIGITS: usize = 17;
/// The limit on the divisor of `multipleOf`, once its point is dropped. The regex has a state for each remainder.
const MAX_DIVISOR: u64 = 10_000;
/// The limit on what that divisor is multiplied with.
const MAX_FACTOR: f64 = 1e11;

/// The numbers of these types from `min` to `max`. Only numbers without limits may have an exponent.
pub fn in_range(types: Types, [min, max]: [f64; 2]) -> RegexAst {
    let whole = format!("(?:0|[1-9][0-9]{{0,{}}})", MAX_WHOLE_DIGITS - 1);
    let digits = Regex(match types.and(Types::NUMBER) {
        Types::INTEGER => whole,
        Types::FRACTION => r"(?:0|[1-9][0-9]{0,8})\.[0-9]{0,5}[1-9]".into(),
        _ if min.is_infinite() && max.is_infinite() => {
            return Regex(format!(
                r"-?{whole}(?:\.[0-9]{{1,{MAX_FRACTION_DIGITS}}})?(?:[eE][+-]?[0-9]{{1,2}})?"
            ));
        }
        _ => format!(r"{whole}(?:\.[0-9]{{1,{MAX_FRACTION_DIGITS}}})?"),
    });
    let between = |low: f64, high: f64| {
        let mut conditions = vec![digits.clone()];
        conditions.extend((low > 0.0).then(|| above(low, true)));
        conditions.extend(high.is_finite().then(|| Not(above(high, false).into())));
        And(conditions)
    };
    let positive = (max >= 0.0).then(|| between(min, max));
    let negative =
        (min < 0.0).then(|| Concat(vec![Literal("-".into()), between((-max).max(f64::MIN_POSITIVE), -min)]));
    any_of(positive.into_iter().chain(negative).collect())
}

/// Among the numbers without a sign that [`in_range`] allows, those above `bound`, and itself if `or_equal`.
fn above(bound: f64, or_equal: bool) -> RegexAst {
    let text = bound.abs().to_string();
    let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
    if whole.len() > MAX_WHOLE_DIGITS {
        return RegexAst::NoMatch;
    }
    let kept = &fraction[..fraction.len().min(MAX_FRACTION_DIGITS)];
    let mut alternatives = vec![format!("[0-9]{{{}}}.*", whole.len() + 1)];
    let greater_digits = |digits: &str| {
        let places = digits.bytes().enumerate().filter(|&(_, digit)| digit < b'9');
        Vec::from_iter(
            places.map(|(at, digit)| (at, format!("{}[{}-9]", &digits[..at], char::from(digit + 1)))),
        )
    };
    for (at, start) in greater_digits(whole) {
        alternatives.push(format!("{start}[0-9]{{{}}}.*", whole.len() - at - 1));
    }
    alternatives.extend(greater_digits(kept).iter().map(|(_, start)| format!(r"{whole}\.{start}.*")));
    alternatives.push(format!(r"{whole}\.{kept}0*[1-9].*"));
    if or_equal && kept == fraction {
        alternatives.push(if kept.is_empty() {
            format!(r"{whole}(?:\.0*)?")
        } else {
            format!(r"{whole}\.{kept}0*")
        });
    }
    Regex(alternatives.join("|").replace(".*", "[.0-9]*"))
}

/// A `multipleOf` as a whole number, and the power of ten by which that is divided.
#[derive(Clone, Copy)]
pub struct Divisor {
    whole: u64,
    decimals: u32,
}

impl Divisor {
    pub fn new(value: f64) -> Option<Self> {
        let text = value.to_string();
        let decimals = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
        let whole = text.replace('.', "").parse().ok().filter(|whole| (1..=MAX_DIVISOR).contains(whole))?;
        (decimals <= 8).then_some(Self { whole, decimals: decimals as u32 })
    }

    /// The multiples in a range as a schema for llguidance, which has a regex for them. It is `None` if there are none.
    pub fn schema(self, types: Types, [min, max]: [f64; 2]) -> Option<Value> {
        let multiple = |factor: f64| factor * self.whole as f64 / 10f64.powi(self.decimals as i32);
        // Within these limits the arithmetic is exact, and the numbers have a bounded length.
        let [low, high] = [min, max].map(|end| (end / multiple(1.0)).round().clamp(-MAX_FACTOR, MAX_FACTOR));
        let low = multiple(if multiple(low) < min { low + 1.0 } else { low });
        let high = multiple(if multiple(high) > max { high - 1.0 } else { high });
        let is_integer = !types.overlaps(Types::FRACTION) || self.decimals == 0;
        let name = if is_integer { "integer" } else { "number" };
        let style = json!({"whitespace_flexible": false});
        (min <= low && low <= high && high <= max).then(|| {
            json!({"type": name, "multipleOf": multiple(1.0), "minimum": low + 0.0, "maximum": high + 0.0, "x-guidance": style})
        })
    }

    pub fn remainders(self) -> usize {
        self.whole as usize
    }

    pub fn divides(self, value: f64) -> bool {
        let quotient = value * 10f64.powi(self.decimals as i32) / self.whole as f64;
        (quotient - quotient.round()).abs() < 1e-9
    }
}
