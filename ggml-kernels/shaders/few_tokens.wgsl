// A matmul of up to four tokens, which is bound by reading the weights, so it decodes them in registers. An item is a
// row of weights.

#const THREADS = 64
#include packed
#include reduce

#input x
#write sums: array<f32>
#argument first_output: u32
#argument outputs: u32

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let row = own_item(me);
    var own = vec4f();
    for (var col = 4u * me.thread; col < args.cols; col += 4u * THREADS) {
        let weights = weights_at(row, col);
        #for token in 4
            own[token] = add_dot(own[token], x_at(token, col), weights);
        #end
    }
    for (var token = 0u; token < args.x.rows; token++) {
        let sum = workgroup_sum(me, own[token]);
        if me.thread == 0u {
            sums[token * args.outputs + args.first_output + row] = sum;
        }
    }
}
