// The epilogue alone, after `few_tokens`. An item is 256 outputs of one token.

#const THREADS = 64
#include epilogue

#input sums
#if GATED
#input up_sums
#end

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let items_in_row = div_ceil(args.out.cols, 4u * THREADS);
    let token = own_item(me) / items_in_row;
    let col = (own_item(me) % items_in_row * THREADS + me.thread) * 4u;
#if GATED
    finish_gated(token, col, sums_at(token, col), up_sums_at(token, col));
#else
    finish(token, col, sums_at(token, col));
#end
}
