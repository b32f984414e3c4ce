// A group norm's last pass.

#include activation
#include cells

#input x
// Each channel's mean, then each channel's inverse deviation.
#input moments
#input weight
#input bias
#output out

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let at = own_place(me, args.out);
    let normalized = (x_at(at.row, at.col) - moments_at(0u, at.col)) * moments_at(1u, at.col);
    out_put(at.row, at.col, activated(normalized * weight_at(0u, at.col) + bias_at(0u, at.col)));
}
