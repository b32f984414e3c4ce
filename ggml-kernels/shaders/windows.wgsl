// A convolution as a GEMM, whose left operand is read window by window from the channels-last image `x`. A token is one
// position of the window (see `Window` in `src/backend/filter.rs`). Each tap's channels are padded to whole steps.

#input x
#argument height: u32
#argument width: u32
#argument grid_width: u32
#argument side: u32
#argument tap_depth: u32
#argument stride: u32
#argument pad_top: u32
#argument pad_left: u32
#argument spread: u32
#argument phase_y: u32
#argument phase_x: u32

#if OF_F16
#read absmax: array<u32>

// A window mixes pixels, so the whole image has one scale.
fn token_scale(token: u32) -> f32 {
    return f16_scale(absmax[0]);
}
#end

// The window's top left pixel. Above or left of the image it wraps round, and so lies past the other edge.
alias Origin = vec2u;

fn origin_of(token: u32) -> Origin {
    let position = vec2u(token % args.grid_width, token / args.grid_width);
    return position * args.stride - vec2u(args.pad_left, args.pad_top);
}

fn left_at(origin: Origin, step_start: u32, in_step: u32) -> Cell {
    let tap = step_start / args.tap_depth;
    let pixel = origin + vec2u(tap % args.side, tap / args.side);
    if pixel.x >= args.width || pixel.y >= args.height {
        return Cell();
    }
    let channels = x_at(pixel.y * args.width + pixel.x, step_start % args.tap_depth + in_step);
#if OF_F16
    return Cell(channels * inverse_power(token_scale(0u)));
#else
    return channels;
#end
}

fn out_row(token: u32) -> u32 {
    let y = token / args.grid_width * args.spread + args.phase_y;
    let x = token % args.grid_width * args.spread + args.phase_x;
    return y * args.grid_width * args.spread + x;
}
