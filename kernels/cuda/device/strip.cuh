// Row-wise work on 128 columns at a time. Eight lanes share them: lane c holds the columns 32 * t + 4 * c + b
// as values[t][b], which makes every access whole sectors and a lane's values one chunk of a tile's line.
#pragma once

#include <cuda_fp8.h>

#include "common/compute/formats.h"
#include "kernels/cuda/device/primitives.cuh"
#include "kernels/cuda/layout.h"

constexpr uint32_t STRIP_LANES = 8;

#define FOR_STRIP(QUARTERS) \
    _Pragma("unroll") for (int t = 0; t < (QUARTERS); t++) _Pragma("unroll") for (int b = 0; b < 4; b++)

// The column of values[0][0] for the lane at `index` of a row.
DEVICE uint32_t strip_column(uint32_t index) { return index / STRIP_LANES * 128 + index % STRIP_LANES * 4; }

DEVICE void unpack(float (&out)[4], float4 in) { out[0] = in.x, out[1] = in.y, out[2] = in.z, out[3] = in.w; }

DEVICE void unpack(float (&out)[4], uint2 in) {
    unpack(out, make_float4(low_bf16(in.x), high_bf16(in.x), low_bf16(in.y), high_bf16(in.y)));
}

// These go past L1, which may be stale in a kernel that started before its predecessor ended.
DEVICE void load_four(float (&out)[4], const float *source) {
    unpack(out, __ldcg(reinterpret_cast<const float4 *>(source)));
}

DEVICE void load_four(float (&out)[4], const uint16_t *source) {
    unpack(out, __ldcg(reinterpret_cast<const uint2 *>(source)));
}

// For what no kernel of the step writes.
DEVICE void load_four_constant(float (&out)[4], const float *source) {
    unpack(out, __ldg(reinterpret_cast<const float4 *>(source)));
}

DEVICE uint2 four_to_bf16(const float (&values)[4], float factor) {
    return {pack_bf16(values[0] * factor, values[1] * factor),
            pack_bf16(values[2] * factor, values[3] * factor)};
}

// Adding 1.5 * 2^23 leaves the rounded integer in the low byte, at eight times the rate of a conversion.
DEVICE uint32_t four_to_int8(const float (&values)[4], float factor) {
    uint32_t words[4];
#pragma unroll
    for (int b = 0; b < 4; b++) words[b] = __float_as_uint(fmaf(values[b], factor, 0x1.8p23F));
    return __byte_perm(__byte_perm(words[0], words[1], 0x40), __byte_perm(words[2], words[3], 0x40), 0x5410);
}

// Rounds four values to 16 bits, and gives their high and low bytes. `bias` is added to each first.
DEVICE void split_bytes(const float (&values)[4], float factor, float bias, uint32_t &high, uint32_t &low) {
    uint32_t words[4];
#pragma unroll
    for (int b = 0; b < 4; b++) words[b] = __float_as_uint(fmaf(values[b], factor, 0x1.8p23F + bias));
    uint32_t first = __byte_perm(words[0], words[1], 0x5140),
             second = __byte_perm(words[2], words[3], 0x5140);
    low = __byte_perm(first, second, 0x5410);
    high = __byte_perm(first, second, 0x7632);
}

DEVICE uint32_t four_to_fp8(const float (&values)[4], float factor) {
    return __nv_fp8x4_e4m3(
               float4{values[0] * factor, values[1] * factor, values[2] * factor, values[3] * factor})
        .__x;
}

// Rounds a lane's values, times `factor`, into row `row` of a plain matrix.
DEVICE void store_plain(uint8_t *matrix, weight_format format, size_t row, uint32_t columns, uint32_t column,
                        const float (&values)[4][4], float factor) {
#pragma unroll
    for (int t = 0; t < 4; t++) {
        if (column + 32 * t >= columns) break;
        size_t four = (row * columns + column + 32 * t) / 4;
        if (format == WEIGHTS_BF16)
            reinterpret_cast<uint2 *>(matrix)[four] = four_to_bf16(values[t], factor);
        else
            reinterpret_cast<uint32_t *>(matrix)[four] = four_to_fp8(values[t], factor);
    }
}

DEVICE void load_residual(float (&values)[4][4], const device_residual &residual, uint32_t token,
                          uint32_t column) {
    size_t first = size_t(token) * residual.width + column;
    auto load = [&](const auto *data) {
#pragma unroll
        for (int t = 0; t < 4; t++) load_four(values[t], data + first + 32 * t);
    };
    residual.is_float ? load(static_cast<const float *>(residual.data))
                      : load(static_cast<const uint16_t *>(residual.data));
}

