//! Gives the files of other converters, chiefly Ollama's, the names and meanings that llama.cpp's would have.
//!
//! Only the header in memory changes, so every tensor stays the same range of the file. A layout that could be used
//! only by repacking its weights is refused.

use super::{Metadata, Strings, Tensor};
use crate::error::{Result, fail};

const ARCHITECTURE: &str = "general.architecture";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";

/// Ollama keeps a whole multimodal model in one file. These are the prefixes of what is not the text model.
const OTHER_PARTS: &[(&str, &str)] = &[
    ("v.", "vision encoder"),
    ("model.vision_tower.", "vision encoder"),
    ("a.", "audio encoder"),
    ("mm.", "multimodal projector"),
    // Its norms are still offset by one, as they are in the safetensors, so it cannot draft as it lies.
    ("mtp.", "unconverted MTP block"),
];

/// A tensor that is in a model's file but is no part of the text model.
#[derive(Clone, Debug)]
pub struct SetAside {
    /// The tensor.
    pub tensor: Tensor,
    /// What it belongs to, such as "vision encoder".
    pub part: &'static str,
}

/// Rewrites a header, and returns the tensors that it took out. A file from llama.cpp's converter stays as it is,
/// except where its family names a thing differently from all others.
pub fn translate(metadata: &mut Metadata, tensors: &mut Vec<Tensor>) -> Result<Vec<SetAside>> {
    let Ok(Some(architecture)) = metadata.get::<&str>(ARCHITECTURE) else { return Ok(Vec::new()) };
    let architecture = architecture.to_owned();
    let mut header = Translation { architecture, metadata, tensors };
    match header.architecture.as_str() {
        "gptoss" => header.gpt_oss()?,
        "glm4moelite" => header.glm4moelite(),
        // Unsloth's files of GLM-5.3-Flash are older than llama.cpp's name for it.
        "glm5next" => header.rename_architecture("glm5-next"),
        "qwen3moe" | "qwen3next" | "qwen35" | "qwen35moe" => header.qwen(),
        "lfm2" | "lfm2moe" => header.lfm2(),
        "nemotron_h" | "nemotron_h_moe" => header.nemotron_h(),
        "gemma4" => header.gemma4(),
        "mistral3" => header.mistral3(),
        "llama" => header.llama(),
        "deepseek2" => {}
        _ => return Ok(Vec::new()),
    }
    // Ollama copies the type of scaling from config.json, where these two mean that there is none.
    let scaling = header.key("rope.scaling.type");
    if matches!(header.text(&scaling), Some("" | "default")) {
        header.metadata.set(&scaling, "none");
    }
    header.name_end_tokens();
    Ok(header.take_other_parts())
}

/// Fails with a better message than "unknown type" if a tensor's type `id` is known to come from another program.
pub fn explain_unknown_type(metadata: &Metadata, id: u32) -> Result<()> {
    /// Ollama gave MXFP4 this id before ggml had the type. The values in such a block are in another order.
    const EARLY_MXFP4: u32 = 4;
    if id == EARLY_MXFP4 && matches!(metadata.get(ARCHITECTURE), Ok(Some("gptoss"))) {
        return refuse_early_gpt_oss("are in an MXFP4 layout of Ollama's own");
    }
    Ok(())
}

fn refuse_early_gpt_oss(why: &str) -> Result<()> {
    fail!(
        Model,
        "this is an early Ollama file of gpt-oss, whose experts {why}; pull the model again with Ollama, or download \
         ggml-org's GGUF of it"
    )
}

struct Translation<'a> {
    architecture: String,
    metadata: &'a mut Metadata,
    tensors: &'a mut Vec<Tensor>,
}

