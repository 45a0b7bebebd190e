// The types whose codes go through tables: the IQ and FP4 ones. An entry of a codebook is its weights'
// magnitudes, a byte each.

REFERENCE(Pairs, uvec2, 8);

// The values in a table of 16 bytes for the low nibble of each byte.
uvec4 look_up(uvec4 table, uvec4 nibbles) {
    uvec4 codes = uvec4(0);
    [[unroll]] for (uint shift = 0; shift < 32; shift += 8) {
        const uvec4 index = nibbles >> shift;
        const bvec4 is_odd = notEqual(index & 4u, uvec4(0)), is_high = notEqual(index & 8u, uvec4(0));
        const uvec4 words =
            mix(mix(table.xxxx, table.yyyy, is_odd), mix(table.zzzz, table.wwww, is_odd), is_high);
        codes |= (words >> (index & 3u) * 8u & 255u) << shift;
    }
    return codes;
}

Group from_table(uvec4 table, uvec4 bytes, float scale) {
    return scaled(look_up(table, bytes), look_up(table, bytes >> 4), scale);
}

Group unpack_iq4_nl(Address block, uint group) {
    return from_table(IQ4_VALUES, load_quad(block + 2, 2), load_half(block));
}

Group unpack_iq4_xs(Address block, uint group) {
    const uvec2 head = Pairs(block).at[0];
    const uint scale = (head.y >> 4 * group & 15u) | (head.x >> (12 + 2 * group) & 48u);
    return from_table(IQ4_VALUES, load_quad(block + 8 + group * 16, 4),
                      half_to_float(head.x) * (float(scale) - 32));
}

// The values of FP4 are doubled, and so its scales are halved.
Group unpack_mxfp4(Address block, uint group) {
    const uint exponent = load_u8(block);
    const float scale = uintBitsToFloat(exponent < 2 ? 0x00200000u << exponent : (exponent - 1) << 23);
    return from_table(FP4_VALUES, load_quad(block + 1, 1), scale);
}

float e4m3_to_float(uint code) {
    const uint exponent = code >> 3 & 15u, fraction = code & 7u;
    return code == 0x7f    ? 0.0
           : exponent == 0 ? ldexp(float(fraction), -9)
                           : ldexp(float(8 + fraction), int(exponent) - 10);
}

Group unpack_nvfp4(Address block, uint group) {
    const Group both = from_table(FP4_VALUES, load_quad(block + 4 + group * 16, 4), 0);
    const uint scales = load_u16(block + group * 2);
    const vec2 halved = vec2(e4m3_to_float(scales & 255u), e4m3_to_float(scales >> 8)) / 2;
    return Group(uvec4(both.low.xy, both.high.xy), uvec4(both.low.zw, both.high.zw), halved, vec2(0));
}

// Eight sign bits from each low seven: the last makes their count even.
uvec4 with_parity(uvec4 signs) { return (signs & 127u) | (uvec4(bitCount(signs & 127u)) & 1u) << 7; }

uvec4 sevens_of(uint word) { return uvec4(word) >> uvec4(0, 7, 14, 21); }

// Four entries of eight.
Group entries(uint book, uvec4 indices) {
    Pairs all = Pairs(codebooks + book);
    return scaled(uvec4(all.at[indices.x], all.at[indices.y]), uvec4(all.at[indices.z], all.at[indices.w]),
                  0);
}

// Four entries of four.
uvec4 short_entries(uint book, uvec4 indices) {
    Words all = Words(codebooks + book);
    return uvec4(all.at[indices.x], all.at[indices.y], all.at[indices.z], all.at[indices.w]);
}

// No magnitude is 0. `signs` has eight bits for each run of eight.
Group with_signs(Group magnitudes, uvec4 signs, vec2 scales) {
    const uvec4 low = spread_bits(signs.x | signs.y << 8), high = spread_bits(signs.z | signs.w << 8);
    return Group((magnitudes.low ^ low * 255u) + low, (magnitudes.high ^ high * 255u) + high, scales,
                 vec2(0));
}

vec2 odd(uvec2 nibbles) { return vec2(2 * (nibbles & 15u) + 1); }

