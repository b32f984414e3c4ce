// ConvRot's Hadamard matrix (see `src/packed/convrot.rs`). Each of its rows has the same sum, so it spreads a row's mean
// as evenly as it spreads an outlier channel, and `fast` uses it for every matrix.

var<workgroup> exchanged: array<vec4f, THREADS>;

// Mixes the cells of each four threads that lie `distance` apart.
fn butterfly(thread: u32, cell: vec4f, distance: u32) -> vec4f {
#if SUBGROUPS
    if 4u * distance <= LEAST_SUBGROUP {
        let near = cell + subgroupShuffleXor(cell, distance);
        return 0.5 * (near + subgroupShuffleXor(cell, 2u * distance) - subgroupShuffleXor(cell, 3u * distance));
    }
#end
    workgroupBarrier();
    exchanged[thread] = cell;
    workgroupBarrier();
    let near = cell + exchanged[thread ^ distance];
    return 0.5 * (near + exchanged[thread ^ (2u * distance)] - exchanged[thread ^ (3u * distance)]);
}

// Rotates each ROTATION values, of which neighbouring threads hold neighbouring cells. Every thread must call it.
fn rotated(thread: u32, cell: vec4f) -> vec4f {
    var mixed = cell;
    if ROTATION >= 4u {
        mixed = 0.5 * (cell + cell.yxwz + cell.zwxy - cell.wzyx);
    }
    if ROTATION >= 16u {
        mixed = butterfly(thread, mixed, 1u);
    }
    if ROTATION >= 64u {
        mixed = butterfly(thread, mixed, 4u);
    }
    if ROTATION >= 256u {
        mixed = butterfly(thread, mixed, 16u);
    }
    return mixed;
}
