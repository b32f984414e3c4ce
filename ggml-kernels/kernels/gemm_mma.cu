// GEMM and implicit-GEMM convolution with mma.sync, for every GPU from sm_80 on, in at most 99 KB of shared memory.
//
// A warp owns 64 x 64 outputs. Operands flow from global memory through a ring of stages in shared memory (cp.async),
// and from there through two sets of registers (ldmatrix), so the tensor cores wait for neither. Depth is counted in
// bytes, which makes BF16 and int8 the same code.
#include "ampere.cuh"
#include "epilogue.cuh"

struct Gemm {
    const u8 *x, *weights;
    u16* out;
    i64 x_pitch;                     // in bytes
    i64 out_stride, out_line_stride;  // from one pixel of the grid to the next, and from one line to the next
    int x_bytes;                      // of a row of x: a multiple of 16
    int weight_rows;
    Window window;
    Raster raster;
    Epilogue epilogue;
};

template <int WARPS_M, int WARPS_N, int DEPTH_BYTES, int STAGE_COUNT> struct Tiling {
    static constexpr int M = WARPS_M * 64, N = WARPS_N * 64, DEPTH = DEPTH_BYTES, STAGES = STAGE_COUNT;
    static constexpr int THREADS = WARPS_M * WARPS_N * 32, WARP_COLS = WARPS_N;
    static constexpr int STAGE_BYTES = (M + N) * DEPTH, SLICES = DEPTH / 32;
    // Each round of copies moves 16 bytes a thread, and so this many rows.
    static constexpr int ROUND = THREADS * 16 / DEPTH;
    typedef Swizzled<DEPTH> Layout;
    static_assert(STAGES * STAGE_BYTES <= 99 * 1024, "sm_86, sm_89 and sm_120 have no more shared memory");
    static_assert(M / ROUND % SLICES == 0 && N / ROUND % SLICES == 0 && ROUND % 8 == 0, "copies must divide evenly");
};

// One thread's share of the copies into each stage. Rows past an edge repeat the last row; their sums are dropped.
template <class T, bool CONV> struct Fetcher {
    static constexpr int X_ROUNDS = T::M / T::ROUND, W_ROUNDS = T::N / T::ROUND;
    const Gemm& g;
    const u8 *x, *weights;
    u32 x_rows[X_ROUNDS];  // a Linear's offsets from `x`, or a convolution's (y, x) in 16 bits each
    u32 weight_rows[W_ROUNDS];
    u32 destination;
    int at, tap_y = 0, tap_x = 0;

    INLINE Fetcher(const Gemm& g, int first_row, int first_col) : g(g) {
        const Window& w = g.window;
        const int row = threadIdx.x / T::Layout::CHUNKS, chunk = threadIdx.x % T::Layout::CHUNKS;
        const int pitch = w.side * w.side * w.tap_bytes;
        at = chunk * 16;
        destination = T::Layout::offset(row, chunk);
        x = CONV ? g.x : g.x + first_row * g.x_pitch;
        weights = g.weights + (i64)first_col * pitch + at;
        UNROLL for (int i = 0; i < X_ROUNDS; i++) {
            const int pixel = min(first_row + row + i * T::ROUND, w.grid_height * w.grid_width - 1);
            x_rows[i] = CONV ? pixel / w.grid_width * w.stride << 16 | pixel % w.grid_width * w.stride : (pixel - first_row) * g.x_pitch;
        }
        UNROLL for (int i = 0; i < W_ROUNDS; i++) weight_rows[i] = min(row + i * T::ROUND, g.weight_rows - 1 - first_col) * pitch;
    }

    // Issues one slice's share of a stage, so that copies are spread among the mma instructions.
    INLINE void fetch(u32 stage, int slice) const {
        const Window& w = g.window;
        UNROLL for (int j = 0; j < X_ROUNDS / T::SLICES; j++) {
            const int i = slice * X_ROUNDS / T::SLICES + j;
            bool inside = at < g.x_bytes;
            const u8* from;
            if (CONV) {
                const u32 y = (x_rows[i] >> 16) + tap_y - w.pad_y, across = (x_rows[i] & 0xffff) + tap_x - w.pad_x;
                inside = inside && y < w.height && across < w.width;
                from = x + (inside ? (u64)(y * w.width + across) * (u32)g.x_pitch + at : 0);
            } else {
                from = x + (inside ? at : 0) + x_rows[i];
            }
            copy_async(stage + destination + i * T::ROUND * T::DEPTH, from, inside);
        }
        UNROLL for (int j = 0; j < W_ROUNDS / T::SLICES; j++) {
            const int i = slice * W_ROUNDS / T::SLICES + j;
            copy_async(stage + destination + (T::M + i * T::ROUND) * T::DEPTH, weights + weight_rows[i]);
        }
    }

    INLINE void advance() {
        weights += T::DEPTH;
        at += T::DEPTH;
        if (CONV && at >= g.window.tap_bytes) {
            at -= g.window.tap_bytes;
            if (++tap_x == g.window.side) tap_x = 0, tap_y++;
        }
    }
};

// A warp's operands for 32 bytes of depth.
struct Fragments {
    u32 x[4][4], weights[4][4];

    template <class Layout> INLINE void load(u32 stage, u32 x_lane, u32 weight_lane, int slice) {
        UNROLL for (int i = 0; i < 4; i++) load_matrices(x[i], stage + Layout::moved(x_lane, i, slice));
        UNROLL for (int i = 0; i < 4; i++) load_matrices(weights[i], stage + Layout::moved(weight_lane, i, slice));
    }

