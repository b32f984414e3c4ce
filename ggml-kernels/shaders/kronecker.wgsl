// LoKr and DoRA on decoded weights. It adds `scale · (left ⊗ right)` times the gains, or with no such term multiplies the
// weights by the gains.

#include cells

#output out
#read left: array<f32>
#read right: array<f32>
#read row_gains: array<f32>
#input column_gains
// Those of `out`'s first row, in the product and among the gains.
#optional first_product_row: u32
#optional first_gain: u32
#optional right_rows: u32
#optional right_cols: u32
#optional scale: f32

fn product_at(row: u32, col: u32) -> f32 {
    let left_cols = args.out.cols / args.right_cols;
    let of_left = left[row / args.right_rows * left_cols + col / args.right_cols];
    return of_left * right[row % args.right_rows * args.right_cols + col % args.right_cols];
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let at = own_place(me, args.out);
    if at.row >= args.out.rows {
        return;
    }
    var gains = vec4f(1.0);
    if args.column_gains.cols > 0u {
        gains = row_gains[args.first_gain + at.row] * column_gains_at(0u, at.col);
    }
    let weights = out_at(at.row, at.col);
    if args.right_rows == 0u {
        out_put(at.row, at.col, weights * gains);
        return;
    }
    var term: vec4f;
    #for i in 4
        term[i] = product_at(args.first_product_row + at.row, min(at.col + i, args.out.cols - 1u));
    #end
    out_put(at.row, at.col, weights + args.scale * term * gains);
}
