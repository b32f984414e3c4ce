// The block formats. Each `levels` decodes the four values from column `col`, a multiple of 4, of the row that starts at
// byte `row`, to the same bits as ggml.

#read part: array<u32>

fn byte_at(at: u32) -> u32 {
    return (part[at >> 2u] >> ((at & 3u) * 8u)) & 255u;
}

fn short_at(at: u32) -> u32 {
    return (part[at >> 2u] >> ((at & 2u) * 8u)) & 0xffffu;
}

fn float_at(at: u32) -> f32 {
    return bitcast<f32>(part[at >> 2u]);
}

fn floats_at(at: u32) -> vec4f {
    return vec4f(float_at(at), float_at(at + 4u), float_at(at + 8u), float_at(at + 12u));
}

fn spread(word: u32, width: u32) -> vec4u {
    return vec4u(word) >> (vec4u(0u, 1u, 2u, 3u) * width);
}

fn bytes_at(at: u32) -> vec4u {
    return spread(part[at >> 2u], 8u) & vec4u(255u);
}

// Blocks of 18, 22, 34, 110 or 210 bytes are aligned to two bytes only.
fn unaligned_bytes_at(at: u32) -> vec4u {
    return spread(short_at(at) | (short_at(at + 2u) << 16u), 8u) & vec4u(255u);
}

// The field of `width` bits at `shift` in each value.
fn field(values: vec4u, shift: u32, width: u32) -> vec4u {
    return (values >> vec4u(shift)) & vec4u((1u << width) - 1u);
}

fn signed_bytes(bytes: vec4u) -> vec4f {
    return vec4f(bytes ^ vec4u(128u)) - 128.0;
}

// `unpack2x16float` may flush subnormal numbers to zero, and the K-quants' factors are often that small.
fn from_f16(bits: vec4u) -> vec4f {
    let magnitude = bits & vec4u(0x7fffu);
    let subnormal = bitcast<vec4u>(vec4f(magnitude) * 0x1p-24f);
    let rebias = select(vec4u(112u << 23u), vec4u(224u << 23u), magnitude >= vec4u(0x7c00u));
    let unsigned_bits = select((magnitude << vec4u(13u)) + rebias, subnormal, magnitude < vec4u(0x400u));
    return bitcast<vec4f>(unsigned_bits | ((bits & vec4u(0x8000u)) << vec4u(16u)));
}

fn half_at(at: u32) -> f32 {
    return from_f16(vec4u(short_at(at))).x;
}

fn shorts_at(at: u32) -> vec4u {
    return vec4u(short_at(at), short_at(at + 2u), short_at(at + 4u), short_at(at + 6u));
}

// E4M3 moved into an F16's fields is 256 times too small. Its one NaN has all bits set.
fn from_e4m3(bytes: vec4u) -> vec4f {
    let magnitude = bytes & vec4u(127u);
    let moved = select(magnitude << vec4u(7u), vec4u(0x7e00u), magnitude == vec4u(127u));
    return from_f16(moved | ((bytes & vec4u(128u)) << vec4u(8u))) * 256.0;
}

// Position `i` of 32 values whose first 16 are low nibbles.
fn nibbles_of_32(codes: u32, i: u32) -> vec4u {
    return field(unaligned_bytes_at(codes + i % 16u), i / 16u * 4u, 4u);
}

// The same after 32 fifth bits.
fn quints_of_32(high_bits: u32, i: u32) -> vec4u {
    let fifth = spread(byte_at(high_bits + i / 8u) >> (i % 8u), 1u) & vec4u(1u);
    return nibbles_of_32(high_bits + 4u, i) | (fifth << vec4u(4u));
}

// The 16 levels of IQ4_NL and IQ4_XS are ggml's (format data), as signed bytes in four words.
fn nonlinear_levels(codes: vec4u) -> vec4f {
    let is_second = (codes & vec4u(4u)) != vec4u();
    let negative = select(vec4u(0xbfad9881u), vec4u(0xf6eaddcfu), is_second);
    let positive = select(vec4u(0x26190d01u), vec4u(0x71594535u), is_second);
    let words = select(negative, positive, codes >= vec4u(8u));
    return signed_bytes((words >> ((codes & vec4u(3u)) * 8u)) & vec4u(255u));
}

// Q4_K and Q5_K: two F16 factors, then a 6-bit scale and minimum for each run of 32, packed in 12 bytes.
fn with_scale_and_minimum(block: u32, run: u32, codes: vec4u) -> vec4f {
    let scales = byte_at(block + 4u + run % 4u);
    let minima = byte_at(block + 8u + run % 4u);
    let rest = byte_at(block + 12u + run % 4u);
    let scale = select((rest & 15u) | ((scales >> 2u) & 48u), scales & 63u, run < 4u);
    let minimum = select((rest >> 4u) | ((minima >> 2u) & 48u), minima & 63u, run < 4u);
    return vec4f(codes) * (half_at(block) * f32(scale)) - half_at(block + 2u) * f32(minimum);
}

