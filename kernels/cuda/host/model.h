// A program on the device: its weights, and the buffers that its operations pass values through.
#pragma once

#include "kernels/cuda/host/blas.h"
#include "kernels/cuda/host/group.h"
#include "kernels/cuda/host/weights.h"
#include "kernels/cuda/plan/attention.h"
#include "kernels/cuda/plan/matmul.h"

// What layers with experts need besides.
typedef struct {
    uint8_t *tallies;  // [layer], at a stride that depends on the step
    uint32_t *places, *targets;
    float *weights;
    uint64_t *totals;  // [layer][expert]
    void *gated;       // first the router's scores
    size_t gated_bytes;
    float *few_scores;  // those of the score kernel
    // Only if some experts are on other ranks.
    uint8_t *parcels;  // [token][parcel_bytes]
    size_t parcel_bytes;
    uint16_t *received;  // [rank][token that this rank is the home of][width], for each half of a step
} expert_buffers;

typedef struct {
    program shape;  // without its pointers
    step_limits limits;
    device_op *ops;
    uint32_t windows[MAX_WINDOWS], window_count;
    blas_context blas;  // open only if some matrix needs it
    nccl_group group;

    uint8_t *memory;  // the one allocation that holds the weights and all below
    size_t weight_bytes, total_bytes;
    step_data *step;
    size_t step_bytes;
    float *rope;
    device_residual residual;
    uint8_t *input;
    float *token_scales[2];  // in turn, since a product's scales are read while the next input's are written
    int32_t *token_sums;
    void *product;
    size_t product_bytes;
    uint16_t *summed;  // a product with its splits added up, for the ranks to add
    expert_buffers experts;
    attention_queries queries;
    attention_partials partials;
    uint32_t partial_rows;
    float *logits, *edited_logits;  // the second also takes the ranks' logits as they are gathered
    uint32_t logit_width;
    device_slots slots;
    uint64_t *stamps;  // when each operation's preparation and main kernel start, then when the last ends
} device_model;

// Works out the sizes alone. model_unload() may follow either of these, whatever the result.
void model_measure(device_model *self, const gpu_traits *gpu, const program *code, const step_limits *limits);
status model_load(device_model *self, const launch_site *site, const program *code,
                  const step_limits *limits);
void model_unload(device_model *self);

static inline uint32_t model_stamp_count(const device_model *self) { return 2 * self->shape.op_count + 1; }
static inline uint32_t model_group(const device_model *self) {
    return self->shape.query_heads / self->shape.kv.kv_heads;
}
// Enough for one expert to take every token in the narrowest tile.
static inline uint32_t model_more_tiles(uint32_t tokens) { return tokens / MATMUL_MIN_TILE_TOKENS; }
static inline size_t model_tally_bytes(const device_model *self, uint32_t tokens) {
    return ROUND_UP(sizeof(route_tally) + sizeof(uint32_t) * self->shape.experts * model_more_tiles(tokens),
                    256);
}
// For every layer, whether the step runs whole or in halves.
static inline size_t model_step_tally_bytes(const device_model *self, uint32_t tokens) {
    return self->shape.kv.layers * (model_tally_bytes(self, tokens) + 2 * model_tally_bytes(self, 0));
}
// The index of a window in `windows`, or window_count.
uint32_t model_find_window(const device_model *self, uint32_t window);
attention_setup model_attention_setup(const device_model *self, const gpu_traits *gpu, uint32_t window,
                                      attention_regime regime);
