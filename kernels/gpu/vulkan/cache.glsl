// The keys or the values of a layer, as f16 or as q8_0, in pages of 128 positions.
#include "common.glsl"

const int PAGE = 128;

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
    return pattern.window > 0 ? min(pattern.window, end) : end - block_count(pattern, end) * pattern.block_size;
}
bool needs_selection(SparsePattern pattern, int end) { return block_count(pattern, end) > pattern.top_k; }

// The place of item `index` among the `count` of a *line*, which is `KV head * PAGE + position`.
int place_in(Cache cache, int line, int index, int count) {
    return cache.interleaved != 0 ? ((line >> 5) * count + index) * 32 + (line & 31) : line * count + index;
}

// The eight values from column `8 * eighth` on.
void load_eighth(Cache cache, Address page, int line, int eighth, out vec4 low, out vec4 high) {
    const int place = place_in(cache, line, eighth, cache.stored_width / 8);
    if (cache.scales == 0) {
        const uvec4 words = Quads(page + cache.codes).at[place];
        low = vec4(unpackHalf2x16(words.x), unpackHalf2x16(words.y));
        high = vec4(unpackHalf2x16(words.z), unpackHalf2x16(words.w));
        return;
    }
    const uvec2 words = WordPairs(page + cache.codes).at[place];
    const float scale = half_to_float(
        uint(Halves(page + cache.scales).at[place_in(cache, line, eighth >> 2, cache.stored_width / GROUP)]));
    low = signed_bytes(words.x) * scale;
    high = signed_bytes(words.y) * scale;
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
        [[unroll]] for (int part = 0; part < 4; part++) {
            if (group * GROUP + 8 * part >= cache.padded_width) continue;
            const int place = place_in(cache, line, 4 * group + part, cache.stored_width / 8);
            const vec4 low = values[2 * part], high = values[2 * part + 1];
            const uvec4 codes = part < 2 ? x.low : x.high;
            if (cache.scales != 0)
                WordPairs(page + cache.codes).at[place] = part % 2 == 0 ? codes.xy : codes.zw;
            else
                Quads(page + cache.codes).at[place] = uvec4(pack_halves(low.xy), pack_halves(low.zw),
                                                            pack_halves(high.xy), pack_halves(high.zw));
        }
        if (cache.scales == 0) continue;
        Halves(page + cache.scales).at[place_in(cache, line, group, cache.stored_width / GROUP)] =
            uint16_t(pack_halves(x.factors.xx));
    }
}
