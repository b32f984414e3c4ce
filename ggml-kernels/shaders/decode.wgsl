// Packed rows to F32. An item is 1,024 values of one row.

#const THREADS = 256
#include packed
#include rotation

#output out

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let items_in_row = div_ceil(args.out.cols, 4u * THREADS);
    let row = own_item(me) / items_in_row;
    let col = (own_item(me) % items_in_row * THREADS + me.thread) * 4u;
    out_put(row, col, scaled(row, col, rotated(me.thread, levels_at(row, col))));
}
