// `x · weightsᵀ` in scaled F16 on cooperative matrices. An item is a tile.
//
// Each step brings 32 values of every row of both operands into workgroup memory, while the next step's are already on
// their way to registers. A subgroup keeps the sums of a *patch*: PATCH_ROWS tokens by 16 outputs in each half of the tile.

#include tiles
#include fragments

#const PATCHES_ACROSS = TILE_COLS / 32
#const PATCHES = TILE_ROWS / PATCH_ROWS * PATCHES_ACROSS
#const THREADS = PATCHES * LARGEST_SUBGROUP
#const STEP = 32
#const STEP_CELLS = STEP / 4
#const ROW_FRAGMENTS = PATCH_ROWS / SIDE
#const HALF_FRAGMENTS = 16 / SIDE
// The rows that the workgroup loads at once, and how often it must.
#const LOADED_ROWS = THREADS / STEP_CELLS
#const LEFT_LOADS = TILE_ROWS / LOADED_ROWS
#const RIGHT_LOADS = TILE_COLS / LOADED_ROWS
#const FRAGMENT_CELLS = SIDE * SIDE / 4
#const SPILLED_LOADS = FRAGMENT_CELLS div_ceil LARGEST_SUBGROUP

// The left operand's rows, then the right one's. The padding puts neighbouring rows in different banks.
const PITCH = STEP + 8u;
var<workgroup> operands: array<f16, (TILE_ROWS + TILE_COLS) * PITCH>;
// One fragment of each patch, since only workgroup memory shows which sum is which.
var<workgroup> spilled: array<f32, PATCHES * SIDE * SIDE>;

fn stage(row: u32, cell: u32, values: Cell) {
    #for i in 4
        operands[row * PITCH + 4u * cell + i] = values[i];
    #end
}

fn spilled_cell(cell: u32) -> vec4f {
    // Threads past the last cell read it again, and use nothing.
    let at = 4u * min(cell, PATCHES * FRAGMENT_CELLS - 1u);
    return vec4f(spilled[at], spilled[at + 1u], spilled[at + 2u], spilled[at + 3u]);
}

fn right_at(tile: Tile, row: u32, col: u32) -> Cell {
    return weights_at(weight_row(tile.first_output + row % HALF_COLS, row / HALF_COLS), col);
}

// A patch's first token and first output, within the tile.
fn patch_corner(number: u32) -> Tile {
    return Tile(number / PATCHES_ACROSS * PATCH_ROWS, number % PATCHES_ACROSS * 16u);
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let tile = own_tile(me);
    let has_patch = me.subgroup < PATCHES;
    let corner = patch_corner(me.subgroup);
    let loaded_row = me.thread / STEP_CELLS;
    let loaded_cell = me.thread % STEP_CELLS;

    var origins: array<Origin, LEFT_LOADS>;
    var next_left: array<Cell, LEFT_LOADS>;
    var next_right: array<Cell, RIGHT_LOADS>;
    #for i in LEFT_LOADS
        origins[i] = origin_of(tile.first_token + i * LOADED_ROWS + loaded_row);
        next_left[i] = left_at(origins[i], 0u, 4u * loaded_cell);
    #end
    #for i in RIGHT_LOADS
        next_right[i] = right_at(tile, i * LOADED_ROWS + loaded_row, 4u * loaded_cell);
    #end

    var sums: array<array<array<Sums, HALF_FRAGMENTS>, 2>, ROW_FRAGMENTS>;
    for (var start = 0u; start < args.weights.cols; start += STEP) {
        #for i in LEFT_LOADS
            stage(i * LOADED_ROWS + loaded_row, loaded_cell, next_left[i]);
        #end
        #for i in RIGHT_LOADS
            stage(TILE_ROWS + i * LOADED_ROWS + loaded_row, loaded_cell, next_right[i]);
        #end
        workgroupBarrier();

        #for i in LEFT_LOADS
            next_left[i] = left_at(origins[i], start + STEP, 4u * loaded_cell);
        #end
        #for i in RIGHT_LOADS
            next_right[i] = right_at(tile, i * LOADED_ROWS + loaded_row, start + STEP + 4u * loaded_cell);
        #end

        for (var k = 0u; has_patch && k < STEP; k += SIDE) {
            var rows: array<Left, ROW_FRAGMENTS>;
            #for i in ROW_FRAGMENTS
                rows[i] = coopLoadT<Left>(&operands[(corner.first_token + i * SIDE) * PITCH + k], PITCH);
            #end
            #for half in 2
                #for j in HALF_FRAGMENTS
                    let weight_row = TILE_ROWS + half * HALF_COLS + corner.first_output + j * SIDE;
                    let columns = coopLoad<Right>(&operands[weight_row * PITCH + k], PITCH);
                    #for i in ROW_FRAGMENTS
                        sums[i][half][j] = coopMultiplyAdd(rows[i], columns, sums[i][half][j]);
                    #end
                #end
            #end
        }
        workgroupBarrier();
    }

    // Picking each fragment's registers keeps the epilogue's code to one copy.
    for (var fragment = 0u; fragment < ROW_FRAGMENTS * HALF_FRAGMENTS; fragment++) {
        var halves: array<array<vec4f, SPILLED_LOADS>, 2>;
        #for half in 2
            var picked = sums[0][half][0];
            #for i in ROW_FRAGMENTS
                #for j in HALF_FRAGMENTS
                    if fragment == i * HALF_FRAGMENTS + j {
                        picked = sums[i][half][j];
                    }
                #end
            #end
            if has_patch {
                coopStoreT(picked, &spilled[me.subgroup * SIDE * SIDE], SIDE);
            }
            workgroupBarrier();
            #for load in SPILLED_LOADS
                halves[half][load] = spilled_cell(load * THREADS + me.thread);
            #end
            workgroupBarrier();
        #end
        #for load in SPILLED_LOADS
            let cell = load * THREADS + me.thread;
            if cell < PATCHES * FRAGMENT_CELLS {
                let own = patch_corner(cell / FRAGMENT_CELLS);
                let in_fragment = cell % FRAGMENT_CELLS * 4u;
                let token = own.first_token + fragment / HALF_FRAGMENTS * SIDE + in_fragment / SIDE;
                let output = own.first_output + fragment % HALF_FRAGMENTS * SIDE + in_fragment % SIDE;
                finish_halves(tile.first_token + token, tile.first_output + output, halves[0][load], halves[1][load]);
            }
        #end
    }
}
