// The keys or the values of a layer, in pages of 128 positions.
#include "common.glsl"

const int PAGE = 128;
const int CACHE_F16 = 0, CACHE_Q8_0 = 1, CACHE_BF16 = 2, CACHE_Q4_0 = 3;

REFERENCE(Halves, uint16_t, 2);
REFERENCE(WordPairs, uvec2, 8);

Address page_of(PagedCache cache, RunPlace run, int index) {
    const int unlisted = index % cache.pages + (cache.has_rings != 0 ? run.sequence * cache.pages : 0);
    const int page = int_or(run.lists_pages != 0 ? cache.tables : 0ul,
                            run.sequence * cache.table_length + index, unlisted);
    return cache.start + Address(page) * cache.page_bytes;
}

// In sparse attention, the keys and values of a position or a block are one entry.
Address entry_of(PagedCache cache, RunPlace run, int entry) {
    return page_of(cache, run, entry / cache.per_page) + entry % cache.per_page * cache.entry_bytes;
}

// `end` is the length of a token's context.
int block_count(SparsePattern pattern, int end) {
    return max(end - pattern.min_local, 0) / pattern.block_size;
}
int local_entries(SparsePattern pattern, int end) {
    return pattern.window > 0 ? min(pattern.window, end)
                              : end - block_count(pattern, end) * pattern.block_size;
}
bool needs_selection(SparsePattern pattern, int end) { return block_count(pattern, end) > pattern.top_k; }

// The place of item `index` among the `count` of a *line*, which is `KV head * PAGE + position`.
int place_in(Cache cache, int line, int index, int count) {
    return cache.interleaved != 0 ? ((line >> 5) * count + index) * 32 + (line & 31) : line * count + index;
}

bool is_quantized(Cache cache) { return cache.kind == CACHE_Q8_0 || cache.kind == CACHE_Q4_0; }

vec4 unpack_bf16(uvec2 words) { return uintBitsToFloat(words.xxyy << uvec4(16, 0, 16, 0) & 0xffff0000u); }

// Rounds to the nearest, and ties to even. A NaN stays one.
uvec2 pack_bf16(vec4 values) {
    const uvec4 bits = floatBitsToUint(values);
    const uvec4 codes = mix((bits + 0x7fffu + (bits >> 16 & 1u)) >> 16, uvec4(0x7fffu),
                            greaterThan(bits & 0x7fffffffu, uvec4(0x7f800000u)));
    return codes.xz | codes.yw << 16;
}

// The four codes of q4_0 in the low half of a word.
vec4 unpack_nibbles(uint word) { return vec4(uvec4(word) >> uvec4(0, 4, 8, 12) & 15u) - 8.0; }

uint pack_nibbles(vec4 values) {
    const uvec4 codes = min(uvec4(values + 8.5), 15u);
    return codes.x | codes.y << 4 | codes.z << 8 | codes.w << 12;
}

// In q4_0, the value of the largest magnitude gets the code 0. The sign is compared last, and a NaN wins.
float q4_0_scale(vec4 values[8]) {
    uvec4 keys = uvec4(0);
    [[unroll]] for (int i = 0; i < 8; i++)
        keys = max(keys, floatBitsToUint(values[i]) << 1 | ~floatBitsToUint(values[i]) >> 31);
    const uint key = max(max(keys.x, keys.y), max(keys.z, keys.w));
    return uintBitsToFloat(key >> 1 | key << 31) * 0.125;
}

// The eight values from column `8 * eighth` on.
void load_eighth(Cache cache, Address page, int line, int eighth, out vec4 low, out vec4 high) {
    const int place = place_in(cache, line, eighth, cache.stored_width / 8);
    if (!is_quantized(cache)) {
        const uvec4 words = Quads(page + cache.codes).at[place];
        const bool is_f16 = cache.kind == CACHE_F16;
        low = is_f16 ? vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y)) : unpack_bf16(words.xy);
        high = is_f16 ? vec4(unpackHalf2x16(words.z), unpackHalf2x16(words.w)) : unpack_bf16(words.zw);
        return;
    }
    const float scale = half_to_float(
        uint(Halves(page + cache.scales).at[place_in(cache, line, eighth >> 2, cache.stored_width / GROUP)]));
    // In q4_0, a pair of words has two runs of eight.
    const bool is_q8_0 = cache.kind == CACHE_Q8_0;
    const uvec2 words = WordPairs(page + cache.codes).at[is_q8_0 ? place : place >> 1];
    const uint nibbles = (place & 1) == 0 ? words.x : words.y;
    low = (is_q8_0 ? signed_bytes(words.x) : unpack_nibbles(nibbles)) * scale;
    high = (is_q8_0 ? signed_bytes(words.y) : unpack_nibbles(nibbles >> 16)) * scale;
}

// Stores a head. Each of a team's `lanes` threads takes whole groups.
void store_head(Cache cache, Address page, int line, Address source, int lanes) {
    for (int group = THREAD & (lanes - 1); group * GROUP < cache.padded_width; group += lanes) {
        vec4 values[8];
        [[unroll]] for (int i = 0; i < GROUP; i++) {
            values[i / 4][i % 4] =
                group * GROUP + i < cache.width ? LiveFloats(source).at[group * GROUP + i] : 0.0;
        }
        const Quantized x = quantize(values);
        const float scale = cache.kind == CACHE_Q4_0 ? q4_0_scale(values) : x.factors.x;
        const float factor = abs(scale) >= SMALLEST_NORMAL ? 1.0 / scale : 0.0;
        [[unroll]] for (int part = 0; part < 4; part++) {
            if (group * GROUP + 8 * part >= cache.padded_width) continue;
            const int place = place_in(cache, line, 4 * group + part, cache.stored_width / 8);
            const vec4 low = values[2 * part], high = values[2 * part + 1];
            const uvec4 codes = part < 2 ? x.low : x.high;
            if (cache.kind == CACHE_Q8_0)
                WordPairs(page + cache.codes).at[place] = part % 2 == 0 ? codes.xy : codes.zw;
            else if (cache.kind == CACHE_Q4_0)
                Words(page + cache.codes).at[place] = pack_nibbles(low * factor) | pack_nibbles(high * factor)
                                                                                       << 16;
            else if (cache.kind == CACHE_BF16)
                Quads(page + cache.codes).at[place] = uvec4(pack_bf16(low), pack_bf16(high));
            else
                Quads(page + cache.codes).at[place] = uvec4(pack_halves(low.xy), pack_halves(low.zw),
                                                            pack_halves(high.xy), pack_halves(high.zw));
        }
        if (!is_quantized(cache)) continue;
        Halves(page + cache.scales).at[place_in(cache, line, group, cache.stored_width / GROUP)] =
            uint16_t(pack_halves(vec2(scale)));
    }
}
