// The kernels on either side of a collective, which takes and gives plain arrays.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

// Adds up a product's splits and applies its scales.
typedef struct {
    matrix_product product;
    const uint32_t *places;  // [row][split] or NULL: a split with NO_PLACE was not written, and is left out
    device_residual target;
    bool adds;  // to what the target holds
} sum_arguments;

status product_sum_launch(const launch_site *site, const sum_arguments *arguments, uint32_t rows);

// Joins [rank][row][rank_width], of which each rank's first `rank_columns` count, into [row][width].
typedef struct {
    const float *parts;
    uint32_t ranks, rank_width, rank_columns;
    float *whole;
    uint32_t width;
} join_arguments;

status logits_join_launch(const launch_site *site, const join_arguments *arguments, uint32_t rows);

#ifdef __cplusplus
}
#endif
