#include "decode-node/speculator.h"

#include <math.h>

#include "common/base/numbers.h"
#include "decode-node/request.h"

// Costs are relative to a plain step, so one is timed every so many steps: seldom, once its time is steady.
enum { LEAST_PLAIN_INTERVAL = 4, MOST_PLAIN_INTERVAL = 64 };
static const double STEADY_SHARE = 0.15;

static const double MARGIN = 1.1;  // by which a draft must pay
static const double PRIOR_DRAFTS = 2;
// A step with drafts outweighs older ones quickly. Plain steps let the prior return slowly, so that a cost
// that was measured at a bad moment does not end speculation for good.
static const double DRAFT_MEMORY = 0.9, PLAIN_MEMORY = 0.998;
// Other work only ever makes a step slower, so a quick one counts for more.
static const double SLOWER_PLAIN_WEIGHT = 0.25, QUICKER_PLAIN_WEIGHT = 0.75;
// About how long a device idles while a result passes through the host and the next step is launched.
static const double HOST_ROUND_TRIP_US = 100;
// What fresh drafts would have gained, as a share of a step, where a guess at the step in flight was wrong.
// It is small because the token that breaks a match seldom starts a good one.
static const double FORGONE_GAIN = 0.05;

void speculator_init(speculator *self, drafter *source, uint32_t max_drafts) {
    *self = (speculator){.drafter = source, .max_drafts = MIN(max_drafts, MAX_DRAFTS)};
}

void speculator_free(speculator *self) { self->drafter->destroy(self->drafter); }

void speculator_forget(speculator *self, sequence *source) {
    if (source->draft_state) self->drafter->forget(self->drafter, source);
    source->draft_state = NULL;
}

void speculator_learn(const speculator *self, const step_part *part, uint32_t accepted) {
    if (self->drafter->learn && part->draft_count > 0 && part->sequence->draft_state)
        self->drafter->learn(part, accepted);
}

static uint32_t batch_class(uint32_t sequences) {
    return sequences == 1 ? 0 : 32 - (uint32_t)__builtin_clz(sequences - 1);
}

// What one more draft adds to a step, as a share of a plain one.
static double cost_of_draft(const speculator *self, uint32_t sequences) {
    const draft_cost *cost = &self->costs[batch_class(sequences)];
    double prior = MIN(0.1, 0.5 / sequences);
    return (cost->extra_steps + PRIOR_DRAFTS * prior) / (cost->drafts + PRIOR_DRAFTS);
}

// A step always yields one token more than it accepts.
static uint32_t drafts_that_fit(const sequence *source) {
    return source->request->length_limit - source->launched - 2;
}

// `reach` starts as each sequence's foresight, and goes on as the chance that all its drafts are accepted.
static uint32_t deal_drafts(const speculator *self, sequence *const *sequences, uint32_t count, uint32_t room,
                            double *reach) {
    double cost = cost_of_draft(self, count), expected_tokens = count;
    uint32_t total = 0;
    for (uint32_t index = 0; index < self->max_drafts; index++) {
        for (uint32_t i = 0; i < count && total < room; i++) {
            sequence *each = sequences[i];
            if (each->draft_count < index || index >= drafts_that_fit(each)) continue;
            reach[i] *= self->drafter->chance(self->drafter, each, index);
            double tokens_per_step = expected_tokens / (1 + cost * total);
            if (reach[i] <= MARGIN * cost * tokens_per_step) continue;
            if (!sequence_grow(each, each->launched + index + 1)) continue;
            expected_tokens += reach[i];
            each->draft_count++;
            total++;
        }
    }
    return total;
}

// Waiting idles the device. Launching ahead wastes the drafts that follow a wrong guess, and forgoes better
// ones. So a fast GPU seldom waits, and a CPU nearly always does.
static bool should_wait(const speculator *self, sequence *const *sequences, uint32_t count) {
    const drafter *source = self->drafter;
    double cost = cost_of_draft(self, count), lost_steps = 0;
    for (uint32_t i = 0; i < count; i++) {
        const sequence *each = sequences[i];
        if (each->draft_count > 0 && (each->matcher || !source->runs_ahead)) return true;
        double foresight = source->foresight(source, each);
        if (each->draft_count > 0 || (sequence_unverified_drafts(each) > 0 && foresight > 0))
            lost_steps += (1 - foresight) * (cost * each->draft_count + FORGONE_GAIN / count);
    }
    return lost_steps * self->plain_us > HOST_ROUND_TRIP_US;
}

status speculator_plan(speculator *self, sequence *const *sequences, uint32_t count, uint32_t room,
                       bool step_in_flight, draft_plan *out) {
    *out = (draft_plan){};
    if (self->max_drafts == 0 || count > SPECULATION_MAX_SEQUENCES) return STATUS_OK;
    double least_chance = MARGIN * cost_of_draft(self, count) * count;
    if (least_chance >= 1) return STATUS_OK;
    TRY(self->drafter->follow(self->drafter, sequences, count, least_chance));
    if (self->plain_sequences == 0 || self->steps_since_plain >= self->plain_interval) return STATUS_OK;

    double reach[SPECULATION_MAX_SEQUENCES];
    for (uint32_t i = 0; i < count; i++) reach[i] = self->drafter->foresight(self->drafter, sequences[i]);
    out->drafts = deal_drafts(self, sequences, count, room, reach);
    out->waits = step_in_flight && should_wait(self, sequences, count);
    for (uint32_t i = 0; out->waits && i < count; i++) sequences[i]->draft_count = 0;
    return STATUS_OK;
}

void speculator_note_launch(speculator *self, uint32_t drafts) {
    self->steps_since_plain = drafts > 0 ? self->steps_since_plain + 1 : 0;
}

static void record_plain_step(speculator *self, uint32_t sequences, double duration_us) {
    double change_us = duration_us - self->plain_us;
    bool comparable = sequences == self->plain_sequences;
    if (!comparable || fabs(change_us) > STEADY_SHARE * self->plain_us)
        self->plain_interval = LEAST_PLAIN_INTERVAL;
    else if (self->latest_had_drafts)
        self->plain_interval = MIN(2 * self->plain_interval, MOST_PLAIN_INTERVAL);
    self->plain_us += change_us * (!comparable     ? 1
                                   : change_us > 0 ? SLOWER_PLAIN_WEIGHT
                                                   : QUICKER_PLAIN_WEIGHT);
    self->plain_sequences = sequences;
}

void speculator_record(speculator *self, uint32_t sequences, uint32_t drafts, int64_t duration_us) {
    if (sequences > SPECULATION_MAX_SEQUENCES) return;
    draft_cost *cost = &self->costs[batch_class(sequences)];
    bool comparable = sequences == self->plain_sequences;
    if (drafts == 0) record_plain_step(self, sequences, (double)MAX(duration_us, 1));
    self->latest_had_drafts = drafts > 0;
    if (drafts == 0) {
        *cost = (draft_cost){cost->extra_steps * PLAIN_MEMORY, cost->drafts * PLAIN_MEMORY};
        return;
    }
    if (!comparable) return;
    // A draft that seems to cost more than two whole steps was interrupted.
    double extra_steps = MIN(MAX(((double)duration_us / self->plain_us) - 1, 0), 2 * drafts);
    *cost = (draft_cost){(cost->extra_steps * DRAFT_MEMORY) + extra_steps,
                         (cost->drafts * DRAFT_MEMORY) + drafts};
}
