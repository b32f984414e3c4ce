// Some rows of a packed part, with the scales and tables that lie apart from its codes (see `src/gpu/layout.rs`).

#include formats

#argument first_row: u32
#argument cols: u32
#argument pitch: u32
#argument scales_per_row: u32
#argument scale_width: u32
#argument high_first: u32
// Offsets in bytes, which are 0 for what the part does not have.
#argument scales_at: u32
#argument levels_at: u32
#argument scale_levels_at: u32
#argument column_factors_at: u32

fn row_start(row: u32) -> u32 {
    return (args.first_row + row) * args.pitch;
}

// What the codes stand for, before any rotation or scale.
fn levels_at(row: u32, col: u32) -> vec4f {
    if col >= args.cols {
        return vec4f();
    }
    return levels(row_start(row), col);
}

fn scale_at(row: u32, col: u32) -> f32 {
    if args.scales_at == 0u {
        return 1.0;
    }
    let index = (args.first_row + row) * args.scales_per_row + col / args.scale_width;
    if args.scale_levels_at == 0u {
        return float_at(args.scales_at + 4u * index);
    }
    return float_at(args.scale_levels_at + 4u * byte_at(args.scales_at + index));
}

fn scaled(row: u32, col: u32, levels: vec4f) -> vec4f {
    if col >= args.cols {
        return vec4f();
    }
    var weights = levels;
    if args.column_factors_at != 0u {
        weights *= floats_at(args.column_factors_at + 4u * col);
    }
    return weights * scale_at(row, col);
}

// Of a part that is not rotated.
fn weights_at(row: u32, col: u32) -> vec4f {
    return scaled(row, col, levels_at(row, col));
}
