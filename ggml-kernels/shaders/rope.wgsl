// Each head's RMS norm and rotary embedding, in place. Heads divide a workgroup's cells, so none lies in two.

#include cells

#output x
#input weight
#input cosines
#input sines
#argument head_size: u32
#optional eps: f32
#argument half_split: u32

var<workgroup> squares: array<f32, THREADS>;
var<workgroup> normed: array<vec4f, THREADS>;

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let at = own_place(me, args.x);
    let head_cells = args.head_size / 4u;
    let channel = at.col % args.head_size;
    var values = x_at(at.row, at.col);

    if args.weight.cols > 0u {
        squares[me.thread] = dot(values, values);
        workgroupBarrier();
        var sum = 0.0;
        for (var cell = 0u; cell < head_cells; cell++) {
            sum += squares[me.thread - channel / 4u + cell];
        }
        values *= inverseSqrt(sum / f32(args.head_size) + args.eps) * weight_at(0u, channel);
    }

    if args.cosines.cols > 0u {
        var partners = values.yxwz * vec4f(-1.0, 1.0, -1.0, 1.0);
        if args.half_split == 1u {
            normed[me.thread] = values;
            workgroupBarrier();
            partners = normed[me.thread ^ (head_cells / 2u)] * select(1.0, -1.0, channel < args.head_size / 2u);
        }
        values = values * cosines_at(at.row, channel) + partners * sines_at(at.row, channel);
    }
    x_put(at.row, at.col, values);
}
