// Unmasked flash attention on cooperative matrices, for heads of up to SLICE. q, k and v are each scaled into F16 on their
// way to workgroup memory. A subgroup has SIDE queries, and each step takes 32 keys.
//
// A fragment's rows cannot be scaled one by one without a trip through workgroup memory. So a query's weights stay relative
// to an old peak until a score passes that by HEADROOM, which is rare after the first step.

#include heads
#include fragments

// Of q, of k and of v.
#read absmax: array<u32>

#const PATCHES = QUERIES / SIDE
#const THREADS = PATCHES * LARGEST_SUBGROUP
#const KEYS = 32
// In the softmax, this many threads share a query, and each weighs some of a step's keys.
#const SHARERS = THREADS / QUERIES
#const SHARED_KEYS = KEYS / SHARERS
#const SLICE_CELLS = SLICE / 4
#const KEY_FRAGMENTS = KEYS / SIDE
#const HEAD_FRAGMENTS = SLICE / SIDE
// The results pass through `floats` in this many rounds, of as many channels as a step has keys.
#const ROUNDS = SLICE / KEYS

// Weights are then at most e^5 · 2^7, which F16 holds, and are normal numbers down to 2^-21 of the peak's.
const HEADROOM = 5.0;
const WEIGHT_SCALE = 128.0;

// At first the queries. Then a step's keys, and its values after them.
const PITCH = SLICE + 8u;
var<workgroup> rows: array<f16, QUERIES * PITCH>;
const_assert QUERIES == 2u * KEYS;
// These two are [key or channel][query], so that neighbouring threads take neighbouring queries.
const FLOATS_PITCH = QUERIES + 4u;
var<workgroup> floats: array<f32, KEYS * FLOATS_PITCH>;
const WEIGHTS_PITCH = QUERIES + 8u;
var<workgroup> weights: array<f16, KEYS * WEIGHTS_PITCH>;

var<workgroup> corrections: array<f32, QUERIES>;
// The first key of the last step in which a peak moved.
var<workgroup> moved_at: atomic<u32>;

fn stage(row: u32, cell: u32, values: vec4f, operand: u32) {
    let scaled = vec4<f16>(values * inverse_power(f16_scale(absmax[operand])));
    #for i in 4
        rows[row * PITCH + 4u * cell + i] = scaled[i];
    #end
}

fn stage_keys_and_values(block: Block, thread: u32, first_key: u32) {
    for (var at = thread; at < KEYS * SLICE_CELLS; at += THREADS) {
        let key = at / SLICE_CELLS;
        let cell = at % SLICE_CELLS;
        stage(key, cell, key_at(block, first_key + key, 4u * cell), 1u);
        stage(KEYS + key, cell, value_at(block, first_key + key, 4u * cell), 2u);
    }
}

// Of this thread's query. The total is of its own keys alone.
var<private> peak: f32;
var<private> total: f32;

// Turns a query's products with one step's keys into weights. Each thread that shares the query finds the same peak.
fn softmax_step(thread: u32, first_key: u32) {
    let query = thread % QUERIES;
    let keys = min(KEYS, args.keys - first_key);
    let factor = f16_scale(absmax[0]) * f16_scale(absmax[1]) * args.scale;
    var highest = LOWEST;
    for (var key = 0u; key < KEYS; key++) {
        highest = max(highest, select(LOWEST, floats[key * FLOATS_PITCH + query] * factor, key < keys));
    }

    var correction = 1.0;
    if first_key == 0u {
        peak = highest;
    } else if highest > peak + HEADROOM {
        correction = exp(peak - highest);
        peak = highest;
        atomicStore(&moved_at, first_key);
    }
    if thread < QUERIES {
        corrections[query] = correction;
    }
    total *= correction;

    for (var i = 0u; i < SHARED_KEYS; i++) {
        let key = thread / QUERIES * SHARED_KEYS + i;
        let score = floats[key * FLOATS_PITCH + query] * factor;
        let weight = f16(select(0.0, exp(score - peak) * WEIGHT_SCALE, key < keys));
        weights[key * WEIGHTS_PITCH + query] = weight;
        total += f32(weight);
    }
}

// Makes the last correction the one that divides by each query's total, and undoes the values' scale.
fn finish_softmax(thread: u32) {
    floats[thread] = total;
    workgroupBarrier();
    if thread < QUERIES {
        var sum = 0.0;
        for (var sharer = 0u; sharer < SHARERS; sharer++) {
            sum += floats[sharer * QUERIES + thread];
        }
        corrections[thread] = f16_scale(absmax[2]) / sum;
    }
    workgroupBarrier();
}

