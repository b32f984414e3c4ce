// What every shader starts with. `src/wgpu/shaders/preprocess.rs` explains the lines that start with `#`.
// `#input x` and `#output x` define `x_at` and `x_put`: see `tensor.wgsl`.

// Where a rectangle lies in its buffer, counted in values. An operand that was left out has no columns.
struct Span {
    offset: u32,
    stride: u32,
    rows: u32,
    cols: u32,
}

struct Invocation {
    @builtin(workgroup_id) workgroup: vec3u,
    @builtin(local_invocation_index) thread: u32,
#if SUBGROUPS
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
#end
}

// A kernel's work is a list of items, one for each workgroup. A long list takes several dispatches.
#argument first_item: u32

fn own_item(me: Invocation) -> u32 {
    return args.first_item + me.workgroup.x;
}

fn div_ceil(count: u32, size: u32) -> u32 {
    return (count + size - 1u) / size;
}

// Which of the four columns from `col` on are among the first `cols`.
fn are_within(col: u32, cols: u32) -> vec4<bool> {
    return col + vec4u(0u, 1u, 2u, 3u) < vec4u(cols);
}

fn sum_of(values: vec4f) -> f32 {
    return (values.x + values.y) + (values.z + values.w);
}

fn max_of(values: vec4f) -> f32 {
    return max(max(values.x, values.y), max(values.z, values.w));
}

// The bits of the largest magnitude. They compare as the magnitudes do, and unlike `max` they keep a NaN.
fn absmax_bits(values: vec4f) -> u32 {
    let bits = bitcast<vec4u>(values) & vec4u(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// `sum + dot(a, b)`, in four instructions.
fn add_dot(sum: f32, a: vec4f, b: vec4f) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

// The power of two that values are divided by to be F16: their absmax then lies just below 2^15.
fn f16_scale(absmax_bits: u32) -> f32 {
    let exponent = clamp(absmax_bits >> 23u, 80u, 254u);
    return bitcast<f32>((exponent - 14u) << 23u);
}

// One over a power of two. A division need not be exact.
fn inverse_power(power: f32) -> f32 {
    return bitcast<f32>((254u << 23u) - bitcast<u32>(power));
}
