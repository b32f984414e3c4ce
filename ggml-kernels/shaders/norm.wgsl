// An RMS or layer norm. An item is a row.

#include normed
#include target

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = own_item(me);
    let moments = row_moments(me, row);
    for (var col = 4u * me.thread; col < args.x.cols; col += 4u * THREADS) {
        deliver(row, col, normed_at(moments, row, col));
    }
}
