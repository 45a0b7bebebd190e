//! The scratch buffers that hold activations, and where each lies in a device's one block of scratch memory.

use std::ops::Range;

use super::Region;

/// A buffer starts on a cache line, which also suits a GPU's widest load.
const ALIGNMENT_WORDS: usize = 16;

/// A scratch buffer. All layers that name it share its memory, which is as large as the largest of them needs.
///
/// The comments give a buffer's usual contents. A layer may borrow one for other values that do not outlive it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffer {
    /// The residual stream. With hyper-connections, it is the input that was gathered from the streams.
    Residual,
    /// The residual streams of a model with hyper-connections, side by side.
    Streams,
    NormedStreams,
    /// The weights with which a layer gathers from the streams and scatters to them.
    StreamWeights,
    /// The weights for gathering that one layer leaves for the next.
    LaggedWeights,
    LayerInput,
    LayerOutput,
    Logits,
    /// On a card: the best logits of each part of a row, and of the whole row.
    TopLogitParts,
    TopLogits,

    Query,
    Key,
    Value,
    /// An output gate, or the queries once their gates have been split off.
    Gate,
    /// The heads' outputs. Once the output projection has read them, they are undefined.
    Context,
    PageTables,
    /// What a block leaves for later blocks that share its KV cache.
    SharedKeys,
    /// For scalable softmax: the logarithm of each token's position, and the factor of each head's queries.
    LogPositions,
    HeadFactors,

    /// In latent attention: the part of the queries that RoPE leaves alone.
    QueryNope,
    AbsorbedQuery,
    LatentContext,

    IndexerQuery,
    IndexerWeights,
    /// The blocks that the indexer selected for each token.
    TopK,
    /// The groups of blocks that later indexers select among.
    Candidates,
    CompressorValues,
    CompressorGates,
    /// The compressor's values and gates, after those of earlier positions in the same block.
    JoinedValues,
    JoinedGates,
    CompressedKeys,

    Convolved,
    /// In delta attention: the low-rank forms of the decay and of the output gate.
    DecayLowRank,
    GateLowRank,

    /// The scores of a router or of an indexer.
    Scores,
    /// The experts that a table gives each token.
    HashedExperts,
    ExpertChoices,
    PredictedChoices,
    /// On a card: the choices of all routed layers in a short pass.
    RoutingLog,
    ExpertOutputs,
    /// The shared expert's output, and the sums of the experts that other devices ran.
    PartialSums,
    SharedExpertGate,
    /// The input and the output of experts that work in a latent space.
    LatentInput,
    LatentOutput,

    /// What a long batch keeps for all its tokens: the residual streams, the rows that stages carry to later ones,
    /// RoPE's angles, and one routed layer's input, choices and sum.
    LongStreams,
    LongCarried,
    LongAngles,
    LongInput,
    LongChoices,
    LongSums,

    /// Gemma's per-layer inputs of all blocks, and the rows of the table that they are made from.
    PerLayerInputs,
    PerLayerRows,

    MtpInput,
    MtpResidual,

    /// RoPE's cosines and sines. A model has a buffer for each set of frequencies and positions.
    Angles,
    WindowAngles,
    CompressedAngles,
    InverseAngles,
    InverseCompressedAngles,
    SmallBlockAngles,
    LargeBlockAngles,
    /// The attention temperature of each token. This is the last buffer.
    Temperatures,
}

impl Buffer {
    pub(super) const COUNT: usize = Self::Temperatures as usize + 1;
}

/// The layout of one device's scratch memory, in 32-bit words.
pub struct Scratch {
    starts: [usize; Buffer::COUNT],
    lengths: [usize; Buffer::COUNT],
}

impl Default for Scratch {
    fn default() -> Self {
        Self { starts: [0; Buffer::COUNT], lengths: [0; Buffer::COUNT] }
    }
}

impl Scratch {
    /// Makes the region's buffer large enough to hold it.
    pub fn declare(&mut self, region: Region) {
        let length = &mut self.lengths[region.buffer as usize];
        *length = (*length).max(region.start + region.words);
    }

    /// Lays the buffers out one after another, and returns the words that they take together.
    pub fn lay_out(&mut self) -> usize {
        let mut end = 0;
        for (start, length) in self.starts.iter_mut().zip(self.lengths) {
            *start = end;
            end += length.next_multiple_of(ALIGNMENT_WORDS);
        }
        end
    }

    /// Where a region lies in the whole block.
    pub fn range(&self, Region { buffer, start, words }: Region) -> Range<usize> {
        let fits = start + words <= self.lengths[buffer as usize];
        assert!(fits, "{buffer:?} was not declared so large on this device");
        let first = self.starts[buffer as usize] + start;
        first..first + words
    }
}