    template <class Sum> INLINE void multiply(Sum (&sums)[4][32]) const {
        UNROLL for (int m = 0; m < 4; m++)
            UNROLL for (int j = 0; j < 8; j++) {
                // Back and forth, so that consecutive instructions always share an operand.
                const int n = m % 2 ? 7 - j : j;
                mma(sums[m] + n * 4, x[m], weights[n / 2][n % 2 * 2], weights[n / 2][n % 2 * 2 + 1]);
            }
    }
};

template <bool GATED, bool CONV, class Sum>
INLINE void write_tile(const Gemm& g, const Sum (&sums)[4][32], int first_row, int position) {
    constexpr int GROUPS = GATED ? 1 : 2;
    const Epilogue& e = g.epilogue;
    const int width = g.window.grid_width, pixels = g.window.grid_height * width, col = e.column<GATED>(position);
    UNROLL for (int m = 0; m < 4; m++) {
        const int upper = first_row + m * 16 + lane_id() / 4;
        const float scales[2] = {e.token_scale<Sum>(upper, pixels), e.token_scale<Sum>(upper + 8, pixels)};
        const auto inside = [&](int half, int group) { return upper + half * 8 < pixels && col + group * 32 < e.cols; };
        // The residuals are loaded together, because no load can pass the store before it.
        uint4 *to[2], old[2][GROUPS] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            const int pixel = upper + half * 8;
            const i64 offset = CONV ? pixel / width * g.out_line_stride + pixel % width * g.out_stride : pixel * g.out_stride;
            to[half] = (uint4*)(g.out + offset + col);
            UNROLL for (int group = 0; group < GROUPS; group++)
                if (e.residual && inside(half, group)) old[half][group] = to[half][group * 4];
        }
        UNROLL for (int group = 0; group < GROUPS; group++) {
            Eight rows[2];
            e.finish<GATED>(rows, sums[m] + group * 16, scales, position + group * 32);
            UNROLL for (int half = 0; half < 2; half++) {
                if (e.residual) EACH(i) rows[half][i] += unpack(old[half][group])[i];
                if (inside(half, group)) to[half][group * 4] = pack(rows[half]);
            }
        }
    }
}

template <class T, class Sum, bool CONV> INLINE void gemm(const Gemm& g) {
    typedef typename T::Layout Layout;
    const int2 tile = g.raster.tile(blockIdx.x);
    const int warp = warp_id(), warp_row = warp / T::WARP_COLS * 64, warp_col = warp % T::WARP_COLS * 64;
    const int steps = g.window.side * g.window.side * g.window.tap_bytes / T::DEPTH;
    const u32 ring = shared_address(dynamic_shared), ring_end = ring + T::STAGES * T::STAGE_BYTES;
    const u32 x_lane = warp_row * T::DEPTH + Layout::a_lane(), weight_lane = (T::M + warp_col) * T::DEPTH + Layout::b_lane();

    Fetcher<T, CONV> fetcher(g, tile.y * T::M, tile.x * T::N);
    ROLLED for (int step = 0; step < T::STAGES - 1; step++) {
        if (step < steps) UNROLL for (int slice = 0; slice < T::SLICES; slice++) fetcher.fetch(ring + step * T::STAGE_BYTES, slice);
        fetcher.advance();
        copy_commit();
    }
    copy_wait<T::STAGES - 2>();
    __syncthreads();

    Sum sums[4][32] = {};
    Fragments fragments[2];
    u32 reading = ring, writing = ring_end - T::STAGE_BYTES;
    fragments[0].load<Layout>(reading, x_lane, weight_lane, 0);
    ROLLED for (int step = 0; step < steps; step++) {
        const bool more = step + T::STAGES - 1 < steps;
        UNROLL for (int slice = 0; slice < T::SLICES; slice++) {
            // The next stage is opened one slice early, so that its first fragments load behind the last products.
            const bool last = slice == T::SLICES - 1;
            if (!last) fragments[(slice + 1) % 2].load<Layout>(reading, x_lane, weight_lane, slice + 1);
            if (more) fetcher.fetch(writing, slice);
            if (last) {
                fetcher.advance();
                copy_commit();
                copy_wait<T::STAGES - 2>();
                __syncthreads();
                writing = reading;
                reading = reading + T::STAGE_BYTES == ring_end ? ring : reading + T::STAGE_BYTES;
                fragments[0].load<Layout>(reading, x_lane, weight_lane, 0);
            }
            fragments[slice % 2].multiply(sums);
        }
    }

    const int first_row = tile.y * T::M + warp_row, position = tile.x * T::N + warp_col;
    if (!CONV && g.epilogue.gated) write_tile<true, CONV>(g, sums, first_row, position);
    else write_tile<false, CONV>(g, sums, first_row, position);
}

// The host picks the tiling with -DTILING=warps down, warps across, bytes of depth, stages.
typedef Tiling<TILING> Chosen;
#define GEMM_KERNEL KERNEL __launch_bounds__(Chosen::THREADS, 256 / Chosen::THREADS)

GEMM_KERNEL linear_bf16(const __grid_constant__ Gemm g) { gemm<Chosen, float, false>(g); }
GEMM_KERNEL linear_int8(const __grid_constant__ Gemm g) { gemm<Chosen, int, false>(g); }
GEMM_KERNEL conv_bf16(const __grid_constant__ Gemm g) { gemm<Chosen, float, true>(g); }
