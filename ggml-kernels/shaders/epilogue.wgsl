// What follows a matmul's sums: the bias, the activation or the gating, and the residual.

#include activation
#include target

#input bias
#if GATED
#input up_bias
#end

fn finish(row: u32, col: u32, sums: vec4f) {
    deliver(row, col, activated(sums + bias_at(0u, col)));
}

#if GATED
fn finish_gated(row: u32, col: u32, gate_sums: vec4f, up_sums: vec4f) {
    deliver(row, col, activated(gate_sums + bias_at(0u, col)) * (up_sums + up_bias_at(0u, col)));
}
#end
