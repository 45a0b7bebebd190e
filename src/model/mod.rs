//! A model: an embedding, a stack of layers that each add to the residual stream, and a head.
//!
//! A [`Model`] holds weights, and the [graphs](graph) of its last passes. What its sequences have seen is in
//! [`Caches`], and scratch belongs to the devices.

mod arch;
mod blueprint;
mod caches;
mod check;
mod drafting;
mod embeddings;
mod forward;
mod graph;
mod head;
mod layers;
mod loader;
mod long_batch;
mod mtp;
mod saved;
mod short_pass;

pub use arch::is_encoder;
use blueprint::Blueprint;
use caches::CacheRequest;
pub use caches::{Caches, Capacity, Part};
pub use check::{Role, check_header};
pub use drafting::Drafting;
use embeddings::Classifier;
pub use forward::Pass;
use graph::Graph;
pub use head::Head;
use layers::{Embedding, FfnConfig, HyperConnection};
pub use loader::Loader;
pub use long_batch::LongBatch;
use long_batch::LongScratch;
use mtp::MtpHead;
pub use saved::{LAYOUT_VERSION, SavedLayout};

pub use crate::backend::Run;
use crate::backend::{
    Buffer, Detail, Device, DeviceChoice, Devices, Need, Norm, Projection, Rows, TopLogits,
};
use crate::error::Result;
use crate::gguf::Extent;
use crate::ledger::{Item, Ledger};
use crate::moe::MoeLayer;

/// What is placed on one device as a whole: a layer with the norm of its input, or the head.
///
/// A block of the file, such as `blk.3`, is usually two layers: attention, and a feed-forward network.
#[derive(Clone, Debug, Default)]
pub struct Stage {
    pub device: Device,
    /// The `N` of `blk.N`, unless it is the head.
    pub block: Option<usize>,
    /// Whether that is the MTP block.
    pub is_draft: bool,
    /// Its index among the routed layers, if it is one.
    pub routed_layer: Option<usize>,
    /// The names of its dense matrices.
    pub matrices: Vec<String>,
    /// The size of its dense weights, and of the KV caches that have been made for it.
    pub bytes: u64,
}

pub struct Model {
    blueprint: Blueprint,
    /// One for each layer, then one for the MTP head's input if that is loaded, and then one for the head.
    pub stages: Vec<Stage>,
    /// Metadata that preheat does not know, and that does not look as if it changed the result.
    pub unknown_keys: Vec<String>,
    cache_requests: Vec<CacheRequest>,
    moe_layers: Vec<MoeLayer>,
    /// The number of layers before the MTP block.
    main_layers: usize,
    drafting: Drafting,
    mtp: Option<MtpHead>,
    /// With hyper-connections, it makes one stream of all for the head.
    head_connection: Option<HyperConnection>,
    head_norm: Option<Norm>,
    /// The output matrix. A model that embeds has none.
    head: Option<Projection>,
    /// A reranker has this in its place.
    classifier: Option<Classifier>,
    /// It is present if the head is on a card.
    top_logits: Option<TopLogits>,
    /// All residual streams side by side. If there is only one, this is `residual`.
    streams: Rows,
    /// The one residual stream, or the input that a hyper-connection gathered from all.
    residual: Rows,
    layer_input: Rows,
    layer_output: Rows,
    /// On the cards: the choices of all routed layers in a short pass.
    routing_log: Rows<DeviceChoice>,
    long_scratch: Option<LongScratch>,
    /// The graphs of the last pass of the model, and of the last pass that drafted with the MTP head.
    main_graph: Graph,
    draft_graph: Graph,
}

