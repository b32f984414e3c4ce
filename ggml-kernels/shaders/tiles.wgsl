// What both GEMMs share: which tile an item is, where its operands come from, and where its results go.
//
// A tile has TILE_ROWS tokens and two *halves* of TILE_COLS / 2 rows of weights. In a gated MLP these are the gate rows and
// the up rows of the same outputs, so a thread ends up with both. Otherwise the second half follows the first.

#include epilogue

#if OF_F32
alias Cell = vec4f;
#input weights
#end
#if OF_F16
alias Cell = vec4<f16>;
#input weights: f16
#end
#if OF_INT8
// Each word holds four values, and columns are counted in words.
alias Cell = vec4u;
#input weights: u32
#end

#argument tokens: u32
// Where the up rows start among the weights.
#argument up_rows: u32

#const HALF_COLS = TILE_COLS / 2
#if GATED
#const TILE_OUTPUTS = HALF_COLS
#else
#const TILE_OUTPUTS = TILE_COLS
#end

struct Tile {
    first_token: u32,
    first_output: u32,
}

// Items go down bands of eight tiles, so that the workgroups in flight share their operands in the cache.
fn own_tile(me: Invocation) -> Tile {
    const BAND = 8u;
    let tiles_down = div_ceil(args.tokens, TILE_ROWS);
    let band_items = BAND * div_ceil(args.out.cols, TILE_OUTPUTS);
    let band_top = own_item(me) / band_items * BAND;
    let band_height = min(BAND, tiles_down - band_top);
    let in_band = own_item(me) % band_items;
    return Tile((band_top + in_band % band_height) * TILE_ROWS, in_band / band_height * TILE_OUTPUTS);
}

// The row of weights that `half` of a tile has at the place where its first half has `output`.
fn weight_row(output: u32, half: u32) -> u32 {
#if GATED
    return output + half * args.up_rows;
#else
    return output + half * HALF_COLS;
#end
}

#if CONV
#include windows
#else
#if OF_F32
#input x
#end
#if OF_F16
#input x: f16
#end
#if OF_INT8
#input x: u32
#end

// What is worked out once for a token that is read at every step.
alias Origin = u32;

fn origin_of(token: u32) -> Origin {
    return token;
}

fn left_at(origin: Origin, step_start: u32, in_step: u32) -> Cell {
    return x_at(origin, step_start + in_step);
}

fn out_row(token: u32) -> u32 {
    return token;
}
#end

#if OF_F32
fn unscaled(token: u32, row: u32, sums: vec4f) -> vec4f {
    return sums;
}
#else
#input row_scales
#if CONV
#else
#read token_scales: array<f32>

fn token_scale(token: u32) -> f32 {
    return token_scales[token];
}
#end

fn unscaled(token: u32, row: u32, sums: vec4f) -> vec4f {
    return sums * row_scales_at(0u, row) * token_scale(token);
}
#end

// Takes the sums of four outputs from `output` on, and those at the same place in the tile's second half.
fn finish_halves(token: u32, output: u32, first: vec4f, second: vec4f) {
    if token >= args.tokens {
        return;
    }
    let first_sums = unscaled(token, output, first);
    let second_sums = unscaled(token, weight_row(output, 1u), second);
#if GATED
    finish_gated(out_row(token), output, first_sums, second_sums);
#else
    finish(out_row(token), output, first_sums);
    finish(out_row(token), output + HALF_COLS, second_sums);
#end
}
