// The block formats. Each decodes the eight values from column `col`, a multiple of 8, of one row, to the same bits
// as ggml. A new format is one decoder here, and its name in modules.txt and src/gpu/layout.rs.
#pragma once
#include "common.cuh"

// Eight bytes. Blocks of 18, 22, 34, 110 or 210 bytes are aligned to two bytes only, and take four loads.
template <int ALIGNMENT> INLINE uint2 bytes8(const u8* at) {
    if (ALIGNMENT == 8) return __ldg((const uint2*)at);
    if (ALIGNMENT == 4) return {__ldg((const u32*)at), __ldg((const u32*)at + 1)};
    const u16* h = (const u16*)at;
    return {__byte_perm(__ldg(h), __ldg(h + 1), 0x5410), __byte_perm(__ldg(h + 2), __ldg(h + 3), 0x5410)};
}
INLINE float half_at(const u8* at) { return from_f16(__ldg((const u16*)at)); }

// The BITS-wide field at `shift` in each byte.
template <int BITS> INLINE uint2 field(uint2 q, int shift) {
    constexpr u32 MASK = ((1 << BITS) - 1) * 0x01010101;
    return {q.x >> shift & MASK, q.y >> shift & MASK};
}
INLINE uint2 with_high(uint2 low, uint2 high, int shift) { return {low.x | high.x << shift, low.y | high.y << shift}; }
// One byte's bits, each as a byte.
INLINE uint2 spread_bits(u32 bits) {
    return {(bits & 15) * 0x00204081 & 0x01010101, (bits >> 4) * 0x00204081 & 0x01010101};
}

// Each byte less `zero`, as a float. A byte set in the mantissa of 2^23 avoids the slow conversion unit.
INLINE Eight integers(uint2 q, int zero = 0) {
    Eight v;
    EACH(i) v[i] = __uint_as_float(__byte_perm(i < 4 ? q.x : q.y, 0x4b000000, 0x7440 + i % 4)) - (8388608 + zero);
    return v;
}
INLINE Eight signed_integers(uint2 q) { return integers({q.x ^ 0x80808080, q.y ^ 0x80808080}, 128); }
INLINE Eight scaled(Eight v, float scale) {
    EACH(i) v[i] *= scale;
    return v;
}
// The product is exact in every format, so the fused form rounds as ggml's two operations do.
INLINE Eight scaled(Eight v, float scale, float offset) {
    EACH(i) v[i] = fmaf(v[i], scale, offset);
    return v;
}

// The nibbles for position `i` of 32 values whose first 16 are low nibbles.
template <int ALIGNMENT> INLINE uint2 nibbles32(const u8* qs, u32 i) { return field<4>(bytes8<ALIGNMENT>(qs + i % 16), i / 16 * 4); }
template <int ALIGNMENT> INLINE uint2 quints32(const u8* high_bits, u32 i) {
    return with_high(nibbles32<ALIGNMENT>(high_bits + 4, i), spread_bits(__ldg(high_bits + i / 8)), 4);
}

// The 16 levels of IQ4_NL and IQ4_XS are ggml's (format data), held in four registers.
INLINE Eight nonlinear_levels(uint2 q) {
    const auto look_up = [](u32 nibbles) {
        const u32 pairs = nibbles | nibbles >> 4;
        const u32 selectors = __byte_perm(pairs, 0, 0x4420);
        const u32 low = __byte_perm(0xbfad9881, 0xf6eaddcf, selectors & 0x7777);
        const u32 high = __byte_perm(0x26190d01, 0x71594535, selectors & 0x7777);
        return __byte_perm(low, high, 0x3210 | (selectors & 0x8888) >> 1);
    };
    return signed_integers({look_up(q.x), look_up(q.y)});
}

// Q4_K and Q5_K: two F16 factors, then a 6-bit scale and minimum for each run of 32, packed in 12 bytes.
INLINE Eight with_scale_and_minimum(const u8* block, u32 run, uint2 q) {
    const uint4 head = __ldg((const uint4*)block);
    const u32 shift = run % 4 * 8;
    const u32 scales = head.y >> shift;
    const u32 minima = head.z >> shift;
    const u32 rest = head.w >> shift;
    const u32 scale = run < 4 ? scales & 63 : (rest & 15) | (scales >> 2 & 48);
    const u32 minimum = run < 4 ? minima & 63 : (rest >> 4 & 15) | (minima >> 2 & 48);
    return scaled(integers(q), from_f16(head.x) * (int)scale, -(from_f16(head.x >> 16) * (int)minimum));
}

#define DECODER(name, values, bytes)                                                      \
    struct name {                                                                        \
        static constexpr int BYTES_OF_256 = 256 / values * bytes;                        \
        static INLINE Eight decode(const u8* row, u32 col) {                             \
            return in_block(row + col / values * bytes, col % values);                   \
        }                                                                                \
        static INLINE Eight in_block(const u8* block, u32 i);                            \
    };                                                                                   \
    INLINE Eight name::in_block(const u8* block, u32 i)

