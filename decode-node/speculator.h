// Decides how many drafts each sequence gets in a step, from the drafter's chances and the measured cost of a
// wider step. A draft is taken only if it raises the tokens expected in a unit of time, so drafts dwindle as
// the batch grows, and stop where they would not pay. It also decides whether a step is launched ahead of the
// result before it, or does better to wait.
#pragma once

#include "decode-node/drafter.h"

enum {
    SPECULATION_MAX_SEQUENCES = 64,
    BATCH_CLASSES = 7,  // 1, 2, up to 4, and so on
};

// Sums that forget: what drafts have added to steps, in units of a plain step, and how many drafts that was.
typedef struct {
    double extra_steps, drafts;
} draft_cost;

typedef struct {
    drafter *drafter;
    uint32_t max_drafts;
    draft_cost costs[BATCH_CLASSES];
    // The time of a step with no drafts, for the latest batch size that had one.
    double plain_us;
    uint32_t plain_sequences, steps_since_plain;
    uint32_t plain_interval;  // the most steps with drafts before the next without
    bool latest_had_drafts;
} speculator;

// Takes over the drafter.
void speculator_init(speculator *self, drafter *source, uint32_t max_drafts);
void speculator_free(speculator *self);

typedef struct {
    uint32_t drafts;
    bool waits;  // for the step in flight, after which it must be planned again
} draft_plan;

// Sets the `draft_count` of sequences that have all caught up, at most `room` in all, and gives them the
// pages.
status speculator_plan(speculator *self, sequence *const *sequences, uint32_t count, uint32_t room,
                       bool step_in_flight, draft_plan *out);
void speculator_note_launch(speculator *self, uint32_t drafts);
// Learns from a step of such sequences. The time includes that of drafting.
void speculator_record(speculator *self, uint32_t sequences, uint32_t drafts, int64_t duration_us);
void speculator_learn(const speculator *self, const step_part *part, uint32_t accepted);
// Call before releasing a sequence.
void speculator_forget(speculator *self, sequence *source);
