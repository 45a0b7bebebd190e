// The rotary position embedding, with the norm of each head before it.
#include "common.glsl"

float normed(RopeHeads heads, LiveFloats source, float factor, int i) {
    return i < heads.norm.length_ ? source.at[i] * factor * Floats(heads.norm.weights).at[i] : source.at[i];
}

// The whole block calls it. Each team of `lanes` threads that `has_head` normalizes and rotates one, and may
// read all of it afterwards.
void rotate_head(Rotation rotation, RopeHeads heads, bool has_head, int index, int angle_row, int lanes) {
    const int member = THREAD & (lanes - 1), pairs = rotation.pairs;
    LiveFloats source = LiveFloats(row_at(heads.source, index, heads.source_stride));
    LiveFloats head = LiveFloats(row_at(heads.values, index, heads.width));
    Floats angles = Floats(row_at(rotation.angles, angle_row, 2 * pairs));
    float sum = 0;
    for (int i = member; has_head && i < heads.norm.length_; i += lanes) sum += source.at[i] * source.at[i];
    const float factor = inversesqrt(team_sum(sum, lanes) / max(heads.norm.length_, 1) + heads.norm.epsilon);
    for (int pair = member; has_head && pair < pairs; pair += lanes) {
        const bool is_adjacent = rotation.adjacent != 0;
        const int first = heads.offset + (is_adjacent ? 2 * pair : pair),
                  second = first + (is_adjacent ? 1 : pairs);
        const float x = normed(heads, source, factor, first), y = normed(heads, source, factor, second);
        head.at[first] = x * angles.at[pair] - y * angles.at[pairs + pair];
        head.at[second] = x * angles.at[pairs + pair] + y * angles.at[pair];
    }
    for (int i = member; has_head && i < (heads.source == heads.values ? heads.norm.length_ : heads.width);
         i += lanes) {
        if (i < heads.offset || i >= heads.offset + 2 * pairs) head.at[i] = normed(heads, source, factor, i);
    }
    memory_barrier();
}