DECODER(F32, 8, 32) { return constants((const float*)block); }
DECODER(BF16, 8, 16) { return unpack(__ldg((const uint4*)block)); }
DECODER(F16, 8, 16) {
    const uint4 h = __ldg((const uint4*)block);
    return {from_f16(h.x), from_f16(h.x >> 16), from_f16(h.y), from_f16(h.y >> 16),
            from_f16(h.z), from_f16(h.z >> 16), from_f16(h.w), from_f16(h.w >> 16)};
}
// E5M2 is the high byte of an F16.
DECODER(F8E5M2, 8, 8) {
    const uint2 q = bytes8<8>(block);
    Eight v;
    EACH(j) v[j] = from_f16((j < 4 ? q.x : q.y) >> j % 4 * 8 << 8);
    return v;
}
// E4M3 moved into an F16's fields is 256 times too small; its one NaN has all bits set.
DECODER(F8E4M3, 8, 8) {
    const uint2 q = bytes8<8>(block);
    Eight v;
    EACH(j) {
        const u32 byte = (j < 4 ? q.x : q.y) >> j % 4 * 8;
        const u32 magnitude = byte & 127;
        v[j] = from_f16((byte & 128) << 8 | (magnitude == 127 ? 0x7e00 : magnitude << 7)) * 256;
    }
    return v;
}

DECODER(Q4_0, 32, 18) { return scaled(integers(nibbles32<2>(block + 2, i), 8), half_at(block)); }
DECODER(Q4_1, 32, 20) { return scaled(integers(nibbles32<4>(block + 4, i)), half_at(block), half_at(block + 2)); }
DECODER(Q5_0, 32, 22) { return scaled(integers(quints32<2>(block + 2, i), 16), half_at(block)); }
DECODER(Q5_1, 32, 24) { return scaled(integers(quints32<8>(block + 4, i)), half_at(block), half_at(block + 2)); }
DECODER(Q8_0, 32, 34) { return scaled(signed_integers(bytes8<2>(block + 2 + i)), half_at(block)); }
DECODER(IQ4_NL, 32, 18) { return scaled(nonlinear_levels(nibbles32<2>(block + 2, i)), half_at(block)); }

DECODER(Q2_K, 256, 84) {
    const int packed = __ldg(block + i / 16);
    const uint2 q = field<2>(bytes8<4>(block + 16 + i / 128 * 32 + i % 32), i / 32 % 4 * 2);
    return scaled(integers(q), half_at(block + 80) * (packed & 15), -(half_at(block + 82) * (packed >> 4)));
}
DECODER(Q3_K, 256, 110) {
    const u32 run = i / 16;
    const int low = __ldg(block + 96 + run % 8) >> run / 8 * 4 & 15;
    const int high = __ldg(block + 104 + run % 4) >> run / 4 * 2 & 3;
    const uint2 q = field<2>(bytes8<2>(block + 32 + i / 128 * 32 + i % 32), i / 32 % 4 * 2);
    const uint2 third = field<1>(bytes8<2>(block + i % 32), i / 32);
    return scaled(integers(with_high(q, third, 2), 4), half_at(block + 108) * ((low | high << 4) - 32));
}
DECODER(Q4_K, 256, 144) {
    return with_scale_and_minimum(block, i / 32, field<4>(bytes8<8>(block + 16 + i / 64 * 32 + i % 32), i / 32 % 2 * 4));
}
DECODER(Q5_K, 256, 176) {
    const uint2 q = field<4>(bytes8<8>(block + 48 + i / 64 * 32 + i % 32), i / 32 % 2 * 4);
    return with_scale_and_minimum(block, i / 32, with_high(q, field<1>(bytes8<8>(block + 16 + i % 32), i / 32), 4));
}
DECODER(Q6_K, 256, 210) {
    const uint2 q = field<4>(bytes8<2>(block + i / 128 * 64 + i % 64), i / 64 % 2 * 4);
    const uint2 high = field<2>(bytes8<2>(block + 128 + i / 128 * 32 + i % 32), i / 32 % 4 * 2);
    const int scale = __ldg((const signed char*)block + 192 + i / 16);
    return scaled(integers(with_high(q, high, 4), 32), half_at(block + 208) * scale);
}
DECODER(IQ4_XS, 256, 136) {
    const u32 run = i / 32;
    const int low = __ldg(block + 4 + run / 2) >> run % 2 * 4 & 15;
    const int high = __ldg((const u16*)block + 1) >> run * 2 & 3;
    const uint2 q = nibbles32<8>(block + 8 + run * 16, i % 32);
    return scaled(nonlinear_levels(q), half_at(block) * ((low | high << 4) - 32));
}
