// Guesses the tokens that a sequence will draw next. A guess changes how many tokens a step yields, and never
// which: see sequence.c. Drafts follow whatever the sequence's step in flight, if any, turns out to draw.
#pragma once

#include "common/engine/engine.h"
#include "decode-node/sequence.h"

typedef struct drafter drafter;

// The first member of each drafter's own state. It keeps what it knows of a sequence in `draft_state`.
struct drafter {
    // Catches up with the tokens that these sequences have gained, and moves any background work on. A
    // draft with no more than `least_chance` would not be taken.
    status (*follow)(drafter *self, sequence *const *sequences, uint32_t count, double least_chance);
    // The chance that it knows, or rightly guesses, what a followed sequence's step in flight yields.
    double (*foresight)(const drafter *self, const sequence *source);
    // The chance that draft number `index` is then accepted, if those before it are.
    double (*chance)(const drafter *self, const sequence *source, uint32_t index);
    // Writes each sequence's `draft_count` drafts, or TOKEN_FROM_PARTNER in their place. Until it sets
    // *ready, call it again at each turn; sequences may leave meanwhile, and others without drafts may join.
    status (*propose)(drafter *self, sequence *const *sequences, uint32_t count, bool *ready);
    // Hears what became of a step's drafts, once the sequence has the tokens. May be NULL.
    void (*learn)(const step_part *part, uint32_t accepted);
    void (*forget)(drafter *self, sequence *source);
    void (*destroy)(drafter *self);
    // Whether propose() may be called with a step in flight, and is ready at once, unless a sequence with
    // drafts has a grammar.
    bool runs_ahead;
};

// Continues the latest earlier occurrence of the sequence's last few tokens. It needs no model.
drafter *lookup_drafter_create(void);
// Runs a small model with the request's own sampler, and so with the same noise.
drafter *model_drafter_create(const draft_model *source);
