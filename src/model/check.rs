//! What a header alone says of whether a file can run. A download asks this before it starts, and a load asks it too.

use preheat_quant::TensorType;

use super::arch;
use crate::error::{Result, fail};
use crate::gguf::{Gguf, Header, Metadata, Tensor};

/// The architectures of files that only draft for another model, and the endings of more such names.
const DRAFTERS: &[&str] = &["dflash", "dspark", "eagle3", "assistant", "mtp"];

/// What a GGUF file is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A model that runs by itself, whether or not preheat has its architecture.
    Model,
    /// A draft model or an MTP block, for speculation with another file.
    Drafter,
    /// A multimodal projector, or *mmproj*.
    Projector,
    /// A LoRA adapter.
    Adapter,
    /// An importance matrix or a control vector.
    Other,
}

impl Role {
    /// The role of a whole file, or of the model whose first shard this is.
    pub fn of(header: &Header) -> Self {
        let is_split = matches!(header.metadata.get::<u32>("split.count"), Ok(Some(2..)));
        // One shard's tensors do not show what the model lacks.
        Self::of_model(&header.metadata, if is_split { &[] } else { &header.tensors })
    }

    /// The role of a file that has been opened with all of its shards.
    pub(crate) fn of_files(gguf: &Gguf) -> Self {
        Self::of_model(&gguf.metadata, gguf.tensors())
    }

    pub(super) fn of_model(metadata: &Metadata, tensors: &[Tensor]) -> Self {
        let text = |key: &str| metadata.get::<&str>(key).ok().flatten().unwrap_or_default();
        let architecture = text("general.architecture");
        let is_mtp_only =
            tensors.iter().any(Tensor::is_nextn) && !tensors.iter().any(|tensor| tensor.block() == Some(0));
        match (text("general.type"), architecture) {
            ("mmproj" | "projector", _) | (_, "clip") => Self::Projector,
            ("adapter", _) => Self::Adapter,
            ("imatrix", _) | (_, "controlvector") => Self::Other,
            _ if is_mtp_only || DRAFTERS.iter().any(|ending| architecture.ends_with(ending)) => Self::Drafter,
            _ => Self::Model,
        }
    }
}

/// Fails if the header of a whole file, or of a first shard, shows that the model cannot run.
pub fn check_header(header: &Header) -> Result<()> {
    check_metadata(&header.metadata, Role::of(header))?;
    // The table of a hash-routed layer is the only tensor of integers.
    header.tensors.iter().filter(|tensor| tensor.kind != TensorType::I32).try_for_each(check_type)
}

pub(super) fn check_metadata(metadata: &Metadata, role: Role) -> Result<()> {
    let refuse = |what: &str| fail!(Model, "this file is {what}, and not a model; use the model's own GGUF");
    match role {
        Role::Model => Ok(()),
        Role::Drafter => refuse("only a drafter for speculative decoding"),
        Role::Projector => refuse("a multimodal projector (mmproj)"),
        Role::Adapter => refuse("a LoRA adapter"),
        Role::Other => refuse("an importance matrix or a control vector"),
    }?;
    let architecture = metadata.require("general.architecture")?;
    arch::find(architecture)?;
    let is_causal = !arch::is_encoder(architecture);
    if metadata.get(&format!("{architecture}.attention.causal"))? == Some(!is_causal) {
        fail!(
            Model,
            "the model's attention.causal is {}, which preheat does not implement for {architecture}; use another model",
            !is_causal
        );
    }
    Ok(())
}

/// Fails unless the kernels can compute with the tensor's type.
pub(super) fn check_type(Tensor { name, kind, .. }: &Tensor) -> Result<()> {
    if !kind.is_supported() {
        fail!(
            Model,
            "{name} has the type {kind}, which preheat cannot compute with; use another quant, such as Q4_K_M"
        );
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::gguf::Extent;

    fn header(keys: &[(&str, &str)], tensors: &[&str]) -> Header {
        let mut metadata = Metadata::default();
        for &(key, value) in keys {
            metadata.set(&format!("general.{key}"), value);
        }
        let tensor = |name: &&str| Tensor {
            name: name.to_string(),
            kind: TensorType::F32,
            shape: vec![1],
            extent: Extent::default(),
        };
        Header { version: 3, metadata, tensors: tensors.iter().map(tensor).collect() }
    }

    #[test]
    fn a_file_that_only_serves_a_model_is_told_from_one() {
        const QWEN: (&str, &str) = ("architecture", "qwen35moe");
        const MTP: &str = "blk.40.nextn.eh_proj.weight";
        for (header, role) in [
            (header(&[QWEN], &["blk.0.attn_norm.weight", MTP]), Role::Model),
            (header(&[QWEN], &[]), Role::Model),
            (header(&[QWEN], &["token_embd.weight", MTP]), Role::Drafter),
            (header(&[("architecture", "dflash")], &[]), Role::Drafter),
            (header(&[("architecture", "gemma4-assistant")], &[]), Role::Drafter),
            (header(&[("architecture", "clip")], &["v.blk.0.ln1.weight"]), Role::Projector),
            (header(&[QWEN, ("type", "adapter")], &[]), Role::Adapter),
            (header(&[("type", "imatrix")], &[]), Role::Other),
        ] {
            assert_eq!(Role::of(&header), role, "{header:?}");
            assert_eq!(check_header(&header).is_ok(), role == Role::Model, "{header:?}");
        }
        let mut first_shard = header(&[QWEN], &[MTP]);
        first_shard.metadata.set("split.count", 3u16);
        assert_eq!(Role::of(&first_shard), Role::Model);
    }

    #[test]
    fn what_cannot_run_is_named_from_the_header() {
        let refusal = |header: &Header| check_header(header).unwrap_err().to_string();
        assert!(refusal(&header(&[("architecture", "abacus")], &[])).contains("\"abacus\" is not supported"));

        let mut gemma = header(&[("architecture", "gemma4")], &["blk.0.ffn_up.weight"]);
        check_header(&gemma).unwrap();
        gemma.tensors[0].kind = TensorType::I16;
        assert!(refusal(&gemma).contains("blk.0.ffn_up.weight has the type I16"));
    }
}
