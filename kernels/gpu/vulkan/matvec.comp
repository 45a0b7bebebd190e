#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require
// Matrices times up to eight tokens. A *team* of threads takes two rows at a time, and its threads take
// neighbouring *units* of them: a group, or eight floats. The rows of all teams of a block are a *tile*.
#include "formats.glsl"
#include "prologue.glsl"
#include "route.glsl"

ARGUMENTS(ProjectArguments, projection);
ARGUMENTS(NetworkArguments, call);

// With one token, the block runs the input's prologue for itself.
const bool STAGES = KERNEL == PROJECT_ONE || KERNEL == ACTIVATE_ONE;
const int TOKENS = STAGES || KERNEL == PROJECT_DOWN_ONE ? 1 : 8;
const int ROUTED = 0, DENSE = 1;

// The input's groups, and then its floats if the prologue has changed them.
shared uvec4 staged[SHARED_QUADS];

// Rows of activations, in each form that their matrices need. Where an address is 0, that form is staged.
struct Input {
    Address values, groups;
    int first_staged_float;
};

// For each token: its row of the input or -1, the product's factor, and this thread's sums of the two rows.
int input_rows[TOKENS];
float factors[TOKENS];
vec2 sums[TOKENS];

int units_of(Matrix matrix) { return divide_up(matrix.width, is_float_type(matrix.kind) ? 8 : GROUP); }

vec4 input_four(Input source, int row, int i, int width) {
    if (!STAGES || source.values != 0) return load_four(row_at(source.values, row, width), i, width);
    return i < width ? uintBitsToFloat(staged[source.first_staged_float + (i >> 2)]) : vec4(0);
}

Quantized input_group(Input source, int row, int unit, int width) {
    if (!STAGES) return Groups(source.groups).at[row * (width / GROUP) + unit];
    return Quantized(staged[3 * unit], staged[3 * unit + 1], uintBitsToFloat(staged[3 * unit + 2]));
}

void add_unit(Matrix matrix, Address base, int first_row, int unit, Input source) {
    const Address upper = row_of(matrix, base, first_row), lower = row_of(matrix, base, first_row + 1);
    const int width = matrix.width;
    if (is_float_type(matrix.kind)) {
        vec4 weights[4];
        load_eight(matrix.kind, upper, 8 * unit, width, weights[0], weights[1]);
        load_eight(matrix.kind, lower, 8 * unit, width, weights[2], weights[3]);
        [[unroll]] for (int token = 0; token < TOKENS; token++) {
            const int row = input_rows[token];
            if (TOKENS > 1 && row < 0) continue;
            const vec4 low = input_four(source, row, 8 * unit, width),
                       high = input_four(source, row, 8 * unit + 4, width);
            sums[token] += factors[token] * vec2(dot(weights[0], low) + dot(weights[1], high),
                                                 dot(weights[2], low) + dot(weights[3], high));
        }
        return;
    }
    const Group first = group_at(matrix.kind, upper, unit), second = group_at(matrix.kind, lower, unit);
    [[unroll]] for (int token = 0; token < TOKENS; token++) {
        if (TOKENS > 1 && input_rows[token] < 0) continue;
        const Quantized x = input_group(source, input_rows[token], unit, width);
        sums[token] += factors[token] * vec2(group_product(first, x), group_product(second, x));
    }
}

void clear_sums() {
    [[unroll]] for (int token = 0; token < TOKENS; token++)
        sums[token] = vec2(0);
}

int tile_rows(int bits) { return 2 * (THREADS >> bits); }
int first_row_of(int tile, int bits) { return tile * tile_rows(bits) + 2 * (THREAD >> bits); }
int member_of(int bits) { return THREAD & ((1 << bits) - 1); }

// Each subgroup's or team's sums, whichever is smaller.
shared vec2 totals[THREADS / 4][TOKENS];

// Makes the sums available to `total_of`. The whole block calls it.
void publish(int bits, int tokens) {
    const int lanes = min(1 << bits, SUBGROUP);
    barrier();
    [[unroll]] for (int token = 0; token < TOKENS; token++) {
        if (token >= tokens) continue;
        vec2 sum = sums[token];
        for (int step = 1; step < lanes; step *= 2) sum += subgroupShuffleXor(sum, step);
        if ((THREAD & (lanes - 1)) == 0) totals[THREAD / lanes][token] = sum;
    }
    barrier();
}

// `row` counts from the start of the tile.
float total_of(int bits, int row, int token) {
    const int parts = max((1 << bits) / SUBGROUP, 1);
    float total = 0;
    for (int part = 0; part < parts; part++) total += totals[(row >> 1) * parts + part][token][row & 1];
    return total;
}

