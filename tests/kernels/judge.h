// Judges the steps of one text against the reference. Wrong numbers give STATUS_DATA_LOSS.
#pragma once

#include "tests/kernels/reference.h"
#include "tests/kernels/session.h"

enum {
    MOST_STEP_TOKENS = 2000,
    RECENT_STEPS = 4,  // count_routes() may be as of any of the last this many
};

typedef struct {
    fixture *source;
    reference *expected;
    double tolerance;
    // Digests of each position's row, for CPU targets with and without a fused multiply-add.
    uint64_t *digests[2];
    float *residual;  // for a step with taps

    // For the target in progress.
    uint64_t *known_digests;  // NULL if its bits may depend on the batch
    uint64_t digest;          // of every row so far
    double largest_error;
    uint64_t counted_steps, route_counts[RECENT_STEPS][FIXTURE_MAX_LAYERS * MAX_EXPERTS];
} judge;

// Its memory is the fixture's.
judge *judge_create(fixture *source);
void judge_begin(judge *self, const target *where);
// Runs a step whose sequences are stretches of the text, and does not check it.
status judge_run(judge *self, const session *on, executor *runner, step batch, step_result *result);
// Runs it on the main executor, and checks its logits or its taps.
status judge_step(judge *self, const session *on, step batch);
// Checks the logits of a step that the caller ran, whose rows should be those of `meant`.
status judge_logits(judge *self, const step *meant, const step_result *result);
// count_routes(), after the steps so far.
status judge_route_counts(const judge *self, const session *on);
// measure(), which must leave room for every weight.
status judge_measure(const judge *self, const session *on, const step_limits *limits);
