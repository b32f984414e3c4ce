// The rows of `x` after a norm and its modulation. A workgroup takes one row.

#include activation
#include reduce

#input x
#input weight
#input scale
#input shift
#optional centered: u32
#optional eps: f32

struct Moments {
    mean: f32,
    inverse_deviation: f32,
}

fn row_moments(me: Invocation, row: u32) -> Moments {
    let cols = args.x.cols;
    var mean = 0.0;
    if args.centered == 1u {
        var sum = 0.0;
        for (var col = 4u * me.thread; col < cols; col += 4u * THREADS) {
            sum += sum_of(x_at(row, col));
        }
        mean = workgroup_sum(me, sum) / f32(cols);
    }
    var squares = 0.0;
    for (var col = 4u * me.thread; col < cols; col += 4u * THREADS) {
        let deviations = select(vec4f(), x_at(row, col) - mean, are_within(col, cols));
        squares = add_dot(squares, deviations, deviations);
    }
    return Moments(mean, inverseSqrt(workgroup_sum(me, squares) / f32(cols) + args.eps));
}

fn normed_at(moments: Moments, row: u32, col: u32) -> vec4f {
    var values = (x_at(row, col) - moments.mean) * moments.inverse_deviation;
    if args.weight.cols > 0u {
        values *= weight_at(0u, col);
    }
    values = values * (1.0 + scale_at(0u, col)) + shift_at(0u, col);
    return select(vec4f(), activated(values), are_within(col, args.x.cols));
}
