// How to cut up a product of a tiled matrix.
#pragma once

#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan/gpu.h"

#ifdef __cplusplus
extern "C" {
#endif

enum {
    MATMUL_MIN_TILE_TOKENS = 8,
    MATMUL_MAX_TILE_TOKENS = 256,
    MATMUL_MAX_EXPERT_TILE_TOKENS = 192,
    MATMUL_MIN_PAIRED_TILE_TOKENS = 160,
};

// Column tiles in a stage. Where one is quick work, two halve the cost of the barriers.
#define MATMUL_STAGE_TILES(format, tile_tokens) ((format) == WEIGHTS_INT4 && (tile_tokens) <= 96 ? 2U : 1U)

// Results pass through shared memory in chunks of this many tokens. A CTA with one item has its ring to spare
// by then, and any other has two chunks, or one if that is the whole tile, for each warpgroup.
#define MATMUL_CHUNK_TOKENS(tile_tokens) MIN(tile_tokens, 64)
#define MATMUL_STAGING_BYTES(tile_tokens) (128 * MIN(tile_tokens, 128))

// What a consumer warpgroup keeps for each token: its scale, its sum, and its row of the product.
#define MATMUL_TOKEN_BYTES(format, routed) (4U * (1 + ((format) == WEIGHTS_INT4) + (routed)))

// An item is a row tile by `tile_tokens` tokens by one split of the columns.
// CTAs take items in turn.
typedef struct {
    uint32_t tile_tokens;
    uint32_t row_items, token_items, splits;
    uint32_t ctas, stages;
    uint32_t stages_in_flight, early_stages_in_flight;  // after and before the previous kernel ends
    bool paired;                                        // CTAs form clusters of two that share their inputs
    bool routed;  // token tiles belong to experts, and token_items is only the most that there may be
} matmul_plan;

// `max_splits` is what the product's buffer and type allow.
matmul_plan matmul_choose_plan(const gpu_traits *gpu, const device_matrix *weights, uint32_t tokens,
                               uint32_t max_splits);

// `tokens` each choose `active` of `experts`, of which `held` are on this rank.
typedef struct {
    uint32_t tokens, active, experts, held;
    weight_format formats[2];  // of the layer's two products, which get the same tile
} expert_load;

matmul_plan matmul_choose_expert_plan(const gpu_traits *gpu, const device_matrix *weights,
                                      const expert_load *load);
uint32_t matmul_shared_bytes(const device_matrix *weights, const matmul_plan *plan);

#ifdef __cplusplus
}
#endif
