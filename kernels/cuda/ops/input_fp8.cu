// Readies the many rows of an FP8 prompt. They need no rotation, so a thread can keep several strips as BF16,
// and an SM has four times the loads in flight that the general kernel has. A CTA takes one row. Bound by
// memory.
#include "kernels/cuda/device/gather.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/rounding.cuh"

namespace {

constexpr int STRIPS = 4;
constexpr uint32_t MOST_THREADS = INPUT_MAX_COLUMNS / 16 / STRIPS;

DEVICE uint32_t own_column(int strip) { return strip_column(threadIdx.x + strip * blockDim.x); }

// Attention leaves the quarters of a strip in pairs.
DEVICE uint4 *mixed_pairs(const input_arguments &arguments, uint32_t column) {
    return reinterpret_cast<uint4 *>(arguments.partials.values + size_t(blockIdx.x) * arguments.columns +
                                     column / 64 * 64 + partial_offset(column % 64));
}

// Leaves in the first split the result of each of the thread's heads that has several.
DEVICE void merge_splits(const input_arguments &arguments) {
    Row row = {blockIdx.x, arguments.step->token_count};
    row.split_counts = find_split_counts(arguments, blockIdx.x);
    uint32_t several = 0;
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; i++)
        several |= uint32_t(count_splits(arguments, row, own_column(i / 2) + i % 2 * 64) > 1) << i;
#pragma unroll 1
    for (int i = 0; several >> 2 * i; i++) {
        if (!(several >> 2 * i & 3)) continue;
        uint32_t column = own_column(i), splits[2] = {count_splits(arguments, row, column),
                                                      count_splits(arguments, row, column + 64)};
        float values[4][4] = {};
        gather_mixed<false>(values, arguments, row, column, splits);
#pragma unroll
        for (int t = 0; t < 4; t += 2) {
            uint2 first = four_to_bf16(values[t], 1), second = four_to_bf16(values[t + 1], 1);
            if (splits[t / 2]) mixed_pairs(arguments, column)[4 * t] = {first.x, first.y, second.x, second.y};
        }
    }
    __syncwarp();  // keeps the compiler from moving the row's loads above these stores
}

template <input_source SOURCE>
DEVICE void load_strip(uint2 (&quarters)[4], const input_arguments &arguments, uint32_t column) {
    const uint16_t *row = SOURCE == INPUT_GATED ? static_cast<const uint16_t *>(arguments.product.data) +
                                                      size_t(blockIdx.x) * arguments.product.width
                                                : static_cast<const uint16_t *>(arguments.residual.data) +
                                                      size_t(blockIdx.x) * arguments.residual.width;
#pragma unroll
    for (int t = 0; t < 4; t += 2) {
        if (column + 32 * t >= arguments.columns) break;
        if constexpr (SOURCE == INPUT_MIXED) {
            uint4 pair = __ldcg(mixed_pairs(arguments, column) + 4 * t);
            quarters[t] = {pair.x, pair.y}, quarters[t + 1] = {pair.z, pair.w};
        } else {
            quarters[t] = __ldcg(reinterpret_cast<const uint2 *>(row + column + 32 * t));
            quarters[t + 1] = __ldcg(reinterpret_cast<const uint2 *>(row + column + 32 * t + 32));
        }
    }
}

// Gives the sum of the squares from before.
DEVICE float apply_gains(uint2 (&quarters)[4], const float *gains) {
    float values[4][4], own[4];
#pragma unroll
    for (int t = 0; t < 4; t++) {
        unpack(values[t], quarters[t]);
        load_four_constant(own, gains + 32 * t);
        quarters[t] = {pack_bf16(values[t][0] * own[0], values[t][1] * own[1]),
                       pack_bf16(values[t][2] * own[2], values[t][3] * own[3])};
    }
    return sum_of_squares(values);
}

template <input_source SOURCE>
__global__ void __launch_bounds__(MOST_THREADS, 2)
    fp8_input_kernel(const __grid_constant__ input_arguments arguments, uint64_t *stamp) {
    constexpr bool NORM = SOURCE == INPUT_SETTLED;
    const matrix_input &target = arguments.target;
    release_next_kernel();
    await_previous_kernel(stamp);
    if (blockIdx.x >= arguments.step->token_count) return;
    if constexpr (SOURCE == INPUT_MIXED) merge_splits(arguments);
    uint2 strips[STRIPS][4] = {};
#pragma unroll
    for (int i = 0; i < STRIPS; i++) load_strip<SOURCE>(strips[i], arguments, own_column(i));

    float squares = 0;
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
        if (NORM && own_column(i) < arguments.columns)
            squares += apply_gains(strips[i], arguments.column_scales + own_column(i));
#pragma unroll
        for (uint2 four : strips[i])
            pair = larger_magnitudes_bf16(larger_magnitudes_bf16(pair, four.x), four.y);
    }
    float largest = fmaxf(fabsf(low_bf16(pair)), fabsf(high_bf16(pair)));
    cta_max_and_sum<NORM>(largest, squares);

    Rounding rounding(WEIGHTS_FP8, arguments.columns, largest,
                      NORM ? inverse_norm(squares, arguments.columns, arguments.norm_epsilon) : 1, true);
    uint32_t token_tile = blockIdx.x / target.tile_tokens,
             line = blockIdx.x - token_tile * target.tile_tokens;
#pragma unroll
    for (int i = 0; i < STRIPS; i++) {
        float values[4][4];
#pragma unroll
        for (int t = 0; t < 4; t++) unpack(values[t], strips[i][t]);
        uint32_t block = own_column(i) / TILE_COLUMNS;
        if (block < target.blocks)
            store_line(input_lines(&target, token_tile, block), line,
                       round_strip(values, WEIGHTS_FP8, rounding.factor));
    }
    if (threadIdx.x == 0) target.token_scales[blockIdx.x] = rounding.scale;
}

}  // namespace

bool input_fp8_suits(const input_arguments *arguments) {
    if (arguments->format != WEIGHTS_FP8 || !arguments->tiled || arguments->rows < MANY_ROWS ||
        arguments->target.splits > 1 || arguments->routes.places || arguments->outputs_only)
        return false;
    if (arguments->source == INPUT_SETTLED) return arguments->column_scales && !arguments->residual.is_float;
    return !arguments->column_scales &&
           (arguments->source == INPUT_GATED || arguments->source == INPUT_MIXED);
}

status input_fp8_launch(const launch_site *site, const input_arguments *arguments) {
    Grid grid = {arguments->rows, ROUND_UP(arguments->target.blocks * STRIP_LANES / STRIPS, 32)};
    switch (arguments->source) {
        case INPUT_SETTLED: return launch<fp8_input_kernel<INPUT_SETTLED>>(site, grid, *arguments);
        case INPUT_MIXED: return launch<fp8_input_kernel<INPUT_MIXED>>(site, grid, *arguments);
        default: return launch<fp8_input_kernel<INPUT_GATED>>(site, grid, *arguments);
    }
}
