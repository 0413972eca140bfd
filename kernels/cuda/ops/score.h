// The router's scores for a few tokens, straight from the residual, in place of an input and a product.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { SCORE_MAX_COLUMNS = 4096, SCORE_CTA_EXPERTS = 4 };

typedef struct {
    device_residual residual;
    matrix_product product;  // one of our own, which counts as added to the residual but stays out of it
    const float *gain;
    float norm_epsilon;
    device_matrix router;
    uint32_t experts;
    matrix_product scores;  // floats, in one split
} score_arguments;

status score_launch(const launch_site *site, const score_arguments *arguments, uint32_t rows);

#ifdef __cplusplus
}
#endif
