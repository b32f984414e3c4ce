// `factor · activation(x) · times`.

#include activation
#include cells
#include target

#input x
#input times
#argument factor: f32

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let at = own_place(me, args.out);
    var values = args.factor * activated(x_at(at.row, at.col));
    if args.times.cols > 0u {
        values *= times_at(at.row, at.col);
    }
    deliver(at.row, at.col, values);
}
