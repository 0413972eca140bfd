// The state of one pass that turns a program into launches, shared by the files that lower its operations.
#pragma once

#include "kernels/cuda/host/forward.h"
#include "kernels/cuda/ops/matmul.h"

typedef struct {
    const device_model *model;
    const device_pool *pool;
    step_shape shape;
    launch_site site;
    forward_options options;

    // A pass may cover part of a step. These buffers then begin at its first token.
    uint32_t first_token;
    device_residual residual;
    attention_queries queries;
    attention_partials partials;
    uint16_t *summed;
    uint8_t *parcels;

    // Each half of a step has its own of these.
    uint16_t *received;
    uint8_t *tallies;
    cudaEvent_t collective_ended;  // NULL for a whole step, whose collectives are on its own stream
    bool collective_pending;

    const uint16_t *embedding;  // not yet in the residual
    matrix_product product;     // not yet consumed
    bool unscored;              // the router has left its tokens to the score kernel
    uint32_t window;            // of the latest attention
    uint32_t inputs_made;
    uint32_t guessed_tiles;  // of the coming experts, so far
    // The latest of each kind, which the next layer can nearly always reuse.
    planned_matrix plans[OP_KIND_COUNT];
} lowering;

typedef enum { PREPARE, MAIN } op_phase;

// The site for the next kernel, after which kernels may be chained.
static inline launch_site next_site(lowering *self, const device_op *operation, op_phase phase) {
    launch_site site = self->site;
    site.stamp = self->model->stamps + 2 * (operation - self->model->ops) + phase;
    self->site.chained = true;
    return site;
}

static inline bool precedes(const lowering *self, const device_op *operation, op_kind kind) {
    return operation + 1 < self->model->ops + self->model->shape.op_count && operation[1].kind == kind;
}

static inline size_t residual_row_bytes(const device_residual *residual) {
    return residual->width * (residual->is_float ? sizeof(float) : sizeof(uint16_t));
}

// A pass over some of the tokens of another.
lowering lowering_part(const lowering *whole, uint32_t first_token, uint32_t end_token);
status lower_operation(lowering *self, const device_op *operation);

bool overlap_pays(const lowering *whole);
// Lowers the layers, which start at `next`, and moves past them.
status lower_overlapped(lowering *whole, const device_op **next);

// Readies an operation's input and multiplies it, which leaves self->product.
status lower_product(lowering *self, const device_op *operation);
// The same for OP_ROUTE.
status lower_router(lowering *self, const device_op *operation);
// The same for OP_EXPERT_GATE_UP and the OP_EXPERT_DOWN after it.
status lower_experts(lowering *self, const device_op *gate_up);
// Adds self->product up into self->summed. With `places`, a route that has none is left out.
status flatten_product(lowering *self, launch_site site, const uint32_t *places);
// Brings the residual up to date. The next norm normally does that on its way.
status lower_residual(lowering *self, const device_op *operation);
