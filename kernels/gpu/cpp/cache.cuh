// The keys or the values of a layer, in pages of 128 positions.
//
// Widths are padded with zeros: to a multiple of 8 for floats, and for a quantized type of 32, which share an
// f16 scale. In a page, a head's values are [position][width]. Its keys are
// [position / 32][width / 8][position % 32][8], so that threads with neighbouring positions load neighbouring
// bytes. Scales are laid out alike, with one in the place of eight.
#pragma once
#include "common.cuh"

constexpr int PAGE = 128;

// As in kernels/quant/src/cache.rs.
constexpr int CACHE_F16 = 0, CACHE_Q8_0 = 1, CACHE_BF16 = 2, CACHE_Q4_0 = 3;

// A sequence's pages: those in `list`, or if that is null, the first `count` in turn.
struct Pages {
    u8* start;
    const u32* list;
    u32 page_bytes, count;

    INLINE u8* page(int index) const {
        return start + (u64)(list ? list[index] : index % count) * page_bytes;
    }
    INLINE u8* at(int position) const { return page(position / PAGE); }
};

// The pages of sparse attention, in which the keys and values of a position or a block are one entry. An
// entry is laid out as a page of one head would be, if the entry's heads were that page's positions.
struct Entries {
    Pages pages;
    u32 per_page, entry_bytes;

    INLINE u8* at(int entry) const { return pages.page(entry / per_page) + entry % per_page * entry_bytes; }
};

// One layer's KV cache for all sequences.
struct PagedCache {
    u8* start;
    // A row of `table_length` page numbers for each sequence, if runs bring page tables.
    const u32* tables;
    // `pages` is the size of the pool, or of each sequence's ring.
    u32 page_bytes, pages, table_length, has_rings;
    u32 per_page, entry_bytes;

    INLINE Entries of(const RunPlace& run) const {
        u8* first = start + (has_rings ? (u64)run.sequence * pages * page_bytes : 0);
        const u32* list = tables && run.lists_pages ? tables + (u64)run.sequence * table_length : nullptr;
        return {{first, list, page_bytes, pages}, per_page, entry_bytes};
    }
};

// As in src/backend/sequence/sparse.rs. A window of 0 is none, and `end` is the length of a token's context.
struct SparsePattern {
    int window, block_size, top_k, block_entries, min_local, by_kv_head;

    INLINE int blocks(int end) const { return max(end - min_local, 0) / block_size; }
    INLINE int local_entries(int end) const {
        return window ? min(window, end) : end - blocks(end) * block_size;
    }
    INLINE int entries(int end) const { return local_entries(end) + min(blocks(end), top_k) * block_entries; }
    INLINE bool needs_selection(int end) const { return blocks(end) > top_k; }
};

