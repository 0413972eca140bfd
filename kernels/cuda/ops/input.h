// Readies a matrix's input from whatever came before it, and finishes that earlier operation on the way.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { INPUT_MAX_COLUMNS = 32768 };

typedef enum {
    INPUT_EMBEDDING,  // residual = embedding[token], normalised; also records the token in its slot's history
    INPUT_RESIDUAL,   // residual += product, normalised
    INPUT_SETTLED,    // the residual as it is, normalised
    INPUT_MIXED,      // attention's partial results, merged
    INPUT_GATED,      // the product as it is
    INPUT_GATE_UP,    // silu(gate) * up of a product's pairs
} input_source;

typedef struct {
    input_source source;
    const step_data *step;
    uint32_t first_token;  // the step's token that is row 0 of every buffer
    uint32_t rows;  // at least the step's number of tokens, outputs or routes, unless it is for half a step
    bool outputs_only;  // one row for each output rather than each token
    // For the experts' down product: one row for each route, read from its place and written to it, and
    // multiplied by its weight.
    device_routes routes;
    uint32_t columns;
    const float *column_scales;      // the norm's gain times the matrix's input_scale, padded; may be NULL
    const uint32_t *column_targets;  // where each column goes in a 16-bit tiled input, padded; may be NULL

    device_residual residual;
    float norm_epsilon;
    matrix_product product;
    const uint16_t *embedding;
    device_slots slots;  // no history: there are no slots

    attention_partials partials;
    uint32_t plan, head_size, kv_heads;
    divisor by_kv_head_columns;  // those of the query heads that share one

    weight_format format;
    bool tiled;
    matrix_input target;
} input_arguments;

status input_launch(const launch_site *site, const input_arguments *arguments);

// The kernel that it prefers on Hopper, where that suits.
bool input_fp8_suits(const input_arguments *arguments);
status input_fp8_launch(const launch_site *site, const input_arguments *arguments);

#ifdef __cplusplus
}
#endif
