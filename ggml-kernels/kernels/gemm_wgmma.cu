// GEMM and implicit-GEMM convolution for sm_90: persistent, warp-specialised, fed by TMA.
//
// One block stays on each multiprocessor and works through tiles. One thread issues all loads, running up to a ring
// ahead, into the next tile while the consumers finish the last. Two consumer warpgroups multiply. Each of their warps
// writes its own 16 rows through a small buffer, which TMA drains while the next tile's products run.
#include "epilogue.cuh"
#include "hopper.cuh"

constexpr int STAGES = 4, DEPTH = 128, STAGE_BYTES = 384 * DEPTH, CONSUMER_WARPS = 8;
// A piece of output is 16 rows of 64 BF16 values. Each warp has room for two.
constexpr int PIECE_BYTES = 16 * 128;
constexpr int PIECES_AT = STAGES * STAGE_BYTES, BARRIERS_AT = PIECES_AT + CONSUMER_WARPS * 2 * PIECE_BYTES;

struct Gemm {
    Window window;
    Raster raster;     // of clusters
    int patch_shift;   // a tile's rows are a patch of the grid, 2^patch_shift pixels wide
    int patches_across;
    int cluster;       // 2 if pairs of blocks with adjacent columns share their loads of x
    Epilogue epilogue;
};

// Where a tile lies: its patch's corner, and its first weight row.
struct Place { int x, y, position; };

template <int M, int N, class Use> INLINE void for_each_tile(const Gemm& g, Use use) {
    for (int index = blockIdx.x / g.cluster; index < g.raster.count(); index += gridDim.x / g.cluster) {
        const int2 tile = g.raster.tile(index);
        const int col_tile = tile.x * g.cluster + blockIdx.x % g.cluster;
        use(Place{tile.y % g.patches_across << g.patch_shift, tile.y / g.patches_across * (M >> g.patch_shift), col_tile * N});
    }
}

template <int M, int N> INLINE void produce(const Gemm& g, const TensorMap& x, const TensorMap& weights, u32 shared) {
    const Window& w = g.window;
    const int half = blockIdx.x % 2 * (M / 2);
    Ring<STAGES> ring(shared + BARRIERS_AT);
    for_each_tile<M, N>(g, [&](Place place) {
        int weight_at = 0;
        ROLLED for (int y = place.y - w.pad_y; y < place.y - w.pad_y + w.side; y++)
            ROLLED for (int across = place.x - w.pad_x; across < place.x - w.pad_x + w.side; across++)
                ROLLED for (int at = 0; at < w.tap_bytes; at += DEPTH, weight_at += DEPTH, ring.advance()) {
                    const u32 stage = shared + ring.stage * STAGE_BYTES;
                    const Barrier done = ring.fill(STAGE_BYTES);
                    if (g.cluster == 2) tma_load_pair(stage + half * DEPTH, x, at, across + half, y, done);
                    else tma_load(stage, x, at, across, y, done);
                    tma_load(stage + M * DEPTH, weights, weight_at, place.position, 0, done);
                }
    });
    // The other block of the cluster signals these barriers, so this one must outlive its last signal.
    ROLLED for (int i = 0; i < STAGES; i++, ring.advance()) ring.wait_empty();
}

// Writes a warp's 16 x (2 * COUNT) sums, whose first row is pixel (x, y). The two buffers at `pieces` take turns.
template <bool GATED, class Sum, int COUNT>
INLINE void write_rows(const Gemm& g, const TensorMap& out, const Sum (&sums)[COUNT], const float (&scales)[2], Place place, u32 pieces) {
    constexpr int GROUP = GATED ? 32 : 16;  // the sums behind 32 output columns
    const int lane = lane_id(), line = lane / 4, odd = line % 2;
    static_assert(COUNT / (2 * GROUP) % 2 == 0, "every call must end on the second buffer, for the next to start on the first");
    UNROLL for (int first = 0; first < COUNT; first += 2 * GROUP) {
        const u32 piece = pieces + first / (2 * GROUP) % 2 * PIECE_BYTES;
        uint4 packed[2][2];
        UNROLL for (int side = 0; side < 2; side++) {
            Eight rows[2];
            g.epilogue.finish<GATED>(rows, sums + first + side * GROUP, scales, place.position + 2 * (first + side * GROUP));
            packed[0][side] = pack(rows[0]), packed[1][side] = pack(rows[1]);
        }
        if (lane == 0) tma_store_wait<1>();
        __syncwarp();
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int turn = 0; turn < 2; turn++) {
                // Odd rows store their right side first, which keeps each quarter of the warp on distinct banks.
                const uint4 v = odd ? packed[half][1 - turn] : packed[half][turn];
                const u32 to = piece + (half * 8 + line) * 128 + (((turn ^ odd) * 4 + lane % 4) ^ line) * 16;
                asm volatile("st.shared.v4.b32 [%0], {%1,%2,%3,%4};" ::"r"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
            }
        fence_async_proxy();
        __syncwarp();
        if (lane == 0) tma_store(out, g.epilogue.column<GATED>(place.position + 2 * first), place.x, place.y, piece, g.epilogue.residual);
    }
}