// Rounds to the nearest, and ties to even. A NaN stays one.
INLINE u32 float_to_bf16(float value) {
    const u32 bits = __float_as_uint(value);
    return magnitude_bits(value) > 0x7f800000 ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Where the keys, or the values, lie in a page. Its methods take positions within the page.
struct Cache {
    // Offsets in a page.
    u32 codes, scales;
    int kind, width, padded_width;
    // It is more than `padded_width` where the values are read from the start of the keys.
    int stored_width;
    // Whether it is laid out for keys.
    int interleaved;
    // The host has `hadamard` mix so many columns before they are stored.
    int hadamard_order;

    INLINE bool is_f16() const { return kind == CACHE_F16; }

    // The place of item `index` among the `count` that a position has.
    INLINE u32 place(int kv_head, int position, int index, int count) const {
        const u32 row = kv_head * PAGE + position;
        return interleaved ? (row / WARP * count + index) * WARP + row % WARP : row * count + index;
    }

    INLINE u32 code_at(int kv_head, int position, int column) const {
        return place(kv_head, position, column / 8, stored_width / 8) * 8 + column % 8;
    }

    INLINE u16& scale_at(u8* page, int kv_head, int position, int column) const {
        return ((u16*)(page + scales))[place(kv_head, position, column / GROUP, stored_width / GROUP)];
    }

    // The whole warp calls it.
    INLINE void store(u8* page, int kv_head, int position, const float* values) const {
        for (int column = lane_index(); column < padded_width; column += WARP) {
            const float value = column < width ? values[column] : 0.0f;
            const u32 at = code_at(kv_head, position, column);
            if (kind == CACHE_F16 || kind == CACHE_BF16) {
                ((u16*)(page + codes))[at] = is_f16() ? float_to_half(value) : float_to_bf16(value);
                continue;
            }
            const float largest = largest_magnitude<WARP>(value);
            float scale = largest / 127;
            if (kind == CACHE_Q8_0) {
                page[codes + at] = __float2int_rn(scale > 0 ? value / scale : 0.0f);
            } else {
                // The value of the largest magnitude gets the code 0.
                scale = largest / (warp_sum(value == largest ? 1.0f : 0.0f) > 0 ? -8 : 8);
                const int code = min((int)((largest > 0 ? value / scale : 0.0f) + 8.5f), 15);
                const int next = __shfl_xor_sync(ALL_LANES, code, 1);
                if (lane_index() % 2 == 0) page[codes + at / 2] = code | next << 4;
            }
            if (lane_index() == 0) scale_at(page, kv_head, position, column) = float_to_half(scale);
        }
    }

    // COUNT codes of so many BITS from the index `at` on, each in the low bits of a word.
    template <int BITS, int COUNT> INLINE Words<COUNT> load_codes(u8* page, u32 at) const {
        constexpr int BYTES = COUNT * BITS / 8;
        struct __align__(BYTES < 4 ? 4 : BYTES) Run {
            u32 words[(BYTES + 3) / 4];
        };
        const u8* from = page + codes + at / COUNT * BYTES;
        Run run;
        if constexpr (BYTES < 4) run.words[0] = *(const u16*)from;
        else run = *(const Run*)from;
        Words<COUNT> words;
#pragma unroll
        for (int i = 0; i < COUNT; i++) words.at[i] = run.words[i * BITS / 32] >> i * BITS % 32;
        return words;
    }

    // COUNT values, which is 4 or 8, from a column that is a multiple of it. CONVERTS is whether the type is
    // not f16. Those types share one copy of their callers, which keeps the compiler's time short.
    template <bool CONVERTS, int COUNT>
    INLINE void load(float (&values)[COUNT], u8* page, int kv_head, int position, int column) const {
        const u32 at = code_at(kv_head, position, column);
        if (!CONVERTS || kind == CACHE_BF16) {
            const Words<COUNT> bits = load_codes<16, COUNT>(page, at);
#pragma unroll
            for (int i = 0; i < COUNT; i++)
                values[i] = CONVERTS ? __uint_as_float(bits[i] << 16) : half_to_float(bits[i]);
            return;
        }
        const float scale = half_to_float(scale_at(page, kv_head, position, column));
        if (kind == CACHE_Q8_0) {
            const Words<COUNT> bits = load_codes<8, COUNT>(page, at);
#pragma unroll
            for (int i = 0; i < COUNT; i++) values[i] = scale * (signed char)bits[i];
        } else {
            const Words<COUNT> bits = load_codes<4, COUNT>(page, at);
#pragma unroll
            for (int i = 0; i < COUNT; i++) values[i] = scale * ((int)(bits[i] & 15) - 8);
        }
    }

    // The same as pairs of halves.
    template <bool CONVERTS, int COUNT>
    INLINE Words<COUNT / 2> load_halves(u8* page, int kv_head, int position, int column) const {
        struct __align__(COUNT * 2) Run {
            Words<COUNT / 2> words;
        };
        if constexpr (!CONVERTS)
            return Run(*(const Run*)(page + codes + code_at(kv_head, position, column) * 2)).words;
        float values[COUNT];
        load<true>(values, page, kv_head, position, column);
        Words<COUNT / 2> words;
#pragma unroll
        for (int i = 0; i < COUNT / 2; i++) words.at[i] = pack_halves(values[2 * i], values[2 * i + 1]);
        return words;
    }
};
