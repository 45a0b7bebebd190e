#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require
// Matrices times many tokens, with integer dot products.
#include "tile.glsl"

Group group_in(int line, int part) {
    const int at = line * LINE_QUADS + 3 * part;
    const vec4 factors = uintBitsToFloat(lines[at + 2]);
    return Group(lines[at], lines[at + 1], factors.xy, factors.zw);
}

// A step has two groups.
void multiply_groups() {
    const int groups = product.matrix.width / GROUP;
    const ivec2 steps = own_steps(divide_up(groups, 2));
    for (int step = steps.x; step < steps.y; step++) {
        const int count = min(2, groups - 2 * step), own = THREAD & 1;
        for (int line = THREAD >> 1; line < TILE_ROWS + task.count && own < count; line += THREADS / 2) {
            const Group group = load_group(line, 2 * step + own);
            lines[line * LINE_QUADS + 3 * own] = group.low;
            lines[line * LINE_QUADS + 3 * own + 1] = group.high;
            lines[line * LINE_QUADS + 3 * own + 2] = floatBitsToUint(vec4(group.scales, group.minimums));
        }
        barrier();
        for (int part = 0; part < count && OWN_TOKEN < task.count; part++) {
            Group rows[4];
            [[unroll]] for (int i = 0; i < 4; i++)
                rows[i] = group_in(OWN_ROW + 32 * i, part);
            [[unroll]] for (int token = 0; token < 8; token++) {
                const Group line = group_in(TILE_ROWS + OWN_TOKEN + token, part);
                const Quantized x = Quantized(line.low, line.high, vec4(line.scales, line.minimums));
                [[unroll]] for (int i = 0; i < 4; i++)
                    sums[token][i] += group_product(rows[i], x);
            }
        }
        barrier();
    }
}

void main() {
    if (!find_tile()) return;
    if (is_float_type(product.matrix.kind)) multiply_floats();
    else multiply_groups();
    store_tile();
}
