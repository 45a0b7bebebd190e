// What is done to a row of activations before it is multiplied: a norm and a gate. A thread takes a group.
#include "common.glsl"

bool changes_values(InputPrologue prologue) { return prologue.norm.weights != 0 || prologue.gates != 0; }

// The factor of a norm over the whole row, or else 1. The whole block calls it.
float row_factor_of(InputPrologue prologue, int row) {
    if (prologue.norm.length_ != prologue.width) return 1.0;
    return block_norm_factor(row_at(prologue.input_, row, prologue.width), prologue.norm);
}

// The values from `first` on, with zeros beyond the row's end.
void run_prologue(InputPrologue prologue, int row, float row_factor, int first, out vec4 values[8]) {
    const int width = prologue.width, span = prologue.norm.length_;
    const Address source = row_at(prologue.input_, row, width);
    float factor = row_factor;
    [[unroll]] for (int part = 0; part < 8; part++) {
        const int i = first + 4 * part;
        vec4 four = load_four(source, i, width);
        if (span == width) {
            four = four * factor * load_four(prologue.norm.weights, i, width);
        } else if (span > 0 && i < width) {
            const int start = i & -span;
            if (part == 0 || start == i) {
                float sum = 0;
                for (int j = start >> 2; j < (start + span) >> 2; j++)
                    sum += dot(Float4s(source).at[j], Float4s(source).at[j]);
                factor = inversesqrt(sum / span + prologue.norm.epsilon);
            }
            four = four * factor * Float4s(prologue.norm.weights).at[(i - start) >> 2];
        }
        if (prologue.gates != 0 && i < width) {
            const int head = row * (width / prologue.gate_width) + i / prologue.gate_width;
            const vec4 gates =
                Float4s(row_at(prologue.gates, head, prologue.gate_stride)).at[i % prologue.gate_width >> 2];
            four /= 1.0 + exp(-gates);
            if (prologue.gate_is_silu != 0) four *= gates;
        }
        values[part] = four;
    }
}

void store_group(Address row, int first, int width, vec4 values[8]) {
    [[unroll]] for (int part = 0; part < 8; part++)
        store_four(row, first + 4 * part, width, values[part]);
}
