// Flash attention in F32, for any head, with a causal mask and a bias.
//
// Each step takes 64 keys, and is two small GEMMs with the online softmax between them. A *team* of eight threads shares
// THREAD_ROWS queries. Each of them has eight of the step's keys, and an eighth of the output's channels. A head that is
// wider than SLICE takes several items, each of which computes the scores.

#include heads

#input bias
#argument causal: u32

#const KEYS = 64
#const MEMBERS = 8
#const TEAMS = QUERIES / THREAD_ROWS
#const THREADS = TEAMS * MEMBERS
// The cells of a head that go through workgroup memory at once, on the way to the scores.
#const CHUNK_CELLS = 4
#const CHUNK_LOADS = KEYS * CHUNK_CELLS / THREADS
#const SLICE_CELLS = SLICE / 4
#const THREAD_CELLS = SLICE_CELLS / MEMBERS
// The keys whose values go through it at once.
#const VALUE_KEYS = 16
#const VALUE_LOADS = VALUE_KEYS * SLICE_CELLS / THREADS
const_assert QUERIES == KEYS;

// Either a chunk of the queries and one of the keys, as [cell][row], or some values, as [key][cell].
const PITCH = KEYS + 2u;
const STAGED_KEYS = CHUNK_CELLS * PITCH;
var<workgroup> staged: array<vec4f, 2u * STAGED_KEYS>;
const_assert VALUE_KEYS * SLICE_CELLS <= 2u * STAGED_KEYS;
// The softmax's weights, as [query][four keys].
const WEIGHTS_PITCH = KEYS / 4u + 1u;
var<workgroup> weights: array<vec4f, QUERIES * WEIGHTS_PITCH>;

#if SHUFFLES
fn team_max(thread: u32, own: f32) -> f32 {
    let of_two = max(own, subgroupShuffleXor(own, 1u));
    let of_four = max(of_two, subgroupShuffleXor(of_two, 2u));
    return max(of_four, subgroupShuffleXor(of_four, 4u));
}

fn team_sum(thread: u32, own: f32) -> f32 {
    let of_two = own + subgroupShuffleXor(own, 1u);
    let of_four = of_two + subgroupShuffleXor(of_two, 2u);
    return of_four + subgroupShuffleXor(of_four, 4u);
}
#else
var<workgroup> exchanged: array<f32, THREADS>;

fn of_team(thread: u32, own: f32) -> array<vec4f, 2> {
    workgroupBarrier();
    exchanged[thread] = own;
    workgroupBarrier();
    var all: array<vec4f, 2>;
    #for member in MEMBERS
        all[member / 4u][member % 4u] = exchanged[thread / MEMBERS * MEMBERS + member];
    #end
    return all;
}

fn team_max(thread: u32, own: f32) -> f32 {
    let all = of_team(thread, own);
    return max_of(max(all[0], all[1]));
}

fn team_sum(thread: u32, own: f32) -> f32 {
    let all = of_team(thread, own);
    return sum_of(all[0] + all[1]);
}
#end

// The first of the four keys that `member` has in `half` of a step.
fn own_keys(member: u32, half: u32) -> u32 {
    return (half * MEMBERS + member) * 4u;
}

// A thread's key `j` lies at `j * MEMBERS + member`, so that a team reads adjacent cells.
fn key_in_slot(slot: u32) -> u32 {
    let j = slot / MEMBERS;
    return own_keys(slot % MEMBERS, j / 4u) + j % 4u;
}

