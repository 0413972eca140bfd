// A CTA scores one token for a few experts. It has their weights in registers, as strips, before the previous
// kernel ends. Bound by latency.
#include "kernels/cuda/ops/score.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/routed_strip.cuh"

namespace {

constexpr uint32_t MOST_WARPS = SCORE_MAX_COLUMNS / 16 / 32, SQUARES = SCORE_CTA_EXPERTS;

DEVICE void load_weights(float (&weights)[SCORE_CTA_EXPERTS][4][4], const score_arguments &arguments,
                         uint32_t column) {
    float gains[4][4];
    uint4 chunks[SCORE_CTA_EXPERTS][2];
#pragma unroll
    for (int t = 0; t < 4; t++) load_four_constant(gains[t], arguments.gain + column + 32 * t);
#pragma unroll
    for (uint32_t i = 0; i < SCORE_CTA_EXPERTS; i++) {
        uint32_t row = blockIdx.y * SCORE_CTA_EXPERTS + i;
        load_wide_line(chunks[i], matrix_tile(&arguments.router, row / TILE_ROWS, column / TILE_COLUMNS),
                       tile_line(row));
    }
    // All the loads must be on their way before the first is waited for.
    have_ready(chunks[0][0].x ^ chunks[0][1].x, chunks[1][0].x ^ chunks[1][1].x,
               chunks[2][0].x ^ chunks[2][1].x, chunks[3][0].x ^ chunks[3][1].x);
#pragma unroll
    for (uint32_t i = 0; i < SCORE_CTA_EXPERTS; i++) {
        unpack_bf16_line(weights[i], chunks[i]);
        FOR_STRIP(4) weights[i][t][b] *= gains[t][b];
    }
#pragma unroll
    for (const float (&own)[4][4] : weights) have_ready(own[0][0], own[1][1], own[2][2], own[3][3]);
}

DEVICE void ready_input(const route_arguments &routing) {
    __shared__ Measures measures;
    RoutedStrip<true> strip = {routing};
    if (threadIdx.x == 0) measures = {};
    strip.load_scales();
    have_ready(routing.residual.data, routing.added.data, routing.settled.data, routing.target.data,
               routing.target.tile_tokens);
    await_previous_kernel();
    strip.round(measures);
    Place first = {};
    strip.store(routing.target, &first, 1);
    __syncthreads();
    if (threadIdx.x == 0) measures.store(routing.target, 0);
}

__global__ void __launch_bounds__(32 * MOST_WARPS)
    score_kernel(const __grid_constant__ score_arguments arguments, uint64_t *stamp) {
    __shared__ float warp_sums[SQUARES + 1][MOST_WARPS];
    release_next_kernel();
    if (blockIdx.y * SCORE_CTA_EXPERTS >= arguments.experts) return ready_input(arguments.lone);
    uint32_t column = strip_column(threadIdx.x), columns = arguments.router.columns;
    float weights[SCORE_CTA_EXPERTS][4][4] = {}, values[4][4] = {};
    if (column < columns) load_weights(weights, arguments, column);
    await_previous_kernel(stamp);

    if (column < columns) {
        load_residual(values, arguments.residual, blockIdx.x, column);
        add_product<true>(values, arguments.product, blockIdx.x, column);
    }
    float sums[SQUARES + 1] = {};
#pragma unroll
    for (uint32_t i = 0; i <= SQUARES; i++) {
        FOR_STRIP(4)
        sums[i] = fmaf(values[t][b], i == SQUARES ? values[t][b] : weights[i % SQUARES][t][b], sums[i]);
        sums[i] = lanes_sum<32>(sums[i]);
    }
#pragma unroll
    for (uint32_t i = 0; i <= SQUARES; i++)
        if (lane_index() == 0) warp_sums[i][threadIdx.x / 32] = sums[i];
    __syncthreads();
    if (threadIdx.x >= SCORE_CTA_EXPERTS) return;
    float score = 0, squares = 0;
#pragma unroll
    for (uint32_t warp = 0; warp < MOST_WARPS; warp++)
        if (warp < blockDim.x / 32)
            score += warp_sums[threadIdx.x][warp], squares += warp_sums[SQUARES][warp];
    arguments.scores[blockIdx.x * arguments.router.rows + blockIdx.y * SCORE_CTA_EXPERTS + threadIdx.x] =
        score * inverse_norm(squares, columns, arguments.norm_epsilon);
}

}  // namespace

status score_launch(const launch_site *site, const score_arguments *arguments, uint32_t rows) {
    uint32_t ctas = DIVIDE_UP(arguments->experts, SCORE_CTA_EXPERTS) + (arguments->lone.target.data != NULL);
    Grid grid = {{rows, ctas}, strip_threads(arguments->router)};
    return launch<score_kernel>(site, grid, *arguments);
}
