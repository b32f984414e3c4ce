// Rows of weights or of activations as a GEMM's operand, each with a scale of its own: scaled F16, or balanced, rotated
// int8. The rows are decoded or normalized on the way. An item is a row, which is read once for its absmax and once more
// to be rounded.

#if PACKED
#include packed
#include reduce
#else
#include normed
#optional is_normed: u32
#end

#if OF_INT8
#include rotation
#input boosts
#write codes: array<u32>
#else
#write codes: array<vec4<f16>>
#end
#write scales: array<f32>
#argument first_out_row: u32
// The values of a row of codes, which ends in zeros.
#argument depth: u32

#if PACKED
fn begin_row(me: Invocation, row: u32) {}

fn source_at(row: u32, col: u32) -> vec4f {
    return weights_at(row, col);
}
#else
var<private> moments: Moments;

fn begin_row(me: Invocation, row: u32) {
    moments = Moments(0.0, 1.0);
    if args.is_normed == 1u {
        moments = row_moments(me, row);
    }
}

fn source_at(row: u32, col: u32) -> vec4f {
    return normed_at(moments, row, col);
}
#end

fn unrounded_at(thread: u32, row: u32, col: u32) -> vec4f {
    var values = source_at(row, col);
#if OF_INT8
    if args.boosts.cols > 0u {
        values *= boosts_at(0u, col);
    }
    values = rotated(thread, values);
#end
    return values;
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = own_item(me);
    let out_row = args.first_out_row + row;
    begin_row(me, row);

    // All threads go round these loops equally often, because a rotation needs them all.
    var absmax = 0u;
    for (var start = 0u; start < args.depth; start += 4u * THREADS) {
        absmax = max(absmax, absmax_bits(unrounded_at(me.thread, row, start + 4u * me.thread)));
    }
    absmax = workgroup_max(me, absmax);
#if OF_INT8
    // A NaN stays in the scale, and so reaches the results.
    let row_scale = bitcast<f32>(absmax) / 127.0;
    let inverse = 1.0 / max(row_scale, 1e-36);
#else
    let row_scale = f16_scale(absmax);
    let inverse = inverse_power(row_scale);
#end

    for (var start = 0u; start < args.depth; start += 4u * THREADS) {
        let col = start + 4u * me.thread;
        let values = unrounded_at(me.thread, row, col) * inverse;
        if col < args.depth {
#if OF_INT8
            let bytes = (bitcast<vec4u>(vec4i(round(values))) & vec4u(255u)) << vec4u(0u, 8u, 16u, 24u);
            codes[(out_row * args.depth + col) / 4u] = bytes.x | bytes.y | bytes.z | bytes.w;
#else
            codes[(out_row * args.depth + col) / 4u] = vec4<f16>(values);
#end
        }
    }
    if me.thread == 0u {
        scales[out_row] = row_scale;
    }
}
