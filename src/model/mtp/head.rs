//! What comes before and after the layers of an MTP block, in each of the forms that the families give it.

use crate::backend::{Buffer, Device, Emit, History, Norm, Op, Projection, Rows, SequenceOp, Shift, Vector};
use crate::error::{ModelCause, Result, fail};
use crate::ledger::Item;
use crate::model::blueprint::Residual;
use crate::model::caches::{CacheId, CacheKind, CacheRequest};
use crate::model::graph::Graph;
use crate::model::layers::{Embedding, HyperConnection, Mixing, Streams};
use crate::model::{Blueprint, Caches, Loader};

/// The architectures with one residual stream whose hidden state is that stream, before the last norm.
const BEFORE_THE_NORM: [&str; 2] = ["mimo2", "step35"];
/// Those whose MTP block ends in a layer norm, which has no bias.
const WITH_A_LAYER_NORM: [&str; 1] = ["nemotron_h_moe"];

/// The norm between the MTP block and the output matrix.
#[derive(Clone, Copy)]
enum OutputNorm {
    /// A gated hyper-connection has taken its place.
    None,
    Rms(Norm),
    Layer {
        norm: Norm,
        bias: Vector,
    },
}

impl OutputNorm {
    fn load(loader: &mut Loader, block: usize, blueprint: &Blueprint) -> Result<Self> {
        if !blueprint.has_norms() {
            return Ok(Self::None);
        }
        let own_names =
            ["nextn.shared_head_norm", "layer_output_norm"].map(|name| format!("blk.{block}.{name}"));
        let own_name = own_names.iter().find(|name| loader.has(&format!("{name}.weight")));
        let width = loader.width;
        let norm = loader.norm(own_name.map_or("output_norm", String::as_str), width)?;
        if !WITH_A_LAYER_NORM.contains(&loader.keys.architecture) {
            return Ok(Self::Rms(norm));
        }
        let epsilon = loader.keys.optional("attention.layer_norm_epsilon")?.unwrap_or(norm.epsilon);
        Ok(Self::Layer { norm: Norm { epsilon, ..norm }, bias: loader.vector_of(width, vec![0.0; width]) })
    }

    fn apply(self, graph: &mut Graph, input: Rows, output: Rows) {
        if let Self::Rms(norm) = self {
            return graph.rms_norm(input, norm, output);
        }
        if input != output {
            graph.copy(input.whole(), output.whole());
        }
        if let Self::Layer { norm, bias } = self {
            graph.emit(Op::LayerNorm { rows: output, norm, bias });
        }
    }
}

pub struct MtpHead {
    /// What its tensors' names start with.
    prefix: String,
    pub device: Device,
    /// Its own embedding and output matrix, if it does not share the model's.
    pub embedding: Option<Embedding>,
    pub output: Option<Projection>,
    /// Whether a hidden state is the residual streams as they are. Otherwise it is the input of the output matrix.
    pub takes_streams: bool,
    /// If the block has several residual streams, this makes one of them at its end.
    connection: Option<HyperConnection>,
    embedding_norm: Norm,
    /// It applies to each stream by itself. If their weights differ, those come after it.
    hidden_norm: Norm,
    stream_weights: Option<Vector>,
    output_norm: OutputNorm,
    /// The last hidden states of each sequence.
    hidden_states: CacheId,
    /// For each token: the hidden state from the position before.
    previous: Rows,
    /// For each stream of each token: the embedding and that stream of the hidden state, side by side.
    joined: Rows,
    /// It makes each of the block's residual streams of those.
    input_projection: Projection,
    residual: Rows,
}

impl MtpHead {
    /// The block's layers must be the last of the blueprint.
    pub fn load(loader: &mut Loader, blueprint: &Blueprint) -> Result<Self> {
        let mtp_stage = loader.stages.last().filter(|stage| stage.is_draft);
        // A recurrent state would keep the tokens that the block drafts.
        let is_recurrent =
            |request: &CacheRequest| request.is_recurrent() && loader.stages[request.stage].is_draft;
        let has_state = loader.cache_requests.iter().any(is_recurrent);
        let Some(block) = mtp_stage.and_then(|stage| stage.block).filter(|_| !has_state) else {
            return Err(ModelCause::NoMtpHead.into());
        };
        loader.begin_stage(Some(block));
        let prefix = format!("blk.{block}.nextn");
        let name = |part: &str| format!("{prefix}.{part}");
        let width = loader.width;
        let device = loader.device();

        // A model with several streams may have only one in this block.
        let last_residual = blueprint.layers.last().map(|layer| &layer.residual);
        let streams = blueprint.streams.filter(|_| matches!(last_residual, Some(Residual::Hyper(..))));
        let hidden_width = streams.map_or(1, |streams| streams.count) * width;
        let (hidden_norm, stream_weights) = match streams {
            Some(Streams { mixing: Mixing::Gated, .. }) => {
                (loader.plain_norm(width)?, Some(loader.vector(&name("hnorm.weight"), &[hidden_width])?))
            }
            _ => (loader.norm(&name("hnorm"), width)?, None),
        };
        let has_connection =
            ["fn", "up"].iter().any(|part| loader.has(&name(&format!("hc_head_{part}.weight"))));
        let connect = |streams: Streams| match has_connection {
            true => streams.connect(loader, &name("hc_head"), false),
            false => streams.connect_head(loader),
        };
        let connection = streams.map(connect).transpose()?;

        let has_embedding = loader.has(&name("embed_tokens.weight"));
        let residual = loader.scratch_everywhere(Buffer::MtpResidual, hidden_width);
        let previous_buffer = if streams.is_some() { Buffer::NormedStreams } else { Buffer::LayerOutput };
        let history = CacheKind::DraftHistory { width: hidden_width, length: loader.history_length(1) };
        let head = Self {
            device,
            embedding: has_embedding.then(|| Embedding::load(loader, &name("embed_tokens"))).transpose()?,
            output: None,
            takes_streams: streams.is_some() || BEFORE_THE_NORM.contains(&loader.keys.architecture),
            connection,
            embedding_norm: loader.norm(&name("enorm"), width)?,
            hidden_norm,
            stream_weights,
            output_norm: OutputNorm::load(loader, block, blueprint)?,
            hidden_states: loader.request_cache(history),
            previous: loader.scratch(previous_buffer, hidden_width),
            joined: loader.scratch(Buffer::MtpInput, 2 * hidden_width),
            input_projection: loader.projection_onto(&name("eh_proj"), 2 * width, residual.split(width))?,
            residual,
            prefix,
        };
        head.list_as_draft(loader);
        Ok(head)
    }