// The whole block calls it. `groups` are those that `prepare` has made.
Input input_of(InputPrologue prologue, Address groups, int row) {
    if (!STAGES) return Input(prologue.result != 0 ? prologue.result : prologue.input_, groups, 0);
    const int width = prologue.width, first_float = prologue.needs_groups != 0 ? 3 * (width / GROUP) : 0;
    const bool changes = changes_values(prologue);
    // The other blocks are still reading the input, so it is not changed in place.
    const bool keeps_result = BLOCK.x == 0 && prologue.result != 0 && prologue.result != prologue.input_;
    const float factor = row_factor_of(prologue, row);
    for (int group = THREAD; group * GROUP < width; group += THREADS) {
        vec4 values[8];
        run_prologue(prologue, row, factor, group * GROUP, values);
        if (keeps_result) store_group(row_at(prologue.result, row, width), group * GROUP, width, values);
        if (prologue.needs_groups != 0) {
            const Quantized x = quantize(values);
            staged[3 * group] = x.low;
            staged[3 * group + 1] = x.high;
            staged[3 * group + 2] = floatBitsToUint(x.factors);
        }
        [[unroll]] for (int part = 0; part < 8; part++) {
            const bool is_kept = changes && prologue.needs_floats != 0 && group * GROUP + 4 * part < width;
            if (is_kept) staged[first_float + 8 * group + part] = floatBitsToUint(values[part]);
        }
    }
    barrier();
    return Input(changes ? 0ul : row_at(prologue.input_, row, width), 0ul, first_float);
}

void project() {
    const int head = BLOCK.y, bits = projection.team_bits, tokens = projection.tokens;
    const Input source = input_of(projection.prologue, projection.groups, head);
    [[unroll]] for (int token = 0; token < TOKENS; token++) {
        input_rows[token] = TOKENS == 1 ? 0 : token < tokens ? token * grid.y + head : -1;
        factors[token] = 1;
    }
    int tile = BLOCK.x;
    for (int index = 0; index < projection.count; index++) {
        const Product product = projection.products[index];
        const int rows = product.matrix.rows, tiles = divide_up(rows, tile_rows(bits));
        const Address base = projection.slab + Address(head) * rows * product.matrix.row_bytes;
        for (; tile < tiles; tile += grid.x) {
            clear_sums();
            for (int unit = member_of(bits); unit < units_of(product.matrix); unit += 1 << bits) {
                add_unit(product.matrix, base, first_row_of(tile, bits), unit, source);
            }
            publish(bits, tokens);
            for (int i = THREAD; i < tile_rows(bits) * tokens; i += THREADS) {
                const int own = i & (tile_rows(bits) - 1), token = i / tile_rows(bits),
                          row = tile * tile_rows(bits) + own;
                if (row >= rows) continue;
                const float value =
                    total_of(bits, own, token) * product.scale + float_or(product.bias, row, 0);
                store_result(product.output_, (token * grid.y + head) * product.stride + row, value,
                             projection.fused_add);
            }
        }
        tile -= tiles;
    }
    if (KERNEL == PROJECT_ONE && projection.route.choices != 0 && is_last_block(projection.counter, grid.x)) {
        route_token(projection.route, 0);
    }
}

// For each token, its row of the hidden values, or -1.
shared int hidden_rows[TOKENS];
shared float hidden_values[TOKENS][GROUP];

// The first choice of an expert does the work of all tokens that chose it. A tile is one group of rows.
void activate() {
    const int BITS = 4, choice = BLOCK.y, choices = call.tokens * call.per_token;
    const bool is_dense = choice == choices;
    const int network = is_dense ? DENSE : ROUTED, inner = call.networks[network].gate.rows;
    const int expert = int_or(is_dense ? 0ul : call.choices, 2 * choice, 0);
    const Address slots = is_dense ? 0ul : call.slots;
    if (BLOCK.x * GROUP >= inner || (!is_dense && !is_listed(slots, expert))) return;

    if (THREAD < TOKENS) {
        int row = is_dense && THREAD < call.tokens ? THREAD : -1;
        for (int i = THREAD * call.per_token; !is_dense && i < min((THREAD + 1) * call.per_token, choices);
             i++) {
            if (TOKENS == 1 ? i == choice : Choices(call.choices).at[i].expert == expert) row = i;
        }
        hidden_rows[THREAD] = row;
    }
    barrier();
    bool is_repeated = false;
    [[unroll]] for (int token = 0; token < TOKENS; token++) {
        input_rows[token] = hidden_rows[token] >= 0 ? token : -1;
        factors[token] = 1;
        is_repeated = is_repeated || (!is_dense && hidden_rows[token] >= 0 && hidden_rows[token] < choice);
    }
    if (is_repeated) return;

    const Input source = input_of(call.prologue, call.groups, 0);
    const int token = THREAD / GROUP, own = THREAD % GROUP, row = BLOCK.x * GROUP + own;
    const bool has_value = token < TOKENS && hidden_rows[min(token, TOKENS - 1)] >= 0 && row < inner;
    float gate = 0, up = 0;
    const int parts = call.networks[network].up.rows > 0 ? 2 : 1;
    [[dont_unroll]] for (int part = 0; part < parts; part++) {
        const Matrix matrix = part == 0 ? call.networks[network].gate : call.networks[network].up;
        const Address base = call.slab + offset_in_slot(slots, expert, part);
        clear_sums();
        for (int unit = member_of(BITS); unit < units_of(matrix); unit += 1 << BITS) {
            add_unit(matrix, base, first_row_of(BLOCK.x, BITS), unit, source);
        }
        publish(BITS, call.tokens);
        if (has_value) {
            const float total = total_of(BITS, own, token) +
                                float_or(is_dense ? 0ul : call.biases[part], expert * inner + row, 0);
            if (part == 0) gate = total;
            else up = total;
        }
    }
    if (has_value) {
        const vec2 scales =
            is_dense ? vec2(1) : expert_factors(call.scaling, call.choices, hidden_rows[token]);
        const float value = activation_of(call.networks[network].activation, gate * scales.x, up * scales.y);
        Floats(call.networks[network].hidden).at[hidden_rows[token] * inner + row] = value;
        hidden_values[token][own] = value;
    }
    barrier();
    const Address groups = call.networks[network].hidden_groups;
    if (groups == 0 || THREAD >= TOKENS || hidden_rows[THREAD] < 0) return;
    vec4 values[8];
    [[unroll]] for (int i = 0; i < GROUP; i++)
        values[i / 4][i % 4] = hidden_values[THREAD][i];
    Groups(groups).at[hidden_rows[THREAD] * (inner / GROUP) + BLOCK.x] = quantize(values);
}

