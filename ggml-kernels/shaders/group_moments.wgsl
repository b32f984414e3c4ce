// A group norm's second pass: the runs of a group's channels become its mean and inverse deviation. An item is a group.

#const THREADS = 256
#include reduce

#read runs: array<f32>
// Each channel's mean, then each channel's inverse deviation.
#write moments: array<f32>
#argument pitch: u32
#argument run_count: u32
#argument run_pixels: u32
#argument pixels: u32
#argument group_width: u32
#argument eps: f32

struct Run {
    pixels: f32,
    mean: f32,
    squares: f32,
}

fn run_of(group: u32, index: u32) -> Run {
    let run = index / args.group_width;
    let at = run * args.pitch + group * args.group_width + index % args.group_width;
    let pixels = min(args.run_pixels, args.pixels - run * args.run_pixels);
    return Run(f32(pixels), runs[at], runs[args.run_count * args.pitch + at]);
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let group = own_item(me);
    let count = args.run_count * args.group_width;
    let values = f32(args.pixels) * f32(args.group_width);

    let origin = run_of(group, 0u).mean;
    var sum = 0.0;
    for (var index = me.thread; index < count; index += THREADS) {
        let run = run_of(group, index);
        sum += run.pixels * (run.mean - origin);
    }
    let mean = origin + workgroup_sum(me, sum) / values;

    var squares = 0.0;
    for (var index = me.thread; index < count; index += THREADS) {
        let run = run_of(group, index);
        squares += run.squares + run.pixels * (run.mean - mean) * (run.mean - mean);
    }
    let inverse_deviation = inverseSqrt(workgroup_sum(me, squares) / values + args.eps);

    for (var channel = me.thread; channel < args.group_width; channel += THREADS) {
        moments[group * args.group_width + channel] = mean;
        moments[args.pitch + group * args.group_width + channel] = inverse_deviation;
    }
}
