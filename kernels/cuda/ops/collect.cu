// Copies, with a CTA for each stretch of a row. Bound by latency for few rows, and by memory for many.
#include "kernels/cuda/ops/collect.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/strip.cuh"

namespace {

constexpr uint32_t THREADS = 128, STRETCH = 16 * THREADS;

__global__ void __launch_bounds__(THREADS)
    sum_kernel(const __grid_constant__ sum_arguments arguments, uint64_t *stamp) {
    await_previous_kernel(stamp);
    matrix_product product = arguments.product;
    uint32_t column = blockIdx.y * STRETCH + strip_column(threadIdx.x), splits = product.splits;
    bool written = arguments.places && lane_index() < splits &&
                   __ldcg(arguments.places + blockIdx.x * splits + lane_index()) != NO_PLACE;
    uint32_t wanted = __ballot_sync(ALL_LANES, written);
    if (column >= product.width) return;
    float values[4][4] = {};
    if (arguments.adds) load_residual(values, arguments.target, blockIdx.x, column);
    if (!arguments.places) add_product<false>(values, product, blockIdx.x, column);
    for (product.splits = 1; wanted; wanted /= 2) {
        if (wanted & 1) add_tiled_product<1>(values, product, blockIdx.x, column);
        product.data = static_cast<uint16_t *>(product.data) + product.split_elements;
    }
    store_residual(arguments.target, blockIdx.x, column, values);
}

__global__ void __launch_bounds__(THREADS)
    join_kernel(const __grid_constant__ join_arguments arguments, uint64_t *stamp) {
    await_previous_kernel(stamp);
    const float *part =
        arguments.parts + (size_t(blockIdx.z) * gridDim.x + blockIdx.x) * arguments.rank_width;
    float *whole =
        arguments.whole + size_t(blockIdx.x) * arguments.width + blockIdx.z * arguments.rank_columns;
#pragma unroll
    for (uint32_t i = 0; i < STRETCH / THREADS; i++) {
        uint32_t column = blockIdx.y * STRETCH + i * THREADS + threadIdx.x;
        if (column < arguments.rank_columns) whole[column] = __ldcg(part + column);
    }
}

}  // namespace

status product_sum_launch(const launch_site *site, const sum_arguments *arguments, uint32_t rows) {
    return launch<sum_kernel>(site, {{rows, DIVIDE_UP(arguments->product.width, STRETCH)}, THREADS},
                              *arguments);
}

status logits_join_launch(const launch_site *site, const join_arguments *arguments, uint32_t rows) {
    return launch<join_kernel>(
        site, {{rows, DIVIDE_UP(arguments->rank_columns, STRETCH), arguments->ranks}, THREADS}, *arguments);
}
