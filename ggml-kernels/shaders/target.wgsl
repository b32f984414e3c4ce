// Where a result goes: it replaces what is there, or joins it as a residual, perhaps through a gate.

#input gate
#output out
#argument residual: u32

fn deliver(row: u32, col: u32, result: vec4f) {
    var values = result;
    if args.gate.cols > 0u {
        values *= gate_at(0u, col);
    }
    if args.residual == 1u {
        values += out_at(row, col);
    }
    out_put(row, col, values);
}