Group unpack_iq2_xxs(Address block, uint group) {
    const uvec2 both = load_u64(block + 2 + group * 8);
    const vec2 scales = load_half(block) / 8 * odd(both.yy >> 28);
    return with_signs(entries(IQ2_XXS_BOOK, bytes_of(both.x)), with_parity(sevens_of(both.y)), scales);
}

Group unpack_iq2_xs(Address block, uint group) {
    const uvec4 runs = load_u64(block + 2 + group * 8).xxyy >> uvec4(0, 16, 0, 16);
    const vec2 scales = load_half(block) / 8 * odd(uvec2(load_u8(block + 66 + group)) >> uvec2(0, 4));
    return with_signs(entries(IQ2_XS_BOOK, runs & 511u), with_parity(runs >> 9), scales);
}

Group unpack_iq2_s(Address block, uint group) {
    const uvec4 tops = uvec4(load_u8(block + 66 + group)) >> uvec4(0, 2, 4, 6) & 3u;
    const Group magnitudes = entries(IQ2_S_BOOK, bytes_of(load_u32(block + 2 + group * 4)) | tops << 8);
    const vec2 scales = load_half(block) / 8 * odd(uvec2(load_u8(block + 74 + group)) >> uvec2(0, 4));
    return with_signs(magnitudes, bytes_of(load_u32(block + 34 + group * 4)), scales);
}

// Eight entries of four, from their low bytes and their ninth bits.
Group iq3_entries(uint book, uvec2 lows, uint tops) {
    const uvec4 shifts = uvec4(0, 1, 2, 3);
    return scaled(short_entries(book, bytes_of(lows.x) | (uvec4(tops) >> shifts & 1u) << 8),
                  short_entries(book, bytes_of(lows.y) | (uvec4(tops >> 4) >> shifts & 1u) << 8), 0);
}

Group unpack_iq3_xxs(Address block, uint group) {
    const uint word = load_u32(block + 66 + group * 4);
    const Group magnitudes = iq3_entries(IQ3_XXS_BOOK, load_u64(block + 2 + group * 8), 0);
    return with_signs(magnitudes, with_parity(sevens_of(word)),
                      load_half(block) / 4 * odd(uvec2(word >> 28)));
}

Group unpack_iq3_s(Address block, uint group) {
    const Group magnitudes =
        iq3_entries(IQ3_S_BOOK, load_u64(block + 2 + group * 8), load_u8(block + 66 + group));
    const vec2 scales = load_half(block) * odd(uvec2(load_u8(block + 106 + group / 2) >> group % 2 * 4));
    return with_signs(magnitudes, bytes_of(load_u32(block + 74 + group * 4)), scales);
}

// In eighths. The book has 0, 8 and 16 for -1, 0 and 1. `downs` is 1 for a run that is shifted down, and else
// 0.
Group iq1_group(uint lows, uvec4 tops, uvec4 downs, vec2 scales) {
    const Group found = entries(IQ1_BOOK, bytes_of(lows) | (tops & 7u) << 8);
    const uvec4 zeros = 7u + 2u * downs;
    return Group(minus(found.low, zeros.xxyy), minus(found.high, zeros.zzww), scales, vec2(0));
}

Group unpack_iq1_s(Address block, uint group) {
    const uint word = load_u16(block + 34 + group * 2);
    const vec2 scales = load_half(block) / 8 * odd(uvec2(word >> 12 & 7u));
    return iq1_group(load_u32(block + 2 + group * 4), uvec4(word) >> uvec4(0, 3, 6, 9), uvec4(word >> 15),
                     scales);
}

Group unpack_iq1_m(Address block, uint group) {
    const uvec4 tops = uvec4(load_u16(block + 32 + group * 2)) >> uvec4(0, 4, 8, 12);
    const uvec2 all = Pairs(block + 48).at[0];
    const uint unit =
        (all.x >> 12 & 15u) | (all.x >> 24 & 0xf0u) | (all.y >> 4 & 0xf00u) | (all.y >> 16 & 0xf000u);
    const uint own = (group < 4 ? all.x : all.y) >> (group % 4 / 2 * 16 + group % 2 * 6);
    const vec2 scales = half_to_float(unit) / 8 * odd(uvec2(own, own >> 3) & 7u);
    return iq1_group(Words(block).at[group], tops, tops >> 3 & 1u, scales);
}
