// Whether the lookup would have been right is known for every token, drafted or not. So each sequence
// measures its own acceptance for free, separately for short and long matches.
//
// With a step in flight, it guesses that the step's draws continue the match, and drafts what comes after
// them.
#include "common/base/numbers.h"
#include "decode-node/drafter.h"
#include "decode-node/request.h"

enum {
    BUCKETS = 4096,
    CANDIDATES = 32,     // earlier occurrences of a pair of tokens that one search compares
    LONGEST_MATCH = 32,  // longer matches are no more telling
    MATCH_CLASSES = 5,
};

// By class: matches of 2, 3 to 4, 5 to 8, 9 to 16 and more tokens.
static const float prior_chances[MATCH_CLASSES] = {0.25F, 0.45F, 0.7F, 0.85F, 0.93F};
static const float PRIOR_TRIALS = 4, MEMORY = 0.97F;

// A position stands for the pair of tokens before it, so 0 can mean none.
typedef struct {
    uint32_t latest[BUCKETS];
    VECTOR(uint32_t) earlier;  // for each position followed so far, the one before it in its bucket
    uint32_t source, matched;  // the tokens before `source` match the sequence's last `matched`
    uint32_t guessed;          // the tokens that the step in flight yields if they continue the match
    float hits[MATCH_CLASSES], trials[MATCH_CLASSES];
} lookup_state;

static uint32_t match_class(uint32_t matched) {
    return matched <= 2 ? 0 : MIN(31U - (uint32_t)__builtin_clz(matched - 1), MATCH_CLASSES - 1U);
}

static uint32_t *bucket_of(lookup_state *state, const int32_t *tokens, uint32_t position) {
    return &state->latest[mix64((uint64_t)tokens[position - 2] << 32 | (uint32_t)tokens[position - 1]) %
                          BUCKETS];
}

// Finds the longest match for the tokens before `end`, and the latest among equals.
static void search(lookup_state *state, const int32_t *tokens, uint32_t end) {
    state->matched = 0;
    uint32_t candidate = end >= 2 ? *bucket_of(state, tokens, end) : 0;
    for (uint32_t tried = 0; candidate != 0 && tried < CANDIDATES; tried++) {
        uint32_t matched = 0, most = MIN(candidate, LONGEST_MATCH);
        while (matched < most && tokens[candidate - 1 - matched] == tokens[end - 1 - matched]) matched++;
        if (matched >= 2 && matched > state->matched) {
            state->matched = matched;
            state->source = candidate;
        }
        candidate = state->earlier.items[candidate];
    }
}

static void index_position(lookup_state *state, const int32_t *tokens) {
    uint32_t position = (uint32_t)state->earlier.count;
    uint32_t *bucket = position >= 2 ? bucket_of(state, tokens, position) : NULL;
    VECTOR_PUSH(&state->earlier, bucket ? *bucket : 0);
    if (bucket) *bucket = position;
}

// Judges the prediction for the token at `position`, and makes the next.
static void observe(lookup_state *state, const int32_t *tokens, uint32_t position) {
    bool hit = state->matched > 0 && tokens[state->source] == tokens[position];
    if (state->matched > 0) {
        uint32_t class = match_class(state->matched);
        state->hits[class] = (state->hits[class] * MEMORY) + (float)hit;
        state->trials[class] = (state->trials[class] * MEMORY) + 1;
    }
    index_position(state, tokens);
    if (hit) {
        state->source++;
        state->matched++;
    } else {
        search(state, tokens, position + 1);
    }
}

// A match that runs into the end of the text continues a repetition.
static int32_t predict(const sequence *source, uint32_t index) {
    const lookup_state *state = source->draft_state;
    return source->tokens.items[state->source + index % (source->tokens.count - state->source)];
}

static uint32_t guess_yield(const sequence *source) {
    uint32_t accepted = 0;
    while (accepted < sequence_unverified_drafts(source) &&
           source->round[1 + accepted] == predict(source, accepted))
        accepted++;
    return accepted + (source->draws_in_flight > 0);
}

static void follow_sequence(sequence *source) {
    const int32_t *tokens = source->tokens.items;
    lookup_state *state = source->draft_state;
    if (!state) {
        source->draft_state = state = NEW(lookup_state);
        uint32_t prompt_length = source->request->base.token_count;
        while (state->earlier.count < prompt_length) index_position(state, tokens);
        search(state, tokens, prompt_length);
    }
    while (state->earlier.count < source->tokens.count)
        observe(state, tokens, (uint32_t)state->earlier.count);
    state->guessed = state->matched > 0 ? guess_yield(source) : 0;
}

static status follow(drafter *self, sequence *const *sequences, uint32_t count, double least_chance) {
    (void)self, (void)least_chance;
    for (uint32_t i = 0; i < count; i++) follow_sequence(sequences[i]);
    return STATUS_OK;
}

static double chance_after(const lookup_state *state, uint32_t matched) {
    uint32_t class = match_class(matched);
    return (state->hits[class] + PRIOR_TRIALS * prior_chances[class]) / (state->trials[class] + PRIOR_TRIALS);
}

static double foresight(const drafter *self, const sequence *source) {
    (void)self;
    const lookup_state *state = source->draft_state;
    double survival = state->matched > 0 || source->draws_in_flight == 0;
    for (uint32_t i = 0; i < state->guessed; i++) survival *= chance_after(state, state->matched + i);
    return survival;
}

static double chance(const drafter *self, const sequence *source, uint32_t index) {
    (void)self;
    const lookup_state *state = source->draft_state;
    return state->matched == 0 ? 0 : chance_after(state, state->matched + state->guessed + index);
}

static status propose(drafter *self, sequence *const *sequences, uint32_t count, bool *ready) {
    (void)self;
    for (uint32_t i = 0; i < count; i++) {
        sequence *each = sequences[i];
        const lookup_state *state = each->draft_state;
        for (uint32_t j = 0; j < each->draft_count; j++)
            each->round[1 + j] = predict(each, state->guessed + j);
    }
    *ready = true;
    return STATUS_OK;
}

static void forget(drafter *self, sequence *source) {
    (void)self;
    lookup_state *state = source->draft_state;
    free(state->earlier.items);
    free(state);
}

static void destroy(drafter *self) { free(self); }

drafter *lookup_drafter_create(void) {
    drafter *self = NEW(drafter);
    *self = (drafter){follow, foresight, chance, propose, NULL, forget, destroy, .runs_ahead = true};
    return self;
}
