//! Models that answer any prompt with a given text, so that a test can choose what there is to parse.

use preheat::unstable::{Strings, TensorSpec, TensorType};

use crate::support::generated::Shape;
use crate::support::model::Model;

const TEMPLATE: &str = "{% if tools %}<tool_call>{{ tools | map(attribute='function.name') | join }}{% endif %}\
    {% for message in messages %}<|user|>{{ message.role }}:{{ message.content }}\
    {% for call in message.tool_calls %}({{ call.function.name }} {{ call.function.arguments | tojson }}){% endfor %}\
    {% endfor %}{% if add_generation_prompt %}<|user|>{% if enable_thinking %}<think>{% endif %}{% endif %}";

/// How GPT-2's byte-level vocabulary writes these bytes: those that do not print become code points from 256 on.
fn spell(bytes: &[u8]) -> String {
    let prints = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..);
    let moved = |byte: u8| 256 + (0..byte).filter(|byte| !prints(byte)).count() as u32;
    bytes
        .iter()
        .map(|byte| char::from_u32(if prints(byte) { (*byte).into() } else { moved(*byte) }).unwrap())
        .collect()
}

/// A model that answers any prompt with these pieces, one token each. Its layers add nothing, each piece's embedding is
/// a unit vector of its own, and the output matrix maps that vector to the next piece.
pub fn reciting_model(pieces: &[&[u8]]) -> Model {
    const END: usize = 1;
    let mut model = Shape::SMALL.model();
    let width = Shape::SMALL.width as usize;
    for (spec, bytes) in &mut model.tensors {
        if spec.name.starts_with("blk.") {
            bytes.fill(0);
        }
    }
    let mut all = Vec::from(["<s>", "</s>", "<|user|>", "qq"].map(String::from));
    all.extend((0..=255).map(|byte| spell(&[byte])));
    let first = all.len();
    let count = first + pieces.len();
    all.extend(pieces.iter().map(|piece| spell(piece)));
    let kinds: Vec<i32> = (0..count).map(|token| if token < 3 { 3 } else { 1 }).collect();
    model.metadata.set("tokenizer.ggml.tokens", all.iter().collect::<Strings>());
    model.metadata.set("tokenizer.ggml.merges", Strings::from_iter(["q q"]));
    model.metadata.set("tokenizer.ggml.token_type", &kinds[..]);
    model.metadata.set("tokenizer.chat_template", TEMPLATE);
    model.metadata.remove("granitemoe.vocab_size");

    let mut embedding = vec![0f32; count * width];
    for token in 0..count {
        embedding[token * width + (token + 1).saturating_sub(first)] = 1.0;
    }
    let mut head = vec![0f32; count * width];
    for (axis, token) in (first..count).chain([END]).enumerate() {
        head[token * width + axis] = 100.0;
    }
    for (name, values) in [("token_embd", embedding), ("output", head), ("output_norm", vec![1.0; width])] {
        let shape =
            [width, count][..1 + usize::from(values.len() > width)].iter().map(|&size| size as u64).collect();
        let spec = TensorSpec { name: format!("{name}.weight"), kind: TensorType::F32, shape };
        model.tensors.retain(|(other, _)| other.name != spec.name);
        model.tensors.push((spec, bytemuck::cast_slice(&values).into()));
    }
    model
}
