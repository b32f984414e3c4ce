// The kernels that read packed weights. This file is compiled once for each format, with -DBLOCKS=Q4_K and so on, so
// that a run loads only the formats that its files have.
#include "activation.cuh"
#include "formats.cuh"
#include "rotation.cuh"

// What scales and adapters do to eight decoded weights. By default it adds -0, which keeps even the sign of a zero.
struct Amendment {
    float scale = 1;
    uint4 added = {0x80008000, 0x80008000, 0x80008000, 0x80008000};

    INLINE Eight operator()(Eight v) const {
        EACH(i) v[i] = fmaf(v[i], scale, unpack(added)[i]);
        return v;
    }
};

// Rows of one format. `cols` is a multiple of 8: rows of a float format are padded with zeros.
struct Part {
    const u8* data;
    i64 pitch;
    const float* scales;  // for scaled fp8: one for each `scale_width` values of each row
    int scale_width, scales_per_row;
    int rows, cols;
    const u16* delta;  // what adapters add, as dense BF16 [rows, cols]

    INLINE Eight decode(int row, int col) const { return BLOCKS::decode(data + row * pitch, col); }
    INLINE bool amended() const { return scales || delta; }
    INLINE Amendment amendment(int row, u32 col) const {
        Amendment a;
        if (delta) a.added = __ldg((const uint4*)(delta + (i64)row * cols + col));
        if (scales) a.scale = __ldg(scales + (i64)row * scales_per_row + (scales_per_row > 1 ? col / scale_width : 0));
        return a;
    }
    INLINE void amend(Eight& v, int row, int col) const {
        if (amended()) v = amendment(row, col)(v);
    }
};

// Where a part's rows go in a decoded matrix. epilogue.cuh says why the GEMMs want them reordered.
struct Order {
    int first_row;
    int for_gemm;
    int half;  // the number of gate rows of a gated matrix, or 0

    INLINE int position(int row) const {
        row += first_row;
        if (!half) return row;
        const int up = row >= half, column = row - up * half;
        return column / 32 * 64 + up * 32 + column % 32;
    }
    INLINE int destination(int row) const {
        const int at = position(row);
        return for_gemm ? at / 32 * 32 + at % 8 / 2 * 8 + at / 8 % 4 * 2 + at % 2 : at;
    }
};

// A warp takes up to SPAN columns of one row, 256 at a time. Blocks are short-lived and light, so that they fit
// beside a running GEMM and soon make way for a waiting one. Adapted rows come a few thousand at a time, and need more
// warps each to fill the GPU.
constexpr int SPAN = 4096, ADAPTED_SPAN = 2048, DECODE_WARPS = 4;
#define DECODE_KERNEL KERNEL __launch_bounds__(DECODE_WARPS * 32, 16)

// Calls `use(col, values)` in every lane for each group, with zeros from `part.cols` up to `padded_cols`.
template <class Use> INLINE void for_each_group(const Part& part, int row, int padded_cols, Use use) {
    constexpr int BYTES = BLOCKS::BYTES_OF_256;
    const int span = part.delta ? ADAPTED_SPAN : SPAN, lane_col = lane_id() * 8;
    int group = blockIdx.y * span;
    const int end = min(padded_cols, group + span), whole_end = part.amended() ? 0 : min(end, part.cols);
    // Counting columns from the group makes a lane's offsets and shifts the same at every turn.
    const u8* blocks = part.data + row * part.pitch + group / ROTATION * BYTES;
    // Two groups at once, so that the second's loads are in flight while the first is unpacked.
    ROLLED for (; group + 2 * ROTATION <= whole_end; group += 2 * ROTATION, blocks += 2 * BYTES) {
        const Eight first = BLOCKS::decode(blocks, lane_col), second = BLOCKS::decode(blocks + BYTES, lane_col);
        use(group + lane_col, first);
        use(group + ROTATION + lane_col, second);
    }
    ROLLED for (; group < end; group += ROTATION, blocks += BYTES) {
        Eight v = {};
        if (group + lane_col < part.cols) {
            // Loaded first, so that the wait for it and the wait for the blocks are one.
            const Amendment amend = part.amendment(row, group + lane_col);
            v = amend(BLOCKS::decode(blocks, lane_col));
        }
        use(group + lane_col, v);
    }
}

// Decodes to BF16 or F32.
DECODE_KERNEL decode(const Part part, const Order order, const Rows out, int padded_cols) {
    const int row = blockIdx.x * DECODE_WARPS + warp_id();
    if (row >= part.rows) return;
    const int destination = order.destination(row);
    for_each_group(part, row, padded_cols, [&](int col, const Eight& v) {
        if (col < padded_cols) out.store(destination, col, v);
    });
}

// Finds each row's largest magnitude after rotation. `peaks` starts as zeros, and is kept for every later step, which
// lets `requantize` be a single pass with no reduction.
DECODE_KERNEL measure(const Part part, const Order order, u32* peaks, int padded_cols) {
    const int row = blockIdx.x * DECODE_WARPS + warp_id();
    if (row >= part.rows) return;
    const Rotation rotate;
    u32 peak = 0;
    for_each_group(part, row, padded_cols, [&](int, const Eight& v) { peak = peak_bits(rotate(pack(v)), peak); });
    peak = __reduce_max_sync(ALL_LANES, peak);
    if (lane_id() == 0) atomicMax(peaks + order.position(row), peak);
}

