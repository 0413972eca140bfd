// How a step takes up where steps in flight leave off, with no word from the host: defined here for every
// backend. Just before a step runs, each of its sequences moves back by the drafts that the target rejected,
// and its stand-in tokens are replaced.
//
//   the step before   fed     A  b  c  d          b, c and d are drafts
//                     drawn      b  X  ?  ?       c is wrong, so two are rejected
//   this step         as launched         *  e  f
//                     as run        X  e  f
#pragma once

#include "common/base/numbers.h"
#include "common/compute/step.h"

// What the last rows of a slot's latest step with outputs drew.
typedef struct {
    uint32_t position;               // that the last row drew for
    int32_t tokens[1 + MAX_DRAFTS];  // tokens[i] is for position - i
} slot_draws;

// For the row that draws for `position`, and is followed by `later_rows` more of its sequence.
SHARED_INLINE void slot_draws_record(slot_draws *self, uint32_t position, uint32_t later_rows,
                                     int32_t token) {
    if (later_rows <= MAX_DRAFTS) self->tokens[later_rows] = token;
    if (later_rows == 0) self->position = position;
}

typedef struct {
    const slot_draws *draws;
    const int32_t *history;
} slot_view;

// One sequence's slots, as the steps before have left them. `partner` may be empty if nothing names it.
typedef struct {
    slot_view own, partner;
    bool drafts;          // `own` is a draft model's, and `partner` its target's
    uint32_t vocabulary;  // of the model that is about to run
} relay;

// How many of the target's last `unverified` drafts are rejected: the first wrong one, and all after it.
SHARED_INLINE uint32_t relay_rejected(const relay *self, uint32_t unverified) {
    if (unverified == 0) return 0;
    slot_view target = self->drafts ? self->partner : self->own;
    uint32_t last = target.draws->position, rejected = MIN(unverified, last);
    while (rejected > 0 && target.draws->tokens[rejected] == target.history[last - rejected]) rejected--;
    return rejected;
}

// What `token` stands for at `position`, which has already moved back. A draft model reads 0 in place of an
// id that it lacks, which costs no more than wrong drafts.
SHARED_INLINE int32_t relay_token(const relay *self, uint32_t rejected, int32_t token, uint32_t position) {
    if (token == TOKEN_LAST_DRAWN) return self->own.draws->tokens[self->drafts ? 0 : rejected];
    if (token != TOKEN_FROM_PARTNER) return token;
    const slot_draws *draws = self->partner.draws;
    uint32_t newest = self->drafts ? rejected : 0;
    token = position + newest == draws->position ? draws->tokens[newest] : self->partner.history[position];
    return (uint32_t)token < self->vocabulary ? token : 0;
}

// All of the above, for a backend that runs on the host. `tokens` is the sequence's own array.
static inline void relay_sequence(const relay *self, step_sequence *sequence, int32_t *tokens) {
    uint32_t rejected = relay_rejected(self, sequence->unverified);
    sequence->start -= rejected;
    for (uint32_t i = 0; i < sequence->token_count; i++)
        tokens[i] = relay_token(self, rejected, tokens[i], sequence->start + i);
}

// Stand-ins for the partner's tokens always run to the end of a sequence.
static inline bool sequence_takes_from_partner(const step_sequence *sequence) {
    return sequence->tokens && sequence->tokens[sequence->token_count - 1] == TOKEN_FROM_PARTNER;
}

// Whether a step of a paired executor must wait for all that its partner was given before. A draft model's
// always does, or it might overwrite drafts that the target has yet to take.
static inline bool step_follows_partner(const step *batch, bool drafts) {
    bool follows = drafts;
    for (uint32_t i = 0; !follows && i < batch->sequence_count; i++)
        follows = sequence_takes_from_partner(&batch->sequences[i]);
    return follows;
}
