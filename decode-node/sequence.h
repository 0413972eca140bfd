// One choice of a request: its tokens, its page table and its place in the steps that are in flight.
//
//   position   0 ... boundary ... launched ... tokens.count
//              KV from prefill | in a step, or done | known, still to launch
//
// While a step that draws is in flight, `launched` is where the next step starts if every draft is accepted,
// and that step feeds the sequence TOKEN_LAST_DRAWN. Each result takes its rejected drafts off again.
#pragma once

#include "common/base/memory.h"
#include "common/base/status.h"
#include "common/compute/step.h"
#include "common/engine/messages.h"

typedef struct decode_request decode_request;
typedef struct grammar_matcher grammar_matcher;

typedef struct {
    decode_request *request;
    uint32_t choice, slot;
    bool has_slot, finished;
    VECTOR(int32_t) tokens;  // the prompt, then the output
    // It holds those from the boundary's page on. The earlier ones are the request's.
    VECTOR(uint32_t) pages;
    uint32_t launched;
    uint32_t steps_in_flight;
    uint32_t draws_in_flight;  // one for each step that draws, and one for each of its drafts
    grammar_matcher *matcher;

    uint32_t draft_count;  // planned for its next step
    // The input of its latest step with drafts: one token, and then the drafts.
    int32_t round[1 + MAX_DRAFTS];
    uint32_t draft_slot;  // in the draft model
    void *draft_state;    // the drafter's
} sequence;

// What one step does for one sequence.
typedef struct {
    sequence *sequence;
    uint32_t start, output_count, draft_count;
    int32_t drafts[MAX_DRAFTS];
    bool scores;  // its outputs are the prompt's own tokens
} step_part;

// What is left in the step being planned beyond one token and one output for each sequence.
typedef struct {
    uint32_t tokens, outputs;
    uint32_t *masks;  // the next unused one
} step_room;

void sequence_init(sequence *self, decode_request *request, const choice_message *choice);
// The pages of its own that it needs for the tokens that it starts with, and taking them, which cannot fail.
uint32_t sequence_first_pages(const sequence *self);
void sequence_reserve(sequence *self);
// Once the request's KV and grammar are there. Fails if the ids received break the grammar.
status sequence_start(sequence *self);
// Gives back its pages and memory. No step in flight may name it.
void sequence_release(sequence *self);
void sequence_count_holds(const sequence *self, uint32_t *holders);

// How many more pages it needs if it runs to its limit.
uint32_t sequence_further_pages(const sequence *self);
// Whether it has anything for the next step.
bool sequence_wants_step(const sequence *self);
// Whether its next step cannot be built until the one in flight has ended.
bool sequence_awaits_result(const sequence *self);
// The drafts in its step in flight, when there is at most one such step.
static inline uint32_t sequence_unverified_drafts(const sequence *self) {
    return self->draws_in_flight - (self->draws_in_flight > 0);
}
// Whether all that it has to launch is its latest token, known or not.
bool sequence_is_caught_up(const sequence *self);
// The tokens still to replay or to score.
uint32_t sequence_backlog_tokens(const sequence *self);
// Makes the page table cover `position`, or returns false.
bool sequence_grow(sequence *self, uint32_t position);

// Describes its share of a step, and counts that as launched. Returns false if it has finished instead.
bool sequence_join_step(sequence *self, step_room *room, step_part *part, step_sequence *entry);
// Takes the outputs of its share, from `first_row` on, and reports them. Returns how many drafts were
// accepted.
uint32_t sequence_take_result(const step_part *part, const step_result *result, uint32_t first_row);
// Finishes a sequence that had no room for any token to begin with.
void sequence_finish_if_full(sequence *self);