impl Model {
    /// `logit_rows` is the most tokens whose logits will be asked for at once, or the most inputs that a reranker
    /// scores at once.
    pub fn load(mut loader: Loader, logit_rows: usize) -> Result<Self> {
        let build = arch::find(loader.keys.architecture)?;
        let blueprint = build(&mut loader)?;
        let Embedding { width, vocabulary, .. } = blueprint.embedding;
        let main_layers = loader.stages.iter().take_while(|stage| !stage.is_draft).count();
        let mut mtp = loader.drafting.head.then(|| MtpHead::load(&mut loader, &blueprint)).transpose()?;

        loader.begin_stage(None);
        let mut head = None;
        let mut top_logits = None;
        let mut classifier = None;
        if let Some(pooling) = loader.pooling {
            classifier = Classifier::load_for(&mut loader, pooling, logit_rows)?;
        } else {
            let logits = loader.scratch_rows(Buffer::Logits, logit_rows, vocabulary);
            loader.backend().reserve(Need::Transfer { words: logits.length() });
            top_logits = head::reserve_top_logits(&mut loader, logits);
            // Without an output matrix of its own, a model uses its embedding.
            let name = if loader.has("output.weight") { "output" } else { "token_embd" };
            head = Some(loader.projection_onto(name, width, logits)?.scaled(blueprint.logit_scale));
            if let Some(mtp) = &mut mtp {
                mtp.load_output(&mut loader, logits)?;
            }
        }
        let head_connection =
            blueprint.streams.map(|streams| streams.connect_head(&mut loader)).transpose()?;
        let head_norm = blueprint.has_norms().then(|| loader.norm("output_norm", width)).transpose()?;

        // A dense model may have the keys of a router too, and they must not count as unknown.
        FfnConfig::USUAL.rule(&loader)?;
        let unknown_keys = loader.keys.check_all_asked()?;
        loader.check_all_used()?;
        let residual = loader.scratch_everywhere(Buffer::Residual, width);
        let streams = match blueprint.streams {
            Some(streams) => loader.scratch_everywhere(Buffer::Streams, streams.count * width),
            None => residual,
        };
        Ok(Self {
            blueprint,
            unknown_keys,
            main_layers,
            mtp,
            head_connection,
            head_norm,
            head,
            classifier,
            top_logits,
            streams,
            residual,
            layer_input: loader.scratch_everywhere(Buffer::LayerInput, width),
            layer_output: loader.scratch_everywhere(Buffer::LayerOutput, width),
            routing_log: Rows::new(Buffer::RoutingLog, 0, 0),
            long_scratch: None,
            drafting: loader.drafting,
            cache_requests: loader.cache_requests,
            moe_layers: loader.moe_layers,
            stages: loader.stages,
            main_graph: Graph::default(),
            draft_graph: Graph::default(),
        })
    }

    pub fn vocabulary(&self) -> usize {
        self.blueprint.embedding.vocabulary
    }

    /// The most tokens in one call of [`Model::logits`].
    pub fn logit_rows(&self) -> usize {
        self.head.map_or(0, |head| head.output.count)
    }

    /// The token embedding, which is read a row at a time, and so is not among the dense weights.
    pub fn lookup_table(&self) -> Extent {
        self.blueprint.embedding.extent
    }

    /// Makes the caches that passes will work on, and the room for those passes' graphs.
    pub fn new_caches(
        &mut self,
        capacity: Capacity,
        devices: &mut Devices,
        ledger: &mut Ledger,
    ) -> Result<Caches> {
        let caches =
            Caches::new(&self.cache_requests, &mut self.stages, capacity, self.drafting, devices, ledger)?;
        let tokens = self.residual.count;
        let head = Head { rows: 1, detail: Detail::Top };
        let largest = graph::Shape {
            tokens,
            outputs: tokens,
            layers: 0..self.main_layers,
            head: self.head.map(|_| head),
            is_warmup: true,
            is_one_run: false,
        };
        let main_size = Graph::measure(|graph| self.record_pass(graph, &caches, &largest));
        let draft_head = Head { rows: capacity.sequences.min(self.logit_rows()), ..head };
        let draft_size = Graph::measure(|graph| self.record_draft(graph, &caches, draft_head));
        self.reserve_short_passes(devices, capacity, main_size.transfer_words.div_ceil(tokens));
        ledger.count(Item::Bookkeeping, main_size.bytes() + draft_size.bytes());
        if !ledger.is_dry() {
            self.main_graph = Graph::with_capacity(main_size);
            self.draft_graph = Graph::with_capacity(draft_size);
        }
        Ok(caches)
    }

    fn head_device(&self) -> Device {
        self.stages[self.stages.len() - 1].device
    }
}
