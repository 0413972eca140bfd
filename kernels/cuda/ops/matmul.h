// Products of tiled matrices.
#pragma once

#include "kernels/cuda/ops/route.h"
#include "kernels/cuda/plan/matmul.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
    MATMUL_TO_BF16,   // this and the next may be split along the columns
    MATMUL_TO_FLOAT,  // not for experts
    MATMUL_TO_GATED,  // BF16 silu(gate) * up of each pair of rows
    MATMUL_ADD_BF16,  // dense FP8 on Hopper, in one split, so that each sum has one order
} matmul_output;

typedef struct {
    device_matrix weights;
    matmul_plan plan;
} planned_matrix;

typedef struct {
    planned_matrix own;
    matrix_input input;
    uint32_t tokens;
    matmul_output output;
    // A lone token's gate and up, with its input in the first tile, makes `choice` itself and writes the
    // routes.
    bool chooses;
    matrix_product product;
    device_routes routes;
    // Each CTA ends by fetching into L2 the first tiles of its namesake in the next product, so that memory
    // stays busy through the kernels in between.
    planned_matrix next;
    uint32_t prefetch_tiles;
    uint32_t prefetch_tile_ns;  // how long memory takes to give every CTA a tile
    // Experts cannot be known so early. Of their tall matrix, which has `guessed_row_tiles`, the first column
    // of tiles is fetched, then the second, and so on. Their own product goes on where the one before left
    // off.
    uint32_t guessed_row_tiles, first_guess;
    route_choice choice;
} matmul_arguments;

status matmul_launch(const launch_site *site, const matmul_arguments *arguments);
// The input has a line for each place. So has a gated product, while the other goes to the routes' targets.
status matmul_launch_experts(const launch_site *site, const matmul_arguments *arguments);

#ifdef __cplusplus
}
#endif
