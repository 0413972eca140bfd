// One run of a program over a batch. The same structure covers prefill chunks, decoding, replay, scoring and
// the verification of drafts.
#pragma once

#include <stdint.h>

enum {
    STEPS_IN_FLIGHT = 2,
    MAX_DRAFTS = 15,
    DRAFT_STEPS_IN_FLIGHT = STEPS_IN_FLIGHT * (MAX_DRAFTS + 1),
    MAX_TOP_LOGPROBS = 20,
    // In place of a token id: the token drawn for the slot's latest output row, perhaps by a step in flight.
    // Rows after a rejected draft do not count.
    TOKEN_LAST_DRAWN = -1,
    // In place of each of a sequence's last ids: what the paired executor was fed or drew for that position.
    TOKEN_FROM_PARTNER = -2,
};

// What an executor is sized for. No step may exceed these.
typedef struct {
    uint32_t sequences;  // in one step; also the number of slots
    uint32_t tokens;     // in one step
    uint32_t outputs;    // rows with logits in one step; 0 for a program that only makes KV
    uint32_t context;    // positions in one sequence
} step_limits;

typedef struct {
    uint32_t slot;          // names the sampler and history; unused by a program that only makes KV
    uint32_t start;         // position of tokens[0]; KV below it is already in the pages
    uint32_t token_count;   // at least 1
    uint32_t output_count;  // the last this many tokens each get an output row
    const int32_t *tokens;  // [token_count]; also written to the slot's history
    const uint32_t *pages;  // the page table, covering positions 0 to start + token_count - 1
    // [output_count] or NULL. A row with an id of 0 or more reports that token instead of drawing one.
    const int32_t *forced;
    // [output_count][DIVIDE_UP(vocabulary, 32)] or NULL. Bit id % 32 of word id / 32 allows the token `id`.
    const uint32_t *masks;
    // The drafts in the target's latest step for this sequence, if the host has not seen its result. `start`
    // and `pages` assume that all were accepted, and the device moves back by those that were not: see
    // relay.h.
    uint32_t unverified;
    uint32_t partner_slot;  // the same sequence's slot in the paired executor
} step_sequence;

// What else an engine has to do, as it launches a prefill step. It guides the division of a device between
// the roles.
typedef struct {
    uint64_t waiting_tokens;  // of prompts, behind this step
    uint32_t streams;         // sequences that are generating, even if they have no step in flight
} prefill_load;

typedef struct {
    const step_sequence *sequences;
    uint32_t sequence_count;
    prefill_load load;
    bool want_logits;   // for evaluation and tests: slow
    bool want_profile;  // for benchmarks
    // For calibration, which runs one layer at a time: a program with BF16 weights, no OP_EMBED and no head.
    // [the step's tokens][hidden] or NULL. The residual starts as this, and the result has the taps.
    const float *residual;
} step;

// Log probabilities are those of the model's own logits, before any bias, penalty, mask or temperature.
typedef struct {
    float logprob;                         // of the row's token
    int32_t top_tokens[MAX_TOP_LOGPROBS];  // likeliest first, lower id first among equals
    float top_logprobs[MAX_TOP_LOGPROBS];
} row_logprobs;

typedef struct {
    float prepare_ms;  // readying the input: norm, rotation, rounding, and finishing the operation before
    float main_ms;
} op_time;

// Output rows are in the order of the step's sequences. Valid until the executor's next launch.
typedef struct {
    uint32_t output_count;
    const int32_t *tokens;  // [output_count]
    const int32_t *fed;     // [output_count]: each row's input; set for sequences with TOKEN_FROM_PARTNER
    const row_logprobs *logprobs;  // [output_count]; set for rows whose sampler has want_logprobs
    const float *logits;           // [output_count][vocabulary], with want_logits
    const op_time *op_times;       // [op_count], with want_profile
    // The taps. `inputs` is [op_count]: what the matrix of each OP_QKV, OP_ATTENTION_OUT, OP_GATE_UP, OP_DOWN
    // and OP_ROUTE multiplied, as [token][column] and to BF16 or better, and NULL for other operations.
    const float *const *inputs;
    const float *residual;  // [token][hidden], after the last operation
} step_result;
