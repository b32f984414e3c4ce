// Raises `absmax[slot]` to the bits of the largest magnitude in `x`. An item is THREAD_CELLS cells for each thread.

#include cells
#include reduce

#input x
#write absmax: array<atomic<u32>>
#argument slot: u32

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    var own = 0u;
    for (var i = 0u; i < THREAD_CELLS; i++) {
        let at = place_of((own_item(me) * THREAD_CELLS + i) * THREADS + me.thread, args.x);
        own = max(own, absmax_bits(x_at(at.row, at.col)));
    }
    let largest = workgroup_max(me, own);
    if me.thread == 0u {
        atomicMax(&absmax[args.slot], largest);
    }
}
