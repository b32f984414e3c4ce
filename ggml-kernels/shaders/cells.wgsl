// The items of a kernel that takes each cell of a rectangle by itself: a thread a cell, row after row.

#const THREADS = 256

struct Place {
    row: u32,
    col: u32,
}

fn place_of(cell: u32, span: Span) -> Place {
    let cells_in_row = div_ceil(span.cols, 4u);
    return Place(cell / cells_in_row, cell % cells_in_row * 4u);
}

fn own_place(me: Invocation, span: Span) -> Place {
    return place_of(own_item(me) * THREADS + me.thread, span);
}
