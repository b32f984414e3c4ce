// What both attention kernels share: their operands, which are equally long sequences one after another, and their items.

#input q
#input k
#input v
#output out
#argument queries: u32
#argument keys: u32
#argument head_size: u32
#argument scale: f32

const LOWEST = -3.4028234e38f;

// An item: QUERIES queries of one head, and SLICE of that head's output channels.
struct Block {
    sequence: u32,
    head: u32,
    key_head: u32,
    first_query: u32,
    first_channel: u32,
}

// Neighbouring items share their keys and values in the cache.
fn own_block(me: Invocation) -> Block {
    let query_blocks = div_ceil(args.queries, QUERIES);
    let slices = div_ceil(args.head_size, SLICE);
    let heads = args.q.cols / args.head_size;
    let slice_index = own_item(me) / query_blocks;
    let head_index = slice_index / slices;
    let head = head_index % heads;
    return Block(
        head_index / heads,
        head,
        head / (args.q.cols / args.k.cols),
        own_item(me) % query_blocks * QUERIES,
        slice_index % slices * SLICE,
    );
}

// These give zeros past the end of the sequence or of the head.

fn query_at(block: Block, query: u32, channel: u32) -> vec4f {
    if query >= args.queries || channel >= args.head_size {
        return vec4f();
    }
    return q_at(block.sequence * args.queries + query, block.head * args.head_size + channel);
}

fn key_at(block: Block, key: u32, channel: u32) -> vec4f {
    if key >= args.keys || channel >= args.head_size {
        return vec4f();
    }
    return k_at(block.sequence * args.keys + key, block.key_head * args.head_size + channel);
}

fn value_at(block: Block, key: u32, channel: u32) -> vec4f {
    if key >= args.keys || channel >= args.head_size {
        return vec4f();
    }
    return v_at(block.sequence * args.keys + key, block.key_head * args.head_size + channel);
}

fn put_result(block: Block, query: u32, channel: u32, result: vec4f) {
    if query < args.queries && channel < args.head_size {
        out_put(block.sequence * args.queries + query, block.head * args.head_size + channel, result);
    }
}
