//! The experts that prefill uploads to a card for one layer, and does not keep.

use super::{ExpertCall, ExpertRoom, slot_layout, upload};
use crate::backend::gpu::compute::Gpu;
use crate::backend::{ExpertWork, Routing};
use crate::error::Result;

impl Gpu {
    /// Uploads experts into one buffer while those in the other are multiplied, and meanwhile calls `other_work`.
    pub fn stream_experts(
        &mut self,
        call: &ExpertCall,
        routing: &Routing,
        wave: &[ExpertWork],
        other_work: impl FnOnce(),
    ) -> Result<()> {
        let ExpertRoom { stream_slots, stream_slot_bytes, .. } = self.experts.room;
        self.launch_held();
        let queued = wave.chunks(stream_slots).try_for_each(|experts| {
            let loaded = self.loaded.as_mut().expect("only a loaded card streams");
            let start = self.experts.offsets.stream_slots;
            let transfers = self.experts.transfers();
            let buffer = transfers.next_buffer;
            let slots = (buffer * stream_slots..).map(|slot| start + slot as u64 * stream_slot_bytes);
            transfers.next_buffer ^= 1;

            loaded.uploader.stream.follow(&transfers.computed[buffer])?;
            for (expert, slot) in experts.iter().zip(slots.clone()) {
                let addresses =
                    slot_layout(call.shape.matrices).0.map(|offset| loaded.queue.slab + slot + offset);
                // SAFETY: the sources are released below, whatever fails.
                unsafe { upload(&mut loaded.uploader, expert.bytes, addresses) }?;
            }
            loaded.uploader.stream.record(&transfers.landed)?;
            loaded.queue.stream()?.follow(&transfers.landed)?;
            self.run_groups(call, slots.zip(experts.iter().map(|expert| &routing.groups()[expert.group])))?;
            let stream = self.loaded.as_mut().expect("only a loaded card streams").queue.stream()?;
            stream.record(&self.experts.transfers().computed[buffer])
        });
        other_work();
        queued.and(self.loaded().uploader.release_sources())
    }
}
