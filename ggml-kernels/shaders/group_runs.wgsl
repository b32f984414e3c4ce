// A group norm's first pass: each channel's mean and its sum of squared deviations, over each run of pixels.

#include cells

#input x
// The means of all runs, then their sums of squares.
#output runs
#argument run_pixels: u32

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let run_count = args.runs.rows / 2u;
    let at = own_place(me, args.runs);
    if at.row >= run_count {
        return;
    }
    let first = at.row * args.run_pixels;
    let pixels = min(args.run_pixels, args.x.rows - first);
    // Sums relative to a value of the run do not lose a small deviation beside a large mean.
    let origin = x_at(first, at.col);
    var sum = vec4f();
    var squares = vec4f();
    for (var pixel = 1u; pixel < pixels; pixel++) {
        let offset = x_at(first + pixel, at.col) - origin;
        sum += offset;
        squares = fma(offset, offset, squares);
    }
    let mean_offset = sum / f32(pixels);
    runs_put(at.row, at.col, origin + mean_offset);
    runs_put(run_count + at.row, at.col, squares - sum * mean_offset);
}
