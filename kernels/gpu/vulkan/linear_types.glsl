// The types whose codes are evenly spaced: the legacy, K and ternary ones. Each function unpacks one group of
// a block.

const uint ONES = 0x01010101u, NIBBLES = 15u * ONES, TOP_BITS = 128u * ONES;

Group scaled(uvec4 low, uvec4 high, float scale) { return Group(low, high, vec2(scale), vec2(0)); }

// Each byte less `zero`, for bytes below 128. Setting the top bits first stops borrows between bytes.
uvec4 minus(uvec4 codes, uvec4 zero) { return ((codes | TOP_BITS) - zero * ONES) ^ TOP_BITS; }

Group lowered(Group group, uint zero) {
    return Group(minus(group.low, uvec4(zero)), minus(group.high, uvec4(zero)), group.scales, group.minimums);
}

// Sixteen bits as the lowest bits of sixteen bytes.
uvec4 spread_bits(uint bits) { return (uvec4(bits) >> uvec4(0, 4, 8, 12) & 15u) * 0x00204081u & ONES; }

uvec4 bytes_of(uint word) { return uvec4(word) >> uvec4(0, 8, 16, 24) & 255u; }

// Some bits of each of 32 bytes.
Group fields(Address bytes, int alignment, uint shift, uint mask) {
    return scaled(load_quad(bytes, alignment) >> shift & mask * ONES,
                  load_quad(bytes + 16, alignment) >> shift & mask * ONES, 0);
}

Group with_tops(Group group, Group tops, uint shift) {
    return Group(group.low | tops.low << shift, group.high | tops.high << shift, group.scales,
                 group.minimums);
}

Group unpack_q1_0(Address block, uint group) {
    const uint bits = load_u32(block + 2 + group * 4);
    return lowered(scaled(2 * spread_bits(bits), 2 * spread_bits(bits >> 16), load_half(block)), 1);
}

uvec4 spread_pairs(uint pairs) {
    const uvec4 bytes = bytes_of(pairs), halves = bytes | bytes << 12;
    return (halves | halves << 6) & 3u * ONES;
}

Group unpack_q2_0(Address block, uint group) {
    const uvec2 pairs = load_u64(block + 2 + group * 8);
    return lowered(scaled(spread_pairs(pairs.x), spread_pairs(pairs.y), load_half(block)), 1);
}

// A scale, perhaps an offset, perhaps fifth bits, and nibbles.
Group unpack_legacy(Address block, int bits, bool has_offset) {
    const int head = has_offset ? 4 : 2;
    const uvec4 bytes = load_quad(block + head + 4 * (bits - 4), head);
    Group group = scaled(bytes & NIBBLES, bytes >> 4 & NIBBLES, load_half(block));
    if (bits == 5) {
        const uint tops = load_u32(block + head);
        group = with_tops(group, scaled(spread_bits(tops), spread_bits(tops >> 16), 0), 4);
    }
    if (!has_offset) return lowered(group, 1u << (bits - 1));
    group.minimums = vec2(-load_half(block + 2));
    return group;
}

Group unpack_q4_0(Address block, uint group) { return unpack_legacy(block, 4, false); }
Group unpack_q4_1(Address block, uint group) { return unpack_legacy(block, 4, true); }
Group unpack_q5_0(Address block, uint group) { return unpack_legacy(block, 5, false); }
Group unpack_q5_1(Address block, uint group) { return unpack_legacy(block, 5, true); }

Group unpack_q8_0(Address block, uint group) {
    return scaled(load_quad(block + 2, 2), load_quad(block + 18, 2), load_half(block));
}

// Of 256 codes in 64 bytes, each 32 bytes hold four groups.
Group pairs_of(Address pairs, int alignment, uint group) {
    return fields(pairs + group / 4 * 32, alignment, group % 4 * 2, 3);
}

Group unpack_q2_k(Address block, uint group) {
    Group result = pairs_of(block + 16, 4, group);
    const uvec2 both = uvec2(load_u16(block + group * 2)) >> uvec2(0, 8);
    const vec2 units = unpackHalf2x16(Words(block + 80).at[0]);
    result.scales = units.x * vec2(both & 15u);
    result.minimums = units.y * vec2(both >> 4 & 15u);
    return result;
}

Group unpack_q3_k(Address block, uint group) {
    Group result = lowered(with_tops(pairs_of(block + 32, 2, group), fields(block, 2, group, 1), 2), 4);
    const uint low = load_u16(block + 96 + group % 4 * 2) >> group / 4 * 4 & 0x0f0fu;
    const uint scales = low | (load_u16(block + 104 + group % 2 * 2) >> group / 2 * 2 & 0x0303u) << 4;
    result.scales = load_half(block + 108) * (vec2(bytes_of(scales).xy) - 32);
    return result;
}

// What Q4_K and Q5_K share: two halves, then eight 6-bit scales and eight minimums in twelve bytes.
Group with_packed_scales(Address block, Address nibbles, uint group) {
    Group result = fields(nibbles + group / 2 * 32, 16, group % 2 * 4, 15);
    const uvec4 head = Quads(block).at[0];
    const uvec3 own = head.yzw >> group % 4 * 8;
    const uvec2 factors = group < 4 ? own.xy & 63u : (uvec2(own.z, own.z >> 4) & 15u) | (own.xy >> 2 & 48u);
    const vec2 products = unpackHalf2x16(head.x) * vec2(factors);
    result.scales = products.xx;
    result.minimums = products.yy;
    return result;
}

Group unpack_q4_k(Address block, uint group) { return with_packed_scales(block, block + 16, group); }

Group unpack_q5_k(Address block, uint group) {
    return with_tops(with_packed_scales(block, block + 48, group), fields(block + 16, 16, group, 1), 4);
}

Group unpack_q6_k(Address block, uint group) {
    const Group lows = fields(block + group / 4 * 64 + group % 2 * 32, 2, group % 4 / 2 * 4, 15);
    Group result = lowered(with_tops(lows, pairs_of(block + 128, 2, group), 4), 32);
    result.scales = load_half(block + 208) * signed_bytes(load_u16(block + 192 + group * 2)).xy;
    return result;
}

// A byte has five ternary digits. Multiplying it by a power of three brings one of them to the top.
uvec4 ternary_digits(uvec4 bytes, uvec4 powers) {
    const uint EVEN = 0x00ff00ffu;
    const uvec4 even = ((bytes & EVEN) * powers & EVEN) * 3, odd = ((bytes >> 8 & EVEN) * powers & EVEN) * 3;
    return (even >> 8 & EVEN) | (odd & ~EVEN);
}

uvec4 power_of_three(uint digit) { return uvec4(digit == 4 ? 81u : 0x1b090301u >> 8 * digit & 255u); }

Group unpack_tq1_0(Address block, uint group) {
    const bool is_wide = group < 5;
    const uint digit = is_wide ? group : 2 * (group - 5);
    const uvec4 low = ternary_digits(load_quad(block + (is_wide ? 0 : 32), 2), power_of_three(digit));
    const uvec4 high = group == 7 ? ternary_digits(uvec4(load_u32(block + 48)), uvec4(1, 3, 9, 27))
                                  : ternary_digits(load_quad(block + (is_wide ? 16 : 32), 2),
                                                   power_of_three(is_wide ? digit : digit + 1));
    return lowered(scaled(low, high, load_half(block + 52)), 1);
}

Group unpack_tq2_0(Address block, uint group) {
    Group result = lowered(pairs_of(block, 2, group), 1);
    result.scales = vec2(load_half(block + 64));
    return result;
}
