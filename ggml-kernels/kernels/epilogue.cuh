// What every GEMM does with its sums.
//
// Tensor cores leave a thread two adjacent columns out of each eight. The weights are decoded afresh for each product,
// so their rows can be written in any order, and `Order` in packed.cu chooses one in which a thread's four pairs out of
// 32 are eight adjacent outputs: one 16-byte store, with no shuffle. A gated matrix alternates 32 gate rows with the 32
// matching up rows, so that both factors of an output end up in the same thread.
#pragma once
#include "activation.cuh"

struct Epilogue {
    const float *bias, *up_bias, *gate;
    const float *weight_peaks, *token_scales;  // int8 only
    Curve curve;
    int cols;  // of the output: a multiple of 8
    int gated, residual;

    // The first of this thread's eight output columns, for the weight rows from `position`.
    template <bool GATED> INLINE int column(int position) const { return (GATED ? position / 2 : position) + lane_id() % 4 * 8; }

    // `sums` is a 16 x 32 fragment. Gives its upper and lower row, scaled and biased.
    template <class Sum>
    INLINE void affine(Eight (&rows)[2], const Sum* sums, const float (&scales)[2], int position, const float* bias, int col) const {
        UNROLL for (int half = 0; half < 2; half++) EACH(i) rows[half][i] = sums[i / 2 * 4 + half * 2 + i % 2];
        const Eight added = bias ? constants(bias + col) : Eight{};
        if (is_integer(Sum())) {
            const Eight peaks = constants(weight_peaks + position + lane_id() % 4 * 8);
            UNROLL for (int half = 0; half < 2; half++) EACH(i) rows[half][i] = fmaf(rows[half][i] * scales[half], peaks[i], added[i]);
        } else if (bias) {
            UNROLL for (int half = 0; half < 2; half++) EACH(i) rows[half][i] += added[i];
        }
    }

    // Everything but the residual, for 32 output columns. Columns past the edge give values that nobody stores.
    template <bool GATED, class Sum>
    INLINE void finish(Eight (&rows)[2], const Sum* sums, const float (&scales)[2], int position) const {
        if (column<GATED>(position) >= cols) position = -1;
        const int col = position < 0 ? 0 : column<GATED>(position);
        position = max(position, 0);
        affine(rows, sums, scales, position, bias, col);
        curve.apply(rows[0]);
        curve.apply(rows[1]);
        if (GATED) {
            Eight up[2];
            affine(up, sums + 16, scales, position + 32, up_bias, col);
            UNROLL for (int half = 0; half < 2; half++) EACH(i) rows[half][i] *= up[half][i];
        }
        if (gate) {
            const Eight factor = constants(gate + col);
            UNROLL for (int half = 0; half < 2; half++) EACH(i) rows[half][i] *= factor[i];
        }
    }

    // Pulls the vectors of COUNT weight rows into L1, so that `finish` does not wait for L2 once for each group.
    template <int COUNT> INLINE void warm_up(int position) const {
        const auto touch = [](const float* vector, int at) { return vector ? __ldg((const u32*)vector + at) : 0; };
        const int row = min(position + lane_id() * 8 % COUNT, (gated ? 2 * cols : cols) - 1), col = gated ? row / 2 : row;
        // ptxas drops a load whose value is unused, so the values decide on something harmless.
        if ((touch(weight_peaks, row) | touch(bias, col) | touch(up_bias, col) | touch(gate, col)) == ~0u) __nanosleep(0);
    }

    template <class Sum> INLINE float token_scale(int token, int tokens) const {
        return is_integer(Sum()) ? __ldg(token_scales + min(token, tokens - 1)) : 1;
    }

    static INLINE constexpr bool is_integer(int) { return true; }
    static INLINE constexpr bool is_integer(float) { return false; }
};

// The order of tiles. They sweep all rows of a band of `band` columns before the next band, so that the tiles in
// flight form a near-square patch whose operands fit the L2 cache.
struct Raster {
    int row_tiles, col_tiles, band;

    INLINE int count() const { return row_tiles * col_tiles; }
    // Gives (column, row).
    INLINE int2 tile(int index) const {
        const int first = index / (band * row_tiles) * band, width = min(band, col_tiles - first);
        const int within = index - first * row_tiles;
        return {first + within % width, within / width};
    }
};

// A product as a convolution: the left operand's rows are the `side` x `side` windows of an image, never written out.
// A Linear is the case of a 1 x 1 window on an image that is one pixel high.
struct Window {
    int height, width;            // of the input
    int grid_height, grid_width;  // the window's positions
    int side, stride, pad_y, pad_x;
    int tap_bytes;  // one tap's share of a weight row: a multiple of 128
};
