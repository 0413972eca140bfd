// Finishes a QKV product: bias, head norms, RoPE, the key equaliser, and the write to the pages.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    const step_data *step;
    uint32_t first_token;  // the step's token that is row 0 of the product and of the queries
    uint32_t tokens;       // at least the step's, unless it is for half a step
    matrix_product product;
    uint32_t query_heads;  // in the product: 0 for OP_KV
    const float *bias, *query_gain, *key_gain, *key_equalizer;
    float norm_epsilon;
    const float *rope;  // [position][cosines, sines][head_size / 2]
    attention_queries queries;
    device_pool pool;
    uint32_t layer;
} heads_arguments;

status heads_launch(const launch_site *site, const heads_arguments *arguments);

// Fills the table `rope` from frequencies in device memory.
status rope_table_launch(const launch_site *site, float *rope, const float *frequencies, float magnitude,
                         uint32_t head_size, uint32_t positions);

#ifdef __cplusplus
}
#endif