DEVICE void store_residual(const device_residual &residual, uint32_t token, uint32_t column,
                           const float (&values)[4][4]) {
    size_t four = (size_t(token) * residual.width + column) / 4;
#pragma unroll
    for (int t = 0; t < 4; t++) {
        if (residual.is_float)
            static_cast<float4 *>(residual.data)[four + 8 * t] = {values[t][0], values[t][1], values[t][2],
                                                                  values[t][3]};
        else
            static_cast<uint2 *>(residual.data)[four + 8 * t] = four_to_bf16(values[t], 1);
    }
}

DEVICE uint4 round_strip(const float (&values)[4][4], weight_format format, float factor) {
    if (format == WEIGHTS_FP8)
        return {four_to_fp8(values[0], factor), four_to_fp8(values[1], factor),
                four_to_fp8(values[2], factor), four_to_fp8(values[3], factor)};
    return {four_to_int8(values[0], factor), four_to_int8(values[1], factor), four_to_int8(values[2], factor),
            four_to_int8(values[3], factor)};
}

DEVICE void store_line(uint8_t *lines, uint32_t line, uint4 chunk) {
    *reinterpret_cast<uint4 *>(lines + line_chunk_offset(line, threadIdx.x % STRIP_LANES)) = chunk;
}

DEVICE uint32_t pack_wide(weight_format format, float low, float high) {
    return format == WEIGHTS_BF16 ? pack_bf16(low, high) : pack_fp16(low, high);
}

// The lane's two chunks of a tile of 16-bit values, whose blocks have `block_lines` lines.
DEVICE void store_wide_line(uint8_t *lines, uint32_t block_lines, uint32_t line, weight_format format,
                            const float (&values)[4][4], float factor) {
    uint32_t lane = threadIdx.x % STRIP_LANES;
    lines += lane / 4 * block_lines * TILE_COLUMNS;
#pragma unroll
    for (int b = 0; b < 2; b++) {
        uint32_t words[4];
#pragma unroll
        for (int t = 0; t < 4; t++)
            words[t] = pack_wide(format, values[t][b] * factor, values[t][b + 2] * factor);
        *reinterpret_cast<uint4 *>(lines + line_chunk_offset(line, lane % 4 * 2 + b)) = {words[0], words[1],
                                                                                         words[2], words[3]};
    }
}

// Reads back what store_wide_line() wrote to a tile of weights.
DEVICE void load_wide_line(uint4 (&chunks)[2], const uint8_t *tile, uint32_t line) {
    uint32_t lane = threadIdx.x % STRIP_LANES;
#pragma unroll
    for (int b = 0; b < 2; b++)
        chunks[b] = __ldg(reinterpret_cast<const uint4 *>(tile + lane / 4 * BYTE_TILE_BYTES +
                                                          line_chunk_offset(line, lane % 4 * 2 + b)));
}

DEVICE void unpack_bf16_line(float (&values)[4][4], const uint4 (&chunks)[2]) {
#pragma unroll
    for (int b = 0; b < 2; b++) {
        const uint4 &words = chunks[b];
#pragma unroll
        for (int t = 0; t < 4; t++)
            values[t][b] = low_bf16((&words.x)[t]), values[t][b + 2] = high_bf16((&words.x)[t]);
    }
}

DEVICE int32_t sum_of_bytes(uint4 chunk) {
    return __dp4a(int(chunk.x), 0x01010101, __dp4a(int(chunk.y), 0x01010101, 0)) +
           __dp4a(int(chunk.z), 0x01010101, __dp4a(int(chunk.w), 0x01010101, 0));
}

DEVICE bool is_integer(weight_format format) { return format == WEIGHTS_INT4 || format == WEIGHTS_INT8; }

DEVICE void butterfly(float &low, float &high) {
    float sum = low + high;
    high = low - high;
    low = sum;
}

// The Walsh-Hadamard transform of each block of 64 or 128, times sqrt(block). The whole warp must call it.
template <int QUARTERS>
DEVICE void rotate_unscaled(float (&values)[QUARTERS][4], uint32_t block) {
    FOR_STRIP(QUARTERS) if (b % 2 == 0) butterfly(values[t][b], values[t][b + 1]);
    FOR_STRIP(QUARTERS) if (b < 2) butterfly(values[t][b], values[t][b + 2]);
    FOR_STRIP(QUARTERS) if (t % 2 == 0) butterfly(values[t][b], values[t + 1][b]);
    if (block == 128) {
        FOR_STRIP(QUARTERS) if (t >= 2) butterfly(values[t % 2][b], values[t][b]);
    }
#pragma unroll
    for (uint32_t distance = 1; distance < STRIP_LANES; distance *= 2) {
        float sign = threadIdx.x & distance ? -1.0F : 1.0F;
        FOR_STRIP(QUARTERS) {
            values[t][b] = fmaf(sign, values[t][b], __shfl_xor_sync(ALL_LANES, values[t][b], distance));
        }
    }
}