    /// Has the plan list what drafting costs on lines of its own.
    fn list_as_draft(&self, loader: &mut Loader) {
        let residual_bytes = (self.residual.length() * size_of::<f32>()) as u64;
        loader.devices.relabel(self.device, [Item::Scratch, Item::DraftScratch], 2 * residual_bytes);
        for user in loader.devices_at_work() {
            loader.devices.relabel(user, [Item::Scratch, Item::DraftScratch], residual_bytes);
        }
        for stage in loader.stages.iter().filter(|stage| stage.is_draft) {
            loader.devices.relabel(stage.device, [Item::DenseWeights, Item::DraftWeights], stage.bytes);
        }
    }

    /// Loads its own output matrix, if it has one. The present stage must be that of the model's head.
    pub fn load_output(&mut self, loader: &mut Loader, logits: Rows) -> Result<()> {
        let prefix = &self.prefix;
        if self.embedding.as_ref().is_some_and(|embedding| embedding.vocabulary != logits.width) {
            fail!(Model, "{prefix}.embed_tokens has another vocabulary than the model; convert it again");
        }
        let name = format!("{prefix}.shared_head_head");
        if loader.has(&format!("{name}.weight")) {
            let output = loader.projection_onto(&name, loader.width, logits)?;
            let bytes = output.matrix.shape.bytes();
            loader.devices.relabel(loader.device(), [Item::DenseWeights, Item::DraftWeights], bytes);
            self.output = Some(output);
        }
        Ok(())
    }

    pub fn has_several_streams(&self) -> bool {
        self.connection.is_some()
    }

    /// The block's residual streams.
    pub fn residual(&self, tokens: usize) -> Rows {
        self.residual.take(tokens)
    }

    /// Where the tokens' embeddings wait for [`Self::record_input`].
    pub fn embeddings(&self, tokens: usize) -> Rows {
        self.input_projection.output.take(tokens)
    }

    pub fn history(&self, caches: &Caches) -> History {
        caches.history(self.hidden_states)
    }

    pub fn save_hidden_states(&self, caches: &Caches, rows: Rows) -> Op {
        Op::Sequence(SequenceOp::AppendHistory { rows, history: self.history(caches) })
    }

    /// Turns the embeddings into the block's residual streams, and returns those. `hidden` must hold the hidden states
    /// of all but the last token of each run.
    pub fn record_input(&self, graph: &mut Graph, caches: &Caches, hidden: Rows) -> Rows {
        let embeddings = self.embeddings(hidden.count);
        let width = embeddings.width;
        let previous = self.previous.take(hidden.count);
        let joined = self.joined.take(hidden.count);
        let shift = Shift { input: hidden, history: self.history(caches), distance: 1, output: previous };
        graph.emit(Op::Sequence(SequenceOp::Shift(shift)));
        graph.rms_norm(embeddings, self.embedding_norm, embeddings);
        for start in (0..joined.width).step_by(2 * width) {
            graph.copy(embeddings.whole(), joined.columns(start..start + width));
        }
        graph.rms_norm(previous, self.hidden_norm, previous);
        if let Some(weights) = self.stream_weights {
            graph.multiply_by_vector(previous, weights);
        }
        let pairs = joined.split(2 * width);
        graph.copy(previous.split(width).whole(), pairs.columns(width..2 * width));
        graph.project(pairs, &[self.input_projection.take(pairs.count)]);
        self.residual(hidden.count)
    }

    /// Makes the input of the output matrix from the block's `streams`, and saves the block's own hidden states.
    pub fn record_output(&self, graph: &mut Graph, caches: &Caches, streams: Rows, output: Rows) {
        let mut gathered = streams;
        if let Some(connection) = &self.connection {
            connection.gather(graph, streams, output);
            gathered = output;
        }
        self.output_norm.apply(graph, gathered, output);
        graph.emit(self.save_hidden_states(caches, if self.takes_streams { streams } else { output }));
    }
}
