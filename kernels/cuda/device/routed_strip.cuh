// A CTA readies one token's input for its experts, and writes it to each of their tiles.
#pragma once

#include "kernels/cuda/device/rounding.cuh"
#include "kernels/cuda/ops/route.h"

struct Place {
    uint32_t tile, line;  // the tile is NO_PLACE if there is none

    DEVICE uint32_t number(const matrix_input &input) const {
        return tile == NO_PLACE ? NO_PLACE : tile * input.tile_tokens + line;
    }
};

// What a product needs of a token's input, besides its values.
struct Measures {
    float scale;
    int32_t byte_sum;

    DEVICE void store(const matrix_input &target, uint32_t place) const {
        if (place == NO_PLACE) return;
        target.token_scales[place] = scale;
        target.token_sums[place] = INT4_ZERO * byte_sum;
    }
};

__host__ __device__ inline uint32_t strip_threads(const device_matrix &weights) {
    return ROUND_UP(column_tile_count(weights.columns) * STRIP_LANES, 32);
}

// One thread's strip of the token's input.
template <bool ADDS>
struct RoutedStrip {
    const route_arguments &arguments;
    uint32_t column = strip_column(threadIdx.x);
    float values[4][4] = {}, scales[4][4] = {}, factor = 0;
    uint4 chunk = {};

    // Before the wait.
    DEVICE void load_scales() {
        if (column >= arguments.weights.columns) return;
#pragma unroll
        for (int t = 0; t < 4; t++) load_four_constant(scales[t], arguments.column_scales + column + 32 * t);
        have_ready(scales[0][0], scales[1][0], scales[2][0], scales[3][0]);
    }

    // By the CTA's first strip_threads(). `measures` must be zero, and is complete after the CTA's next
    // barrier.
    DEVICE void round(Measures &measures) {
        const device_matrix &weights = arguments.weights;
        if (column < weights.columns) {
            load_residual(values, arguments.residual, blockIdx.x, column);
            if constexpr (ADDS) {
                add_product<true>(values, arguments.added, blockIdx.x, column);
                store_residual(arguments.settled, blockIdx.x, column, values);
            }
        }
        float squares = sum_of_squares(values),
              largest = ready_strip(values, scales, weights.format, weights.columns);
        cta_max_and_sum<true>(largest, squares, strip_threads(weights));
        Rounding rounding(weights.format, weights.columns, largest,
                          inverse_norm(squares, weights.columns, arguments.norm_epsilon),
                          weights.format != WEIGHTS_BF16);
        factor = rounding.factor;
        chunk = round_strip(values, weights.format, factor);
        int32_t warp_sum = __reduce_add_sync(ALL_LANES, sum_of_bytes(chunk));
        if (lane_index() == 0) atomicAdd(&measures.byte_sum, warp_sum);
        if (threadIdx.x == 0) measures.scale = rounding.scale;
    }

    DEVICE void store(const matrix_input &target, const Place *places, uint32_t count) const {
        const weight_format format = arguments.weights.format;
        if (column >= ROUND_UP(arguments.weights.columns, COLUMN_UNIT)) return;
        uint32_t block = column / TILE_COLUMNS * INPUT_BLOCKS(format);
        if (INPUT_BLOCKS(format) == 1) {
#pragma unroll 4
            for (uint32_t i = 0; i < count; i++)
                if (Place place = places[i]; place.tile != NO_PLACE)
                    store_line(input_lines(&target, place.tile, block), place.line, chunk);
            return;
        }
        for (const Place *place = places; place < places + count; place++)
            if (place->tile != NO_PLACE)
                store_wide_line(input_lines(&target, place->tile, block), target.tile_tokens, place->line,
                                format, values, factor);
    }
};
