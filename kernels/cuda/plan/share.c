#include "kernels/cuda/plan/share.h"

#include "common/base/numbers.h"

enum {
    SM_UNIT = 8,  // in which Hopper's SMs can be divided
    PERIOD_US = 250000,
    // Prefill gets more SMs when it is busy for more of a period than this,
    // and gives them back under the next.
    CROWDED_PERCENT = 95,
    ROOMY_PERCENT = 45,
    // A step's load is its blocks, and this many for each token. A level is enough for BLOCKS_PER_LEVEL.
    BLOCKS_PER_TOKEN = 64,
    BLOCKS_PER_LEVEL = 24000,
    // From here on, short sequences make decoding as much a matter of arithmetic as prefill,
    // and turns are better.
    CROWD_TOKENS = 256,
    // Prefill has little waiting for it if a step is no longer than this, and then makes do with half the
    // SMs.
    SHORT_STEP_TOKENS = 3072,
    // The level for a few streams, and the one below it, for when about a second of prompts is waiting.
    LIGHT_LEVEL = 2,
    OVERLOAD_LEVEL = 1,
    OVERLOAD_TOKENS = 65536,
};

uint32_t share_prefill_sms(uint32_t sm_count, uint32_t level) {
    static const uint32_t percent[SHARE_LEVELS] = {100, 80, 73, 50, 25};
    return sm_count * percent[level] / 100 / SM_UNIT * SM_UNIT;
}

static void count_time(share_policy *self, int64_t now_us) {
    if (self->prefill_steps) self->busy_us += now_us - self->counted_us;
    self->counted_us = now_us;
    int64_t period_us = now_us - self->period_start_us;
    if (period_us < PERIOD_US) return;
    if (100 * self->busy_us > CROWDED_PERCENT * period_us && SHARE_LEVELS - 1 - self->squeeze > LIGHT_LEVEL)
        self->squeeze++;
    if (100 * self->busy_us < ROOMY_PERCENT * period_us && self->squeeze > 0) self->squeeze--;
    self->period_start_us = now_us;
    self->busy_us = 0;
}

uint32_t share_start_prefill(share_policy *self, uint32_t tokens, prefill_load load, int64_t now_us) {
    count_time(self, now_us);
    bool decoding = self->decode_steps || load.streams;
    self->prefill_steps++;
    uint32_t level = self->decode_need + (self->decode_need == LIGHT_LEVEL && tokens <= SHORT_STEP_TOKENS);
    if (load.waiting_tokens > OVERLOAD_TOKENS) level = MIN(level, OVERLOAD_LEVEL);
    self->prefill_level = decoding ? MIN(level, SHARE_LEVELS - 1 - self->squeeze) : 0;
    return self->prefill_level;
}

uint32_t share_start_decode(share_policy *self, uint32_t tokens, uint64_t blocks) {
    self->decode_steps++;
    self->decode_need = (uint32_t)MIN(
        LIGHT_LEVEL + (blocks + (uint64_t)BLOCKS_PER_TOKEN * tokens) / BLOCKS_PER_LEVEL, SHARE_LEVELS - 1);
    if (tokens >= CROWD_TOKENS && blocks < (uint64_t)BLOCKS_PER_TOKEN * tokens) self->decode_need = 0;
    return self->prefill_steps ? self->prefill_level : 0;
}

void share_end_prefill(share_policy *self, int64_t now_us) {
    count_time(self, now_us);
    self->prefill_steps--;
}

void share_end_decode(share_policy *self) { self->decode_steps--; }