// Decodes, rotates and rounds to int8.
DECODE_KERNEL requantize(const Part part, const Order order, const float* peaks, u8* out, int padded_cols) {
    const int row = blockIdx.x * DECODE_WARPS + warp_id();
    if (row >= part.rows) return;
    const Rotation rotate;
    const float factor = int8_factor(peaks[order.position(row)]);
    out += (i64)order.destination(row) * padded_cols;
    for_each_group(part, row, padded_cols, [&](u32 col, const Eight& v) { *(uint2*)(out + col) = to_int8(rotate(pack(v)), factor); });
}

// The product for few tokens, where reading the weights is the whole cost: they are decoded in registers and never
// written. A block takes 16 weight rows and 64 tokens, and its warps share out the columns.
constexpr int FEW_WARPS = 8, FEW_ROWS = 16, FEW_TOKENS = 64;

// Any order of columns gives the same sum, so a lane's eight consecutive values serve as its share of two mma.
INLINE void multiply_eights(float* sum, const uint4 (&rows)[2], uint4 x) {
    mma(sum, {rows[0].x, rows[1].x, rows[0].y, rows[1].y}, x.x, x.y);
    mma(sum, {rows[0].z, rows[1].z, rows[0].w, rows[1].w}, x.z, x.w);
}

INLINE void finish(float sum, int token, int row, const float* bias, int activation, const Output& out) {
    sum = activate(activation, sum + (bias ? bias[row] : 0));
    if (out.gate) sum *= out.gate[row];
    if (out.residual) sum += out.rows.get(token, row);
    out.rows.set(token, row, sum);
}

KERNEL __launch_bounds__(FEW_WARPS * 32, 2)
few_tokens(const Part part, const Rows x, int tokens, const float* bias, int activation, const Output out) {
    __shared__ float partial[FEW_WARPS][FEW_TOKENS][FEW_ROWS + 4];
    const int warp = warp_id(), line = lane_id() / 4, quad_lane = lane_id() % 4;
    const int first_row = blockIdx.x * FEW_ROWS, first_token = blockIdx.y * FEW_TOKENS;
    const int count = min(tokens - first_token, FEW_TOKENS);
    const int rows[2] = {min(first_row + line, part.rows - 1), min(first_row + line + 8, part.rows - 1)};
    float sums[FEW_TOKENS / 8][4] = {};

    ROLLED for (int start = warp * 32; start < part.cols; start += FEW_WARPS * 32) {
        const bool inside = start + quad_lane * 8 < part.cols;
        const int col = inside ? start + quad_lane * 8 : 0;
        // Every load comes before the first branch, or each would wait for the one before it.
        uint4 inputs[FEW_TOKENS / 8], weights[2];
        UNROLL for (int tile = 0; tile < FEW_TOKENS / 8; tile++)
            inputs[tile] = __ldg((const uint4*)x.at<u16>(first_token + min(tile * 8 + line, count - 1), col));
        Eight values[2] = {part.decode(rows[0], col), part.decode(rows[1], col)};
        UNROLL for (int i = 0; i < 2; i++) {
            part.amend(values[i], rows[i], col);
            weights[i] = inside ? pack(values[i]) : uint4{};
        }
        UNROLL for (int tile = 0; tile < FEW_TOKENS / 8; tile++) multiply_eights(sums[tile], weights, inputs[tile]);
    }

    UNROLL for (int tile = 0; tile < FEW_TOKENS / 8; tile++)
        UNROLL for (int i = 0; i < 4; i++) partial[warp][tile * 8 + quad_lane * 2 + i % 2][line + i / 2 * 8] = sums[tile][i];
    __syncthreads();
    ROLLED for (int i = threadIdx.x; i < count * FEW_ROWS; i += FEW_WARPS * 32) {
        const int token = first_token + i / FEW_ROWS, row = first_row + i % FEW_ROWS;
        if (row >= part.rows) continue;
        float sum = 0;
        UNROLL for (int from = 0; from < FEW_WARPS; from++) sum += partial[from][i / FEW_ROWS][i % FEW_ROWS];
        finish(sum, token, row, bias, activation, out);
    }
}

// The product in F32, for the row or two of a timestep or a modulation. A warp takes one weight row.
KERNEL __launch_bounds__(FEW_WARPS * 32, 4)
few_floats(const Part part, const Rows x, int tokens, const float* bias, int activation, const Output out) {
    const int row = blockIdx.x * FEW_WARPS + warp_id();
    if (row >= part.rows) return;
    ROLLED for (int token = blockIdx.y; token < tokens; token += gridDim.y) {
        float sum = 0;
        _Pragma("unroll 2") for (int col = lane_id() * 8; col < part.cols; col += 32 * 8) {
            Eight v = part.decode(row, col);
            part.amend(v, row, col);
            const Eight input = constants(x.at<float>(token, col));
            EACH(i) sum += v[i] * input[i];
        }
        sum = lanes_sum(sum, 32);
        if (lane_id() == 0) finish(sum, token, row, bias, activation, out);
    }
}
