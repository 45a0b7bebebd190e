//! The case of picking the best logits.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{FLOATS, Rig, download, failure};
use crate::backend::Candidate;
use crate::backend::gpu::compute::kernels::TopLogitsArguments;
use crate::error::Result;

const KEEP: usize = 100;
const PARTS: usize = 3;

/// The logits have both signs and many ties, and the worst NaN is among them.
pub fn test(rig: &mut Rig) -> Result<()> {
    const NAN_TOKEN: usize = 700;
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut logits: Vec<_> = (0..FLOATS).map(|_| random.random_range(-40..3) as f32 / 3.0).collect();
    logits[NAN_TOKEN] = -f32::NAN;
    rig.queue.stream()?.drain()?;
    rig.uploader.upload_copy(bytemuck::cast_slice(&logits), rig.ones)?;
    rig.uploader.stream.drain()?;
    let arguments = TopLogitsArguments {
        logits: rig.ones,
        candidates: 0,
        output: rig.output,
        length: FLOATS as u32,
        keep: KEEP as u32,
    };
    rig.queue.top_logits(arguments, 1, PARTS, rig.spare);

    let words = download(rig.queue, rig.uploader, rig.output, 2 * KEEP)?;
    let candidates = bytemuck::cast_slice::<_, Candidate>(&words).iter();
    let mut found: Vec<_> = candidates.map(|best| (best.token as usize, best.logit.to_bits())).collect();
    found.sort_unstable();
    let rank = |token: usize| if token == NAN_TOKEN { f32::INFINITY } else { logits[token] };
    let mut expected: Vec<_> = logits.iter().map(|logit| logit.to_bits()).enumerate().collect();
    expected.sort_by(|a, b| rank(b.0).total_cmp(&rank(a.0)));
    expected.truncate(KEEP);
    expected.sort_unstable();
    if found == expected { Ok(()) } else { failure(rig.queue, "top-k") }
}