fn correct_results(thread: u32) {
    for (var at = thread; at < KEYS * QUERIES; at += THREADS) {
        floats[at / QUERIES * FLOATS_PITCH + at % QUERIES] *= corrections[at % QUERIES];
    }
}

fn write_results(block: Block, thread: u32, first_channel: u32) {
    for (var at = 4u * thread; at < QUERIES * KEYS; at += 4u * THREADS) {
        let query = at / KEYS;
        let channel = at % KEYS;
        var sums: vec4f;
        #for i in 4
            sums[i] = floats[(channel + i) * FLOATS_PITCH + query];
        #end
        put_result(block, block.first_query + query, first_channel + channel, sums * corrections[query]);
    }
}

@compute @workgroup_size(THREADS)
fn main(me: Invocation) {
    let block = own_block(me);
    let has_patch = me.subgroup < PATCHES;
    let first_row = me.subgroup * SIDE;

    if me.thread == 0u {
        atomicStore(&moved_at, 0xffffffffu);
    }
    for (var at = me.thread; at < QUERIES * SLICE_CELLS; at += THREADS) {
        let row = at / SLICE_CELLS;
        let cell = at % SLICE_CELLS;
        stage(row, cell, query_at(block, block.first_query + row, 4u * cell), 0u);
    }
    workgroupBarrier();
    var queries: array<Left, HEAD_FRAGMENTS>;
    if has_patch {
        #for k in HEAD_FRAGMENTS
            queries[k] = coopLoadT<Left>(&rows[first_row * PITCH + k * SIDE], PITCH);
        #end
    }
    workgroupBarrier();

    var no_sums: Sums;
    var results: array<Sums, HEAD_FRAGMENTS>;
    // One more round after the last keys writes the results, so that the code which spills them is there only once.
    for (var first_key = 0u; first_key < args.keys + KEYS; first_key += KEYS) {
        let is_the_end = first_key >= args.keys;
        if is_the_end {
            finish_softmax(me.thread);
        } else {
            stage_keys_and_values(block, me.thread, first_key);
            workgroupBarrier();

            // q · kᵀ
            for (var key = 0u; has_patch && key < KEYS; key += SIDE) {
                var scores = no_sums;
                #for k in HEAD_FRAGMENTS
                    scores = coopMultiplyAdd(queries[k], coopLoad<Right>(&rows[key * PITCH + k * SIDE], PITCH), scores);
                #end
                coopStore(scores, &floats[key * FLOATS_PITCH + first_row], FLOATS_PITCH);
            }
            workgroupBarrier();

            softmax_step(me.thread, first_key);
            workgroupBarrier();
        }

        // The results pass through workgroup memory to be written, or to follow the peaks that moved.
        let are_spilled = is_the_end || atomicLoad(&moved_at) == first_key;
        for (var round = 0u; are_spilled && round < ROUNDS; round++) {
            #for j in KEY_FRAGMENTS
                var picked = results[j];
                #for each in ROUNDS
                    if round == each {
                        picked = results[each * KEY_FRAGMENTS + j];
                    }
                #end
                if has_patch {
                    coopStore(picked, &floats[j * SIDE * FLOATS_PITCH + first_row], FLOATS_PITCH);
                }
            #end
            workgroupBarrier();
            if is_the_end {
                write_results(block, me.thread, round * KEYS);
            } else {
                correct_results(me.thread);
            }
            workgroupBarrier();
            #for j in KEY_FRAGMENTS
                if has_patch {
                    let corrected = coopLoad<Sums>(&floats[j * SIDE * FLOATS_PITCH + first_row], FLOATS_PITCH);
                    #for each in ROUNDS
                        if round == each {
                            results[each * KEY_FRAGMENTS + j] = corrected;
                        }
                    #end
                }
            #end
            workgroupBarrier();
        }

        // weights · v
        for (var key = 0u; has_patch && !is_the_end && key < KEYS; key += SIDE) {
            let own_weights = coopLoad<Left>(&weights[key * WEIGHTS_PITCH + first_row], WEIGHTS_PITCH);
            #for j in HEAD_FRAGMENTS
                let values = coopLoadT<Right>(&rows[(KEYS + key) * PITCH + j * SIDE], PITCH);
                results[j] = coopMultiplyAdd(own_weights, values, results[j]);
            #end
        }
        workgroupBarrier();
    }
}
