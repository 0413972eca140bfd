// The router's scores for a few tokens, straight from the residual, in place of an input and a product.
#pragma once

#include "kernels/cuda/ops/route.h"

#ifdef __cplusplus
extern "C" {
#endif

// Beyond this, reading the router's weights for each token costs more than a kernel.
enum { SCORE_MAX_TOKENS = 8 };
enum { SCORE_MAX_COLUMNS = 4096, SCORE_CTA_EXPERTS = 4 };

typedef struct {
    // Its `added` is one of our own products, and its scores are in one split.
    route_arguments routing;
    const float *gain;
    device_matrix router;
    // For a lone token, whose experts' product chooses them itself: a further CTA writes `settled`, which
    // must lie apart from the residual, and the target's first line.
    bool readies_input;
} score_arguments;

status score_launch(const launch_site *site, const score_arguments *arguments, uint32_t rows);

#ifdef __cplusplus
}
#endif
