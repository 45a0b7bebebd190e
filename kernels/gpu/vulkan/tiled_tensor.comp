#version 460
#extension GL_GOOGLE_include_directive : require
#extension GL_EXT_integer_dot_product : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
// Matrices times many tokens, with cooperative matrices. Both sides are rounded to halves, and the sums are
// floats. It is a shader of its own, since a device that lacks the feature may not be given its code.
#include "tile.glsl"

// The side of a square fragment, which is 8 or 16.
layout(constant_id = 5) const int SIDE = 16;
// The fragments along the tokens, and those of each subgroup.
const int ACROSS = TILE_TOKENS / SIDE, FRAGMENTS = TILE_ROWS / SIDE * ACROSS * SUBGROUP / THREADS;

#define Weights coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA>
#define Inputs coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB>
#define Results coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>

int row_of_fragment(int index) { return (int(gl_SubgroupID) * FRAGMENTS + index) / ACROSS * SIDE; }
int token_of_fragment(int index) { return (int(gl_SubgroupID) * FRAGMENTS + index) % ACROSS * SIDE; }

uvec4 as_halves(vec4 low, vec4 high) {
    return uvec4(pack_halves(low.xy), pack_halves(low.zw), pack_halves(high.xy), pack_halves(high.zw));
}

// Fills a line with 32 halves.
void fill_line(int line, int step) {
    if (is_float_type(product.matrix.kind)) {
        for (int quad = 0; quad < 4; quad++) {
            vec4 low, high;
            load_floats(line, GROUP * step + 8 * quad, low, high);
            lines[line * LINE_QUADS + quad] = as_halves(low, high);
        }
        return;
    }
    const Group group = load_group(line, step);
    const vec2 scales = line < TILE_ROWS ? group.scales : group.scales.xx,
               minimums = line < TILE_ROWS ? group.minimums : vec2(0);
    [[unroll]] for (int quad = 0; quad < 4; quad++) {
        const uvec4 codes = quad < 2 ? group.low : group.high;
        const float scale = scales[quad / 2], minimum = minimums[quad / 2];
        const uvec2 own = quad % 2 == 0 ? codes.xy : codes.zw;
        lines[line * LINE_QUADS + quad] =
            as_halves(signed_bytes(own.x) * scale - minimum, signed_bytes(own.y) * scale - minimum);
    }
}

void multiply_fragments() {
    Results results[FRAGMENTS];
    [[unroll]] for (int index = 0; index < FRAGMENTS; index++)
        results[index] = Results(0);
    const ivec2 steps = own_steps(divide_up(product.matrix.width, GROUP));
    for (int step = steps.x; step < steps.y; step++) {
        if (THREAD < TILE_ROWS + task.count) fill_line(THREAD, step);
        barrier();
        for (int quad = 0; quad < 4; quad += SIDE / 8) {
            [[unroll]] for (int index = 0; index < FRAGMENTS; index++) {
                if (token_of_fragment(index) >= task.count) continue;
                Weights weights;
                Inputs inputs;
                coopMatLoad(weights, lines, row_of_fragment(index) * LINE_QUADS + quad, LINE_QUADS,
                            gl_CooperativeMatrixLayoutRowMajor);
                const int line = TILE_ROWS + token_of_fragment(index);
                coopMatLoad(inputs, lines, line * LINE_QUADS + quad, LINE_QUADS,
                            gl_CooperativeMatrixLayoutColumnMajor);
                results[index] = coopMatMulAdd(weights, inputs, results[index]);
            }
        }
        barrier();
    }

    // The results reach their threads through the lines, sixteen tokens at a time.
    for (int first = 0; first < task.count; first += 16) {
        [[unroll]] for (int index = 0; index < FRAGMENTS; index++) {
            const int token = token_of_fragment(index) - first;
            if (token < 0 || token >= 16) continue;
            coopMatStore(results[index], lines, row_of_fragment(index) * LINE_QUADS + token / 4, LINE_QUADS,
                         gl_CooperativeMatrixLayoutRowMajor);
        }
        barrier();
        if ((OWN_TOKEN & -16) == first) {
            [[unroll]] for (int cell = 0; cell < 32; cell++) {
                const int row = OWN_ROW + cell % 4 * 32, token = cell / 4;
                sums[token][cell % 4] =
                    uintBitsToFloat(lines[row * LINE_QUADS + (OWN_TOKEN - first) / 4 + token / 4][token % 4]);
            }
        }
        barrier();
    }
}

void main() {
    if (!find_tile()) return;
    // A router needs the precision of floats.
    if (product.matrix.kind == TYPE_F32) multiply_floats();
    else multiply_fragments();
    store_tile();
}
