// Sums and maxima over a workgroup of THREADS. Every thread must call these, and gets the result.

var<workgroup> partial_bits: array<u32, THREADS>;

fn combined(a: u32, b: u32, is_sum: bool) -> u32 {
    return select(max(a, b), bitcast<u32>(bitcast<f32>(a) + bitcast<f32>(b)), is_sum);
}

fn reduced(me: Invocation, bits: u32, is_sum: bool) -> u32 {
    // The last call's results may still be being read.
    workgroupBarrier();
#if SUBGROUPS
    let of_subgroup = select(subgroupMax(bits), bitcast<u32>(subgroupAdd(bitcast<f32>(bits))), is_sum);
    if me.lane == 0u {
        partial_bits[me.subgroup] = of_subgroup;
    }
    workgroupBarrier();
    var result = partial_bits[0];
    for (var subgroup = 1u; subgroup < me.subgroups; subgroup++) {
        result = combined(result, partial_bits[subgroup], is_sum);
    }
    return result;
#else
    partial_bits[me.thread] = bits;
    workgroupBarrier();
    for (var distance = THREADS / 2u; distance > 0u; distance /= 2u) {
        if me.thread < distance {
            partial_bits[me.thread] = combined(partial_bits[me.thread], partial_bits[me.thread + distance], is_sum);
        }
        workgroupBarrier();
    }
    return partial_bits[0];
#end
}

fn workgroup_sum(me: Invocation, value: f32) -> f32 {
    return bitcast<f32>(reduced(me, bitcast<u32>(value), true));
}

fn workgroup_max(me: Invocation, value: u32) -> u32 {
    return reduced(me, value, false);
}
