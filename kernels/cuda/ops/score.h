// The router's scores for a few tokens, straight from the residual, in place of an input and a product.
#pragma once

#include "kernels/cuda/ops/route.h"

#ifdef __cplusplus
extern "C" {
#endif

// Beyond this, reading the router's weights for each token costs more than a kernel.
enum { SCORE_MAX_TOKENS = 8 };
enum { SCORE_MAX_COLUMNS = 4096, SCORE_CTA_EXPERTS = 4 };

// What every CTA reads comes first: each line of a kernel's arguments costs a trip to memory.
typedef struct {
    device_residual residual;
    matrix_product product;  // one of our own, which counts as added to the residual but stays out of it
    const float *gain;
    float norm_epsilon;
    uint32_t experts;
    device_matrix router;
    float *scores;  // [row][the router's rows]
    // For a lone token, whose experts' product chooses them itself; else zero. A further CTA writes its
    // `settled`, which must lie apart from the residual, and its target's first line.
    route_arguments lone;
} score_arguments;

status score_launch(const launch_site *site, const score_arguments *arguments, uint32_t rows);

#ifdef __cplusplus
}
#endif