// The keys that `query` sees are the first so many.
fn visible_keys(query: u32) -> u32 {
    return select(args.keys, min(args.keys, query + 1u), args.causal == 1u);
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let block = own_block(me);
    let team = me.thread / MEMBERS;
    let member = me.thread % MEMBERS;

    var peaks: array<f32, THREAD_ROWS>;
    // Of this thread's keys alone, until the end.
    var totals: array<f32, THREAD_ROWS>;
    var results: array<array<vec4f, THREAD_CELLS>, THREAD_ROWS>;
    #for i in THREAD_ROWS
        peaks[i] = LOWEST;
    #end

    for (var first_key = 0u; first_key < visible_keys(block.first_query + QUERIES - 1u); first_key += KEYS) {
        // q · kᵀ
        var scores = array<array<vec4f, 2>, THREAD_ROWS>();
        for (var start = 0u; start < args.head_size; start += 4u * CHUNK_CELLS) {
            #for load in CHUNK_LOADS
                let row = (load * THREADS + me.thread) / CHUNK_CELLS;
                let cell = me.thread % CHUNK_CELLS;
                staged[cell * PITCH + row] = query_at(block, block.first_query + row, start + 4u * cell);
                staged[STAGED_KEYS + cell * PITCH + row] = key_at(block, first_key + key_in_slot(row), start + 4u * cell);
            #end
            workgroupBarrier();
            for (var cell = 0u; cell < CHUNK_CELLS; cell++) {
                var keys: array<vec4f, 8>;
                #for j in 8
                    keys[j] = staged[STAGED_KEYS + cell * PITCH + j * MEMBERS + member];
                #end
                #for i in THREAD_ROWS
                    let query = staged[cell * PITCH + i * TEAMS + team];
                    #for half in 2
                        let old = scores[i][half];
                        scores[i][half] = vec4f(
                            add_dot(old.x, query, keys[4u * half]),
                            add_dot(old.y, query, keys[4u * half + 1u]),
                            add_dot(old.z, query, keys[4u * half + 2u]),
                            add_dot(old.w, query, keys[4u * half + 3u]),
                        );
                    #end
                #end
            }
            workgroupBarrier();
        }

        // The softmax, relative to each query's peak so far.
        #for i in THREAD_ROWS
            let row = i * TEAMS + team;
            let query = block.first_query + row;
            var is_visible: array<vec4<bool>, 2>;
            #for half in 2
                let key = first_key + own_keys(member, half);
                is_visible[half] = are_within(key, visible_keys(query));
                let biased = scores[i][half] * args.scale + bias_at(block.head * args.queries + query, key);
                scores[i][half] = select(vec4f(LOWEST), biased, is_visible[half]);
            #end
            let peak = max(peaks[i], team_max(me.thread, max_of(max(scores[i][0], scores[i][1]))));
            let correction = exp(peaks[i] - peak);
            peaks[i] = peak;
            totals[i] *= correction;
            #for cell in THREAD_CELLS
                results[i][cell] *= correction;
            #end
            #for half in 2
                let own_weights = select(vec4f(), exp(scores[i][half] - peak), is_visible[half]);
                totals[i] += sum_of(own_weights);
                weights[row * WEIGHTS_PITCH + half * MEMBERS + member] = own_weights;
            #end
        #end

        // weights · v
        for (var start = 0u; start < min(KEYS, args.keys - first_key); start += VALUE_KEYS) {
            #for load in VALUE_LOADS
                let at = load * THREADS + me.thread;
                staged[at] = value_at(block, first_key + start + at / SLICE_CELLS, block.first_channel + at % SLICE_CELLS * 4u);
            #end
            workgroupBarrier();
            for (var key = 0u; key < VALUE_KEYS; key += 4u) {
                var four_weights: array<vec4f, THREAD_ROWS>;
                #for i in THREAD_ROWS
                    four_weights[i] = weights[(i * TEAMS + team) * WEIGHTS_PITCH + (start + key) / 4u];
                #end
                #for j in 4
                    #for cell in THREAD_CELLS
                        let values = staged[(key + j) * SLICE_CELLS + cell * MEMBERS + member];
                        #for i in THREAD_ROWS
                            results[i][cell] = fma(vec4f(four_weights[i][j]), values, results[i][cell]);
                        #end
                    #end
                #end
            }
            workgroupBarrier();
        }
    }

    #for i in THREAD_ROWS
        let inverse_total = 1.0 / team_sum(me.thread, totals[i]);
        #for cell in THREAD_CELLS
            let channel = block.first_channel + (cell * MEMBERS + member) * 4u;
            put_result(block, block.first_query + i * TEAMS + team, channel, results[i][cell] * inverse_total);
        #end
    #end
}