impl Translation<'_> {
    fn gpt_oss(&mut self) -> Result<()> {
        // Under this name, llama.cpp's files have all of gate's rows and then all of up's.
        if self.tensors.iter().any(|tensor| tensor.name.contains("ffn_gate_up_exps")) {
            return refuse_early_gpt_oss("have the rows of gate and up interleaved");
        }
        self.rename_architecture("gpt-oss");
        self.rename_tensors(&[
            ("attn_out.weight", "attn_output.weight"),
            ("attn_out.bias", "attn_output.bias"),
            ("attn_sinks", "attn_sinks.weight"),
            ("ffn_norm.weight", "post_attention_norm.weight"),
        ]);
        // Without a type, the factor would be read as that of linear scaling.
        let scaling = self.key("rope.scaling.type");
        if self.text(&scaling).is_none() {
            self.metadata.set(&scaling, "yarn");
        }
        self.name_pre_tokenizer("gpt-4o");
        Ok(())
    }

    /// GLM-4.7-Flash.
    fn glm4moelite(&mut self) {
        self.rename_architecture("deepseek2");
        // Ollama has a head's sizes under the plain keys and the latent's under `_mla`, the reverse of llama.cpp.
        for plain in ["attention.key_length", "attention.value_length"] {
            let (plain, mla) = (self.key(plain), self.key(&format!("{plain}_mla")));
            if let Some(latent_size) = self.metadata.remove(&mla)
                && let Some(head_size) = self.metadata.set(&plain, latent_size)
            {
                self.metadata.set(&mla, head_size);
            }
        }
        self.name_pre_tokenizer("glm4");
    }

    fn qwen(&mut self) {
        self.rename_tensors(&[("ssm_dt", "ssm_dt.bias")]);
        self.rename_keys(&[("norm_top_k_prob", "expert_weights_norm")]);
    }

    /// llama.cpp gives the norm before the head the name of one after the embedding.
    fn lfm2(&mut self) {
        for tensor in self.tensors.iter_mut().filter(|tensor| tensor.name == "token_embd_norm.weight") {
            tensor.name = "output_norm.weight".into();
        }
    }

    /// Its norms are RMS norms, although some files have only a layer norm's epsilon.
    fn nemotron_h(&mut self) {
        let keys =
            ["attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"].map(|name| self.key(name));
        if let [Ok(None), Ok(Some(epsilon))] = keys.each_ref().map(|key| self.metadata.get::<f32>(key)) {
            self.metadata.set(&keys[0], epsilon);
        }
    }

    fn gemma4(&mut self) {
        self.rename_tensors(&[("ffn_gate_inp.per_expert_scale", "ffn_down_exps.scale")]);
        // The vocabulary is BPE, although Ollama labels it as SentencePiece.
        if self.text(PRE_TOKENIZER) == Some("gemma4") && self.text("tokenizer.ggml.model") == Some("llama") {
            self.metadata.set("tokenizer.ggml.model", "gemma4");
        }
    }

    fn mistral3(&mut self) {
        self.rename_keys(&[
            ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
            ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
            ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
            ("rope.scaling_beta", "attention.temperature_scale"),
        ]);
        // llama.cpp has no key for this, and takes it to be 1. The loader refuses any other value by name.
        let mscale = self.key("rope.scaling.mscale");
        if matches!(self.metadata.get::<f32>(&mscale), Ok(Some(1.0))) {
            self.metadata.remove(&mscale);
        }
        self.name_pre_tokenizer("tekken");
    }

    fn llama(&mut self) {
        const LLAMA_3_EOT_ID: usize = 128_009;
        self.rename_keys(&[("attention.head_dim", "attention.key_length")]);
        let tokens = self.metadata.get::<&Strings>("tokenizer.ggml.tokens").ok().flatten();
        if tokens.and_then(|tokens| tokens.get(LLAMA_3_EOT_ID)) == Some(b"<|eot_id|>") {
            self.name_pre_tokenizer("llama-bpe");
        }
    }

    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    /// A key's value if it is text. One of another type is left for its reader to refuse.
    fn text(&self, key: &str) -> Option<&str> {
        self.metadata.get(key).ok().flatten()
    }

    fn rename_architecture(&mut self, new: &str) {
        let old_prefix = self.key("");
        let names = self.metadata.iter().filter_map(|(key, _)| key.strip_prefix(&old_prefix));
        for name in names.map(str::to_owned).collect::<Vec<_>>() {
            self.metadata.rename(&self.key(&name), &format!("{new}.{name}"));
        }
        self.metadata.set(ARCHITECTURE, new);
        self.architecture = new.into();
    }

    /// Takes pairs of an old and a new name, each without the architecture before it.
    fn rename_keys(&mut self, names: &[(&str, &str)]) {
        for (old, new) in names {
            self.metadata.rename(&self.key(old), &self.key(new));
        }
    }

    /// Takes pairs of an old and a new name, each without `blk.N.` before it.
    fn rename_tensors(&mut self, names: &[(&str, &str)]) {
        for tensor in self.tensors.iter_mut() {
            let Some(block) = tensor.block() else { continue };
            let own_name = tensor.name.splitn(3, '.').nth(2);
            if let Some((_, new)) = names.iter().find(|(old, _)| own_name == Some(old)) {
                tensor.name = format!("blk.{block}.{new}");
            }
        }
    }

    /// Ollama's own engine takes the pre-tokenizer from the architecture, so its files may not name the right one.
    fn name_pre_tokenizer(&mut self, name: &str) {
        let is_byte_level = self.text("tokenizer.ggml.model") == Some("gpt2");
        if is_byte_level && matches!(self.text(PRE_TOKENIZER), None | Some("" | "default")) {
            self.metadata.set(PRE_TOKENIZER, name);
        }
    }

    /// Ollama lists the tokens that end generation, where llama.cpp has a key for each.
    fn name_end_tokens(&mut self) {
        const KEYS: [&str; 3] =
            ["tokenizer.ggml.eos_token_id", "tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id"];
        let Ok(Some(listed)) = self.metadata.get::<Vec<u32>>("tokenizer.ggml.eos_token_ids") else { return };
        let named = KEYS.map(|key| self.metadata.get::<u32>(key).ok().flatten());
        let free_keys = KEYS.iter().zip(named).filter(|(_, id)| id.is_none());
        for ((key, _), id) in free_keys.zip(listed.into_iter().filter(|&id| !named.contains(&Some(id)))) {
            self.metadata.set(key, id);
        }
    }

    fn take_other_parts(&mut self) -> Vec<SetAside> {
        let mut set_aside = Vec::new();
        for tensor in std::mem::take(self.tensors) {
            match OTHER_PARTS.iter().find(|(prefix, _)| tensor.name.starts_with(prefix)) {
                Some(&(_, part)) => set_aside.push(SetAside { tensor, part }),
                None => self.tensors.push(tensor),
            }
        }
        set_aside
    }
}