template <int M, int N, class Sum> INLINE void consume(const Gemm& g, const TensorMap& out, u32 shared, int warp) {
    constexpr int BLOCKS = M / 128;  // of 64 rows, in each warpgroup
    const int group_row = warp / 4 * BLOCKS * 64, lane = lane_id();
    const int steps = g.window.side * g.window.side * g.window.tap_bytes / DEPTH;
    Ring<STAGES> ring(shared + BARRIERS_AT);
    const u32 pieces = shared + PIECES_AT + warp * 2 * PIECE_BYTES;
    const auto release = [&](int stage) {
        if (lane < g.cluster) ring.empty(stage).arrive_in(lane);
    };

    Sum sums[BLOCKS][N / 2] = {};
    for_each_tile<M, N>(g, [&](Place place) {
        const int row = group_row + warp % 4 * 16, token = place.x + row + lane / 4, tokens = g.window.grid_width;
        const float scales[2] = {g.epilogue.token_scale<Sum>(token, tokens), g.epilogue.token_scale<Sum>(token + 8, tokens)};
        int previous = 0;
        ROLLED for (int step = 0; step < steps; step++, ring.advance()) {
            const u32 stage = shared + ring.stage * STAGE_BYTES;
            const u64 x = describe(stage + group_row * DEPTH), weights = describe(stage + M * DEPTH);
            ring.wait_full();
            UNROLL for (int block = 0; block < BLOCKS; block++) pin(sums[block]);
            wgmma_fence();
            UNROLL for (int at = 0; at < DEPTH; at += 32)
                UNROLL for (int block = 0; block < BLOCKS; block++)
                    wgmma(sums[block], moved(x, block * 64 * DEPTH + at), moved(weights, at), step || at);
            wgmma_commit();
            // One step stays in flight, so the tensor cores never drain.
            wgmma_wait<1>();
            if (step) release(previous);
            previous = ring.stage;
        }
        g.epilogue.warm_up<N>(place.position);
        wgmma_wait<0>();
        release(previous);
        UNROLL for (int block = 0; block < BLOCKS; block++) {
            pin(sums[block]);
            const int first = row + block * 64;
            const Place own = {place.x + (first & (1 << g.patch_shift) - 1), place.y + (first >> g.patch_shift), place.position};
            if (N == 256 && g.epilogue.gated) write_rows<N == 256>(g, out, sums[block], scales, own, pieces);
            else write_rows<false>(g, out, sums[block], scales, own, pieces);
        }
    });
    if (lane == 0) tma_store_wait<0>();
}

template <int M, int N, class Sum>
INLINE void gemm(const Gemm& g, const TensorMap& x, const TensorMap& weights, const TensorMap& out) {
    static_assert((M + N) * DEPTH == STAGE_BYTES, "both tile shapes fill a stage");
    const u32 shared = shared_address(dynamic_shared);
    const int warp = warp_id();
    if (threadIdx.x == 0) {
        Ring<STAGES>(shared + BARRIERS_AT).init(CONSUMER_WARPS * g.cluster);
        fence_barrier_init();
        fence_async_proxy();
    }
    cluster_sync();
    if (warp >= CONSUMER_WARPS) {
        give_up_registers<40>();
        if (threadIdx.x == CONSUMER_WARPS * 32) produce<M, N>(g, x, weights, shared);
    } else {
        claim_registers<216>();
        consume<M, N, Sum>(g, out, shared, warp);
    }
}

// 384 threads of 160 registers leave room on the multiprocessor for a block that decodes the next matrix.
#define GEMM_KERNEL(name, M, N, Sum)                                                                         \
    KERNEL __maxnreg__(160) name(const __grid_constant__ Gemm g, TENSOR_MAP x, TENSOR_MAP weights, TENSOR_MAP out) { \
        gemm<M, N, Sum>(g, x, weights, out);                                                                 \
    }
GEMM_KERNEL(wide_bf16, 128, 256, float)
GEMM_KERNEL(wide_int8, 128, 256, int)
GEMM_KERNEL(tall_bf16, 256, 128, float)
