// INT8 ConvRot's codes as the operand of an 8-bit matmul. They are not rounded a second time. An item is a row.

#const THREADS = 64
#include packed

#write codes: array<u32>
#write scales: array<f32>
#argument first_out_row: u32
#argument depth: u32

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = own_item(me);
    let out_row = args.first_out_row + row;
    for (var col = 4u * me.thread; col < args.depth; col += 4u * THREADS) {
        var word = 0u;
        if col < args.cols {
            word = part[(row_start(row) + col) / 4u];
        }
        codes[(out_row * args.depth + col) / 4u] = word;
    }
    if me.thread == 0u {
        scales[out_row] = scale_at(row, 0u);
    }
}
