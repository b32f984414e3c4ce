// `x · weightsᵀ` in F32, or in int8 by packed dot products. An item is a tile.
//
// Each step brings four cells of every row of both operands into workgroup memory, while the next step's are already on
// their way to registers. A thread keeps THREAD_ROWS × 8 sums: four adjacent outputs in each half of the tile.

#include tiles

#const STEP_CELLS = 4
// A *team* of MEMBERS threads shares its tokens, and covers the tile's width.
#const MEMBERS = TILE_COLS / 8
#const TEAMS = TILE_ROWS / THREAD_ROWS
#const THREADS = TEAMS * MEMBERS
// The rows that the workgroup loads at once, and how often it must.
#const LOADED_ROWS = THREADS / STEP_CELLS
#const LEFT_LOADS = TILE_ROWS / LOADED_ROWS
#const RIGHT_LOADS = TILE_COLS / LOADED_ROWS

// Both are [cell of the step][row]. The padding puts a row's cells in different banks.
const LEFT_PITCH = TILE_ROWS + 2u;
const RIGHT_PITCH = TILE_COLS + 2u;
var<workgroup> left_tile: array<Cell, STEP_CELLS * LEFT_PITCH>;
var<workgroup> right_tile: array<Cell, STEP_CELLS * RIGHT_PITCH>;

#if OF_INT8
alias Sums = vec4i;

fn add_product(sum: i32, a: Cell, b: Cell) -> i32 {
    return dot4I8Packed(a.w, b.w) + (dot4I8Packed(a.z, b.z) + (dot4I8Packed(a.y, b.y) + (dot4I8Packed(a.x, b.x) + sum)));
}
#else
alias Sums = vec4f;

fn add_product(sum: f32, a: Cell, b: Cell) -> f32 {
    return add_dot(sum, a, b);
}
#end

// A thread's column `j` lies at `j * MEMBERS + member`, so that a team reads adjacent cells.
fn weight_row_in_slot(tile: Tile, slot: u32) -> u32 {
    let j = slot / MEMBERS;
    return weight_row(tile.first_output + slot % MEMBERS * 4u + j % 4u, j / 4u);
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let tile = own_tile(me);
    let team = me.thread / MEMBERS;
    let member = me.thread % MEMBERS;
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
        next_right[i] = weights_at(weight_row_in_slot(tile, i * LOADED_ROWS + loaded_row), 4u * loaded_cell);
    #end

    var sums: array<array<Sums, 2>, THREAD_ROWS>;
    for (var start = 0u; start < args.weights.cols; start += 4u * STEP_CELLS) {
        #for i in LEFT_LOADS
            left_tile[loaded_cell * LEFT_PITCH + i * LOADED_ROWS + loaded_row] = next_left[i];
        #end
        #for i in RIGHT_LOADS
            right_tile[loaded_cell * RIGHT_PITCH + i * LOADED_ROWS + loaded_row] = next_right[i];
        #end
        workgroupBarrier();

        let next = start + 4u * STEP_CELLS;
        #for i in LEFT_LOADS
            next_left[i] = left_at(origins[i], next, 4u * loaded_cell);
        #end
        #for i in RIGHT_LOADS
            next_right[i] = weights_at(weight_row_in_slot(tile, i * LOADED_ROWS + loaded_row), next + 4u * loaded_cell);
        #end

        for (var cell = 0u; cell < STEP_CELLS; cell++) {
            var columns: array<Cell, 8>;
            #for j in 8
                columns[j] = right_tile[cell * RIGHT_PITCH + j * MEMBERS + member];
            #end
            #for i in THREAD_ROWS
                let row = left_tile[cell * LEFT_PITCH + i * TEAMS + team];
                #for half in 2
                    let old = sums[i][half];
                    sums[i][half] = Sums(
                        add_product(old.x, row, columns[4u * half]),
                        add_product(old.y, row, columns[4u * half + 1u]),
                        add_product(old.z, row, columns[4u * half + 2u]),
                        add_product(old.w, row, columns[4u * half + 3u]),
                    );
                #end
            #end
        }
        workgroupBarrier();
    }

    // Picking each row's registers keeps the epilogue's code to one copy.
    for (var row = 0u; row < THREAD_ROWS; row++) {
        var halves = sums[0];
        #for i in THREAD_ROWS
            if row == i {
                halves = sums[i];
            }
        #end
        let token = tile.first_token + row * TEAMS + team;
        finish_halves(token, tile.first_output + 4u * member, vec4f(halves[0]), vec4f(halves[1]));
    }
}