// The choices, and the distinct experts among them that the slot table lists.
const int CHOICES = TOKENS * MAX_CHOICES;
shared Choice chosen[CHOICES];
// For each choice: the offset of its expert's down matrix, or 0.
shared Address downs[CHOICES];
shared int firsts[CHOICES], listed;
shared bool is_first[CHOICES];
// For each choice: each token's choice of the same expert, or -1.
shared int same[CHOICES][TOKENS];

// The whole block calls it.
void find_chosen() {
    const int own = THREAD, total = call.tokens * call.per_token;
    if (own < total) {
        chosen[own] = Choices(call.choices).at[own];
        downs[own] = offset_in_slot(call.slots, chosen[own].expert, 2);
    }
    barrier();
    if (own < total) {
        bool is_new = downs[own] != 0;
        for (int token = 0; token < TOKENS; token++) same[own][token] = -1;
        for (int other = 0; other < total; other++) {
            if (chosen[other].expert != chosen[own].expert) continue;
            same[own][other / call.per_token] = other;
            is_new = is_new && other >= own;
        }
        is_first[own] = is_new;
    }
    barrier();
    if (own < max(total, 1)) {
        int earlier = 0;
        for (int other = 0; other < own; other++) earlier += int(is_first[other]);
        const bool counts = own < total && is_first[own];
        if (counts) firsts[earlier] = own;
        if (own >= total - 1) listed = earlier + int(counts);
    }
    barrier();
}

// A team runs on from one expert's rows into the next one's, and last into the dense network's.
void project_down() {
    find_chosen();
    const int bits = call.team_bits,
              rows = max(call.networks[ROUTED].down.rows, call.networks[DENSE].down.rows);
    for (int tile = BLOCK.x; tile * tile_rows(bits) < rows; tile += grid.x) {
        clear_sums();
        [[dont_unroll]] for (int network = ROUTED; network <= DENSE; network++) {
            const Matrix matrix = call.networks[network].down;
            const Input source =
                Input(call.networks[network].hidden, call.networks[network].hidden_groups, 0);
            const int units = units_of(matrix);
            [[unroll]] for (int token = 0; token < TOKENS; token++) {
                input_rows[token] = token < call.tokens ? token : -1;
                factors[token] = call.dense_gates != 0
                                     ? sigmoid(float_or(call.dense_gates, min(token, call.tokens - 1), 0))
                                     : 1.0;
            }
            for (int item = member_of(bits); item < (network == ROUTED ? listed * units : units);
                 item += 1 << bits) {
                Address base = call.slab;
                if (network == ROUTED) {
                    const int first = firsts[item / units];
                    base += downs[first];
                    [[unroll]] for (int token = 0; token < TOKENS; token++) {
                        input_rows[token] = TOKENS == 1 ? first : same[first][token];
                        factors[token] = chosen[max(input_rows[token], 0)].weight;
                    }
                }
                add_unit(matrix, base, first_row_of(tile, bits), item % units, source);
            }
        }
        publish(bits, call.tokens);
        for (int i = THREAD; i < tile_rows(bits) * call.tokens; i += THREADS) {
            const int own = i & (tile_rows(bits) - 1), token = i / tile_rows(bits),
                      row = tile * tile_rows(bits) + own;
            if (row >= rows) continue;
            float total = total_of(bits, own, token);
            for (int j = token * call.per_token; call.biases[2] != 0 && j < (token + 1) * call.per_token;
                 j++) {
                if (downs[j] != 0)
                    total += chosen[j].weight * Floats(call.biases[2]).at[chosen[j].expert * rows + row];
            }
            if (call.accumulates != 0) total += Floats(call.output_).at[token * rows + row];
            store_result(call.output_, token * rows + row, total, call.fused_add);
        }
    }
}

void main() {
    if (KERNEL == PROJECT_ONE || KERNEL == PROJECT_FEW) project();
    else if (KERNEL == ACTIVATE_ONE || KERNEL == ACTIVATE_FEW) activate();
    else project_down();
}
