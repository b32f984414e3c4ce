// What `#input NAME` and `#output NAME` stand for. Kernels move *cells* of four values, which start at a column that is
// a multiple of four. Outside the rectangle, reading gives zeros and writing does nothing.

#if IS_UNALIGNED
BUFFER NAME_values: array<SCALAR>;

fn NAME_at(row: u32, col: u32) -> vec4<SCALAR> {
    let span = args.NAME;
    var cell = vec4<SCALAR>();
    #for i in 4
        if row < span.rows && col + i < span.cols {
            cell[i] = NAME_values[span.offset + row * span.stride + col + i];
        }
    #end
    return cell;
}

#if IS_OUTPUT
fn NAME_put(row: u32, col: u32, cell: vec4<SCALAR>) {
    let span = args.NAME;
    #for i in 4
        if row < span.rows && col + i < span.cols {
            NAME_values[span.offset + row * span.stride + col + i] = cell[i];
        }
    #end
}
#end

#else
BUFFER NAME_cells: array<vec4<SCALAR>>;

fn NAME_at(row: u32, col: u32) -> vec4<SCALAR> {
    let span = args.NAME;
    if row >= span.rows || col >= span.cols {
        return vec4<SCALAR>();
    }
    return NAME_cells[(span.offset + row * span.stride + col) >> 2u];
}

#if IS_OUTPUT
fn NAME_put(row: u32, col: u32, cell: vec4<SCALAR>) {
    let span = args.NAME;
    if row < span.rows && col < span.cols {
        NAME_cells[(span.offset + row * span.stride + col) >> 2u] = cell;
    }
}
#end
#end