template <int QUARTERS>
DEVICE float largest_magnitude(const float (&values)[QUARTERS][4]) {
    float largest = 0;
    FOR_STRIP(QUARTERS) largest = fmaxf(largest, fabsf(values[t][b]));
    return largest;
}

template <int QUARTERS>
DEVICE float sum_of_squares(const float (&values)[QUARTERS][4]) {
    float sum = 0;
    FOR_STRIP(QUARTERS) sum = fmaf(values[t][b], values[t][b], sum);
    return sum;
}

// Over the lanes that are STRIDE apart in each aligned group of LANES.
template <int LANES, int STRIDE = 1>
DEVICE float lanes_sum(float value) {
#pragma unroll
    for (int distance = STRIDE; distance < LANES; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

template <int LANES, int STRIDE = 1>
DEVICE float lanes_max(float value) {
#pragma unroll
    for (int distance = STRIDE; distance < LANES; distance *= 2)
        value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, distance));
    return value;
}

// Non-negative floats order as their bits do, and integers reduce in one instruction.
DEVICE float warp_max_magnitude(float value) {
    return __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(value)));
}

// Reduces a magnitude, and with SUM a sum, over the CTA's first `threads`, with one barrier. Calls need
// another between them.
template <bool SUM>
DEVICE void cta_max_and_sum(float &largest, float &sum, uint32_t threads = blockDim.x) {
    __shared__ float2 partials[32];
    float2 own = {warp_max_magnitude(largest), SUM ? lanes_sum<32>(sum) : 0};
    if (lane_index() == 0) partials[threadIdx.x / 32] = own;
    named_barrier(1, threads);
    own = lane_index() < threads / 32 ? partials[lane_index()] : float2{0, 0};
    largest = warp_max_magnitude(own.x);
    if constexpr (SUM) sum = lanes_sum<32>(own.y);
}

// Adds a token's outputs at column + 32 * t from one of our own products, which is BF16 and already scaled.
// It takes one trip to memory for each AT_ONCE splits.
template <uint32_t AT_ONCE, int QUARTERS>
DEVICE void add_tiled_product(float (&values)[QUARTERS][4], const matrix_product &product, uint32_t token,
                              uint32_t column) {
    const uint16_t *row =
        static_cast<const uint16_t *>(product.data) + size_t(token) * product.width + column;
#pragma unroll 1
    for (uint32_t split = 0; split < product.splits; split += AT_ONCE) {
        uint2 loaded[AT_ONCE][QUARTERS];
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++, row += product.split_elements) {
#pragma unroll
            for (int t = 0; t < QUARTERS; t++)
                if (split + i < product.splits)
                    loaded[i][t] = __ldcg(reinterpret_cast<const uint2 *>(row + 32 * t));
        }
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            if (split + i >= product.splits) break;
            float four[QUARTERS][4];
#pragma unroll
            for (int t = 0; t < QUARTERS; t++) unpack(four[t], loaded[i][t]);
            FOR_STRIP(QUARTERS) values[t][b] += four[t][b];
        }
    }
}

// Adds a token's outputs at column + stride * t from a product by cuBLASLt, which has one split.
template <int QUARTERS>
DEVICE void add_plain_product(float (&values)[QUARTERS][4], const matrix_product &product, uint32_t token,
                              uint32_t column, uint32_t stride = 32) {
    size_t first = size_t(token) * product.width + column;
    float token_scale = product.row_scales ? __ldcg(product.token_scales + token) : 1, loaded[QUARTERS][4];
#pragma unroll
    for (int t = 0; t < QUARTERS; t++) {
        if (product.is_float)
            load_four(loaded[t], static_cast<const float *>(product.data) + first + stride * t);
        else
            load_four(loaded[t], static_cast<const uint16_t *>(product.data) + first + stride * t);
    }
#pragma unroll
    for (int t = 0; t < QUARTERS; t++) {
        float row_scales[4] = {1, 1, 1, 1};
        if (product.row_scales) load_four_constant(row_scales, product.row_scales + column + stride * t);
#pragma unroll
        for (int b = 0; b < 4; b++) values[t][b] += loaded[t][b] * row_scales[b] * token_scale;
    }
}

// Kernels on the usual path are built with ONLY_TILED, since short code is what makes them quick.
template <bool ONLY_TILED, uint32_t AT_ONCE = 4, int QUARTERS>
DEVICE void add_product(float (&values)[QUARTERS][4], const matrix_product &product, uint32_t token,
                        uint32_t column) {
    if (ONLY_TILED || !product.plain)
        add_tiled_product<AT_ONCE>(values, product, token, column);
    else
        add_plain_product(values, product, token, column);
}
