// Row norms, and the fast path's quantization of activations with its norm fused in.
#include "activation.cuh"
#include "rotation.cuh"

constexpr int THREADS = 128;

struct Norm {
    const float *weight, *scale, *shift;
    float eps;
    int centered;
    Curve curve;
};

// The sum over the `team` threads that share a row: part of a warp, or the whole block.
INLINE float team_sum(float x, int team) {
    __shared__ float sums[THREADS / 32];
    x = lanes_sum(x, team);
    if (team <= 32) return x;
    __syncthreads();
    if (lane_id() == 0) sums[threadIdx.x / 32] = x;
    __syncthreads();
    x = 0;
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) x += sums[warp];
    return x;
}

enum Source { GLOBAL_BF16, GLOBAL_F32, SHARED_BF16 };

// One row, of `cols` values and then zeros up to a multiple of 8. Later passes over a row in global memory hit the L1
// cache, which keeps `normalize` free of any limit on its width.
template <Source SOURCE> struct Row {
    const void* data;
    int cols;
    float mean = 0, inverse_deviation = 1;

    INLINE Row(const void* data, int cols) : data(data), cols(cols) {}
    INLINE Eight load(int col) const {
        if (SOURCE == GLOBAL_F32) return constants((const float*)data + col);
        const uint4* at = (const uint4*)data + (u32)col / 8;
        return unpack(SOURCE == SHARED_BF16 ? *at : __ldg(at));
    }

    template <class Term> INLINE float average(int team, Term term) const {
        float sum = 0;
        _Pragma("unroll 4") for (int col = threadIdx.x % team * 8; col < cols; col += team * 8) {
            const Eight v = load(col);
            EACH(i) sum += term(v[i]);
        }
        return (team_sum(sum, team) - (-cols & 7) * term(0)) / cols;
    }
    INLINE void measure(const Norm& norm, int team) {
        if (norm.centered) mean = average(team, [](float x) { return x; });
        inverse_deviation = rsqrtf(fmaxf(average(team, [&](float x) { return (x - mean) * (x - mean); }), 0) + norm.eps);
    }

    INLINE Eight normalize(Eight v, const Norm& norm, int col) const {
        EACH(i) v[i] = (v[i] - mean) * inverse_deviation;
        if (norm.weight) {
            const Eight weight = constants(norm.weight + col);
            EACH(i) v[i] *= weight[i];
        }
        if (norm.scale) {
            const Eight scale = constants(norm.scale + col);
            EACH(i) v[i] += v[i] * scale[i];
        }
        if (norm.shift) {
            const Eight shift = constants(norm.shift + col);
            EACH(i) v[i] += shift[i];
        }
        norm.curve.apply(v);
        if (col + 8 > cols) EACH(i) v[i] = col + i < cols ? v[i] : 0;
        return v;
    }
};

template <Source SOURCE> INLINE void norm_rows(const Rows& x, i64 rows, int cols, int team, const Norm& norm, const Output& out) {
    const i64 index = (i64)blockIdx.x * (THREADS / team) + threadIdx.x / team;
    Row<SOURCE> row(x.data + min(index, rows - 1) * x.stride * (SOURCE == GLOBAL_F32 ? 4 : 2), cols);
    row.measure(norm, team);
    if (index >= rows) return;
    _Pragma("unroll 2") for (int col = threadIdx.x % team * 8; col < cols; col += team * 8) {
        Eight v = row.normalize(row.load(col), norm, col);
        if (out.gate) {
            const Eight gate = constants(out.gate + col);
            EACH(i) v[i] *= gate[i];
        }
        if (out.residual) {
            const Eight old = out.rows.load(index, col);
            EACH(i) v[i] += old[i];
        }
        out.rows.store(index, col, v);
    }
}

KERNEL __launch_bounds__(THREADS) normalize(const Rows x, i64 rows, int cols, int team, const Norm norm, const Output out) {
    if (x.f32) norm_rows<GLOBAL_F32>(x, rows, cols, team, norm, out);
    else norm_rows<GLOBAL_BF16>(x, rows, cols, team, norm, out);
}

// Normalizes (if `normed`), rotates and rounds one row a block. The scale depends on the whole rotated row, so the
// row waits in shared memory. `scales` gets what undoes both roundings and the rotation, given a weight row's peak.
KERNEL __launch_bounds__(THREADS)
quantize(const Rows x, int cols, int padded_cols, int normed, const Norm norm, u8* out, float* scales) {
    __shared__ u32 peaks[THREADS / 32];
    uint4* held = (uint4*)dynamic_shared;
    // All of the row's loads are issued before any is needed. A thread reads only what it copied, so none waits for another.
    for (int col = threadIdx.x * 8; col < padded_cols; col += THREADS * 8)
        copy_async(shared_address(held + col / 8), x.at<u16>(blockIdx.x, col < cols ? col : 0), col < cols);
    copy_commit();
    copy_wait<0>();
    Row<SHARED_BF16> row(held, cols);
    if (normed) row.measure(norm, THREADS);

    const Rotation rotate;
    u32 peak = 0;
    _Pragma("unroll 2") for (int col = threadIdx.x * 8; col < padded_cols; col += THREADS * 8) {
        uint4 values = held[col / 8];
        if (normed && col < cols) values = pack(row.normalize(unpack(values), norm, col));
        const Eight rotated = rotate(values);
        peak = peak_bits(rotated, peak);
        held[col / 8] = pack(rotated);
    }
    peak = __reduce_max_sync(ALL_LANES, peak);
    if (lane_id() == 0) peaks[threadIdx.x / 32] = peak;
    __syncthreads();
    UNROLL for (int warp = 0; warp < THREADS / 32; warp++) peak = max(peak, peaks[warp]);

    const float held_peak = low_bf16(pack_bf16(__uint_as_float(peak), 0)), factor = int8_factor(held_peak);
    if (threadIdx.x == 0) scales[blockIdx.x] = held_peak / (127 * 127 * ROTATION);
    out += (i64)blockIdx.x * padded_cols;
    _Pragma("unroll 2") for (int col = threadIdx.x * 8; col < padded_cols; col += THREADS * 8)
        *(uint2*)(out + col) = to_int8(unpack(held[col / 8]), factor);
}
