// Runs a loaded program over a step, one operation at a time, dividing each among a team of threads.
// It belongs to the thread that runs the executor's steps.
#pragma once

#include <stdatomic.h>

#include "common/compute/relay.h"
#include "kernels/cpu/layout.h"
#include "kernels/cpu/link.h"
#include "kernels/cpu/pool.h"
#include "kernels/cpu/team.h"
#include "kernels/cpu/weights.h"

// A slot's sampler, with its own copies of the arrays.
typedef struct {
    sampler settings;
    int32_t stop_tokens[MAX_STOP_TOKENS];
    logit_bias biases[MAX_LOGIT_BIASES];
    slot_draws draws;
} slot_state;

void slot_state_assign(slot_state *self, const sampler *settings);

// Consecutive tokens or query rows of one sequence.
typedef struct {
    const step_sequence *sequence;
    uint32_t first_token;  // of the sequence, among the step's
    uint32_t first, count;
} span;

typedef struct {
    const step_sequence *sequence;
    uint32_t index;  // among the sequence's output rows
    uint32_t token;  // among the step's
} output_row;

typedef struct {
    int32_t *tokens, *fed;
    row_logprobs *logprobs;
    op_time *op_times;
    float **inputs;  // [op_count], for a step with taps: where each operation's input goes, or NULL
} step_outputs;

typedef struct route route;
typedef struct seat_block seat_block;

// What experts.h works on.
typedef struct {
    float *scores;  // [token][scores_stride]
    uint32_t scores_stride;
    route *routes;                // [token][active_experts], the best first
    uint32_t loads[MAX_EXPERTS];  // how many of them go to each expert
    _Atomic uint64_t *counts;     // [layer][expert], since loading; any thread may read them
    seat_block *blocks;
    uint32_t block_count;
    // One row for each seat. The inputs of gate and up lie in `outputs`.
    packed_input gate_up_input, down_input;
    float *gated, *outputs;
} routing;

typedef struct {
    const cpu_kernels *kernels;
    const pool *pages;
    team *workers;
    loaded_program code;
    step_limits limits;
    uint32_t logits_stride;
    link_set links;  // has no ranks until it has joined

    slot_state *slots;
    int32_t *histories;  // [slot][limits.context]

    // One row for each token: see program.h. `projected` is q, k and v before their heads are finished.
    float *residual, *projected, *query, *mixed, *gated, *logits;
    float *turns;  // [token][head_size]: RoPE's cosines, then its sines
    // For one rank of several: its product as [token][hidden], or logits as [rank][output][share_stride].
    float *shares;
    uint32_t share_stride;
    routing experts;
    packed_input input;
    uint8_t *scratch;  // [member][scratch_bytes]
    size_t scratch_bytes;
    uint32_t *uses;  // [member][logits_stride], for the sampler

    // The step in progress.
    uint32_t token_count, output_count, page_span_count, query_span_count;
    int32_t *tokens;
    uint32_t *positions;
    output_row *outputs;
    span *page_spans;   // tokens that share a page
    span *query_spans;  // query rows that share a tile
    bool tapped;
    step_outputs results;
} forward;

// Places the buffers in `memory`, once `kernels`, `code` and `limits` are set.
void forward_lay_out(forward *self, uint32_t team_size, layout *memory);
void forward_set_slot(forward *self, uint32_t slot, const sampler *settings, const int32_t *history,
                      uint32_t history_length);

slot_view forward_view_slot(const forward *self, uint32_t slot);

// `batch` has no stand-ins left. It and `results` must stay valid until the step's last operation has run.
void forward_begin(forward *self, const step *batch, step_outputs results);
// Only a collective operation can fail.
status forward_run_op(forward *self, uint32_t index);

// The rest is for the operations.

enum {
    // A product's tokens are taken in blocks whose inputs stay in the second-level cache.
    TOKEN_BLOCK_BYTES = 384 << 10,
    // Below this many tokens, work that is small for each token costs less than sharing it out.
    SHARED_TOKENS = 4,
};

static inline void *forward_scratch(const forward *self, uint32_t member) {
    return self->scratch + member * self->scratch_bytes;
}

static inline void forward_run_light_tasks(const forward *self, uint32_t task_count, team_task *run,
                                           void *context) {
    if (self->token_count >= SHARED_TOKENS) {
        team_run(self->workers, task_count, run, context);
    } else {
        for (uint32_t task = 0; task < task_count; task++) run(context, task, 0);
    }
}

// The size of the even blocks for a product of at least one token: a whole number of tiles.
static inline uint32_t forward_block_tokens(const forward *self, uint32_t token_count, uint32_t columns) {
    uint32_t blocks =
        (uint32_t)DIVIDE_UP((size_t)token_count * columns * sizeof(uint16_t), TOKEN_BLOCK_BYTES);
    return ROUND_UP(DIVIDE_UP(token_count, blocks), self->kernels->tile_rows);
}