fn levels(row: u32, col: u32) -> vec4f {
    let block = row + col / BLOCK_VALUES * BLOCK_BYTES;
    let i = col % BLOCK_VALUES;
#if F32
    return floats_at(block);
#end
#if F16
    return from_f16(shorts_at(block));
#end
#if BF16
    return bitcast<vec4f>(shorts_at(block) << vec4u(16u));
#end
#if F8E5M2
    // It is the high byte of an F16.
    return from_f16(bytes_at(block) << vec4u(8u));
#end
#if F8E4M3
    return from_e4m3(bytes_at(block));
#end
#if I8
    return signed_bytes(bytes_at(block));
#end
#if U4
    var pairs = short_at(row + col / 2u);
    if args.high_first == 1u {
        pairs = ((pairs >> 4u) & 0x0f0fu) | ((pairs << 4u) & 0xf0f0u);
    }
    let at = args.levels_at + 4u * (spread(pairs, 4u) & vec4u(15u));
    return vec4f(float_at(at.x), float_at(at.y), float_at(at.z), float_at(at.w));
#end
#if Q4_0
    return (vec4f(nibbles_of_32(block + 2u, i)) - 8.0) * half_at(block);
#end
#if Q4_1
    return vec4f(nibbles_of_32(block + 4u, i)) * half_at(block) + half_at(block + 2u);
#end
#if Q5_0
    return (vec4f(quints_of_32(block + 2u, i)) - 16.0) * half_at(block);
#end
#if Q5_1
    return vec4f(quints_of_32(block + 4u, i)) * half_at(block) + half_at(block + 2u);
#end
#if Q8_0
    return signed_bytes(unaligned_bytes_at(block + 2u + i)) * half_at(block);
#end
#if IQ4_NL
    return nonlinear_levels(nibbles_of_32(block + 2u, i)) * half_at(block);
#end
#if Q2_K
    let scale_and_minimum = byte_at(block + i / 16u);
    let codes = field(bytes_at(block + 16u + i / 128u * 32u + i % 32u), i / 32u % 4u * 2u, 2u);
    let scale = half_at(block + 80u) * f32(scale_and_minimum & 15u);
    return vec4f(codes) * scale - half_at(block + 82u) * f32(scale_and_minimum >> 4u);
#end
#if Q3_K
    let run = i / 16u;
    let scale_low = (byte_at(block + 96u + run % 8u) >> (run / 8u * 4u)) & 15u;
    let scale_high = (byte_at(block + 104u + run % 4u) >> (run / 4u * 2u)) & 3u;
    let low = field(unaligned_bytes_at(block + 32u + i / 128u * 32u + i % 32u), i / 32u % 4u * 2u, 2u);
    let high = field(unaligned_bytes_at(block + i % 32u), i / 32u, 1u);
    let scale = half_at(block + 108u) * (f32(scale_low | (scale_high << 4u)) - 32.0);
    return (vec4f(low | (high << vec4u(2u))) - 4.0) * scale;
#end
#if Q4_K
    let codes = field(bytes_at(block + 16u + i / 64u * 32u + i % 32u), i / 32u % 2u * 4u, 4u);
    return with_scale_and_minimum(block, i / 32u, codes);
#end
#if Q5_K
    let low = field(bytes_at(block + 48u + i / 64u * 32u + i % 32u), i / 32u % 2u * 4u, 4u);
    let high = field(bytes_at(block + 16u + i % 32u), i / 32u, 1u);
    return with_scale_and_minimum(block, i / 32u, low | (high << vec4u(4u)));
#end
#if Q6_K
    let low = field(unaligned_bytes_at(block + i / 128u * 64u + i % 64u), i / 64u % 2u * 4u, 4u);
    let high = field(unaligned_bytes_at(block + 128u + i / 128u * 32u + i % 32u), i / 32u % 4u * 2u, 2u);
    let scale = half_at(block + 208u) * signed_bytes(vec4u(byte_at(block + 192u + i / 16u))).x;
    return (vec4f(low | (high << vec4u(4u))) - 32.0) * scale;
#end
#if IQ4_XS
    let run = i / 32u;
    let scale_low = (byte_at(block + 4u + run / 2u) >> (run % 2u * 4u)) & 15u;
    let scale_high = (short_at(block + 2u) >> (run * 2u)) & 3u;
    let scale = half_at(block) * (f32(scale_low | (scale_high << 4u)) - 32.0);
    return nonlinear_levels(nibbles_of_32(block + 8u + run * 16u, i % 32u)) * scale;
#end
}
