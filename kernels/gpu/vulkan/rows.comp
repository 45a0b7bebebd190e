#version 460
#extension GL_GOOGLE_include_directive : require
// Passes over rows of activations: norms, sums and gates.
#include "history.glsl"
#include "prologue.glsl"

ARGUMENTS(NormArguments, norming);
ARGUMENTS(PrepareArguments, preparing);
ARGUMENTS(LayerNormArguments, layer);
ARGUMENTS(AddArguments, adding);
ARGUMENTS(ElementwiseArguments, each);
ARGUMENTS(HistoryArguments, ring);

void rms_norm() {
    const int width = norming.norm.length_;
    const Address row = row_at(norming.input_, BLOCK.x, width);
    const float factor = block_norm_factor(row, norming.norm);
    for (int i = THREAD; i < width; i += THREADS) {
        Floats(row_at(norming.output_, BLOCK.x, width)).at[i] =
            Floats(row).at[i] * factor * Floats(norming.norm.weights).at[i];
    }
}

void prepare() {
    const InputPrologue prologue = preparing.prologue;
    const int row = BLOCK.x, width = prologue.width;
    const float factor = row_factor_of(prologue, row);
    for (int first = 0; first * GROUP < width; first += THREADS) {
        const int group = first + THREAD;
        const bool exists = group * GROUP < width;
        vec4 values[8];
        if (exists) run_prologue(prologue, row, factor, group * GROUP, values);
        // The result may replace values that another thread's norm has to read.
        memory_barrier();
        if (exists && prologue.result != 0)
            store_group(row_at(prologue.result, row, width), group * GROUP, width, values);
        if (exists && prologue.needs_groups != 0)
            Groups(preparing.groups).at[row * (width / GROUP) + group] = quantize(values);
    }
}

void layer_norm() {
    const int width = layer.norm.length_;
    const Address start = row_at(layer.values, BLOCK.x, width);
    Floats row = Floats(start);
    float sum = 0;
    for (int i = THREAD; i < width; i += THREADS) sum += row.at[i];
    const float mean = team_sum(sum, THREADS) / width;
    for (int i = THREAD; i < width; i += THREADS) row.at[i] -= mean;
    const float factor = block_norm_factor(start, layer.norm);
    for (int i = THREAD; i < width; i += THREADS) {
        row.at[i] = row.at[i] * factor * Floats(layer.norm.weights).at[i] + Floats(layer.biases).at[i];
    }
}

void add() {
    const int i = BLOCK.x * THREADS + THREAD, count = int(adding.length_);
    if (i >= count) return;
    float sum = Floats(adding.sums).at[i];
    for (int part = 0; part < adding.parts; part++)
        sum += Floats(row_at(adding.values, part, count)).at[i] * adding.scale;
    store_result(adding.sums, i, sum, adding.fused_add);
}

const int COPY = 0, SIGMOID = 2, SILU = 3, GELU = 4, SUM = 5, SOFT_CAP = 6, OWN_SIGMOID = 7, OWN_SILU = 8,
          SOFTPLUS = 9, EXP = 10, SIGNED_ROOT = 11;

float apply(int function, float from, float to) {
    switch (function) {
    case COPY:
        return from;
    case SIGMOID:
        return to * sigmoid(from);
    case SILU:
        return to * from * sigmoid(from);
    case GELU:
        return to * from * sigmoid(1.595769 * from * (1 + 0.044715 * from * from));
    case SUM:
        return to + from;
    case SOFT_CAP:
        return soft_cap(from, to);
    case OWN_SIGMOID:
        return from * sigmoid(to);
    case OWN_SILU:
        return to * sigmoid(to);
    case SOFTPLUS:
        return softplus(to);
    case EXP:
        return exp(to);
    case SIGNED_ROOT:
        return max(sqrt(abs(to)), from) * sign(to);
    default:
        return to * from;
    }
}

void elementwise() {
    const int i = BLOCK.x * THREADS + THREAD, row = i / each.width, column = i % each.width;
    if (row >= each.rows) return;
    const float from = float_or(each.from, row * each.from_stride + column * each.from_step, each.constant);
    Floats to = Floats(row_at(each.to, row, each.to_stride));
    to.at[column] = apply(each.function, from, to.at[column]);
}

void shift_or_append() {
    const History history = ring.history;
    const int column = BLOCK.y * THREADS + THREAD;
    if (column >= history.width) return;
    const RunPlace run = run_of(ring.batch, BLOCK.x);
    const int position = position_of(run, BLOCK.x);
    if (KERNEL == SHIFT) {
        const int earlier = position - ring.distance;
        Floats(row_at(ring.output_, BLOCK.x, history.width)).at[column] =
            earlier < 0 ? 0.0 : history_at(history, run, earlier).at[column];
    } else if (position + history.length_ >= run.position + run.tokens) {
        Floats kept = in_ring(history, run, position);
        kept.at[column] = history_at(history, run, position).at[column];
    }
}

void main() {
    if (KERNEL == RMS_NORM) rms_norm();
    else if (KERNEL == PREPARE) prepare();
    else if (KERNEL == LAYER_NORM) layer_norm();
    else if (KERNEL == ADD) add();
    else if (KERNEL == ELEMENTWISE) elementwise();
    else shift_or_append();
}
