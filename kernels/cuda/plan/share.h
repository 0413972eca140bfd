// How the two roles divide one GPU's SMs. Decoding leans on memory and prefill on arithmetic, so side by side
// they do more than in turns, and a long prompt no longer holds up the streams.
//
// At level 0 a step has every SM. At levels 1 to 4 decoding has about a fifth, a quarter, a half and three
// quarters of them, and prefill the rest.
#pragma once

#include "common/compute/step.h"

enum { SHARE_LEVELS = 5 };

// Zero to start.
typedef struct {
    uint32_t prefill_steps, decode_steps;  // in flight
    uint32_t prefill_level;                // of the newest prefill step
    uint32_t decode_need;                  // the highest level that the newest decode step could use well
    uint32_t squeeze;                      // levels taken from decoding because prefill is not keeping up
    int64_t counted_us, period_start_us, busy_us;  // how much of this period prefill has been at work
} share_policy;

// 0 if the GPU is too small to divide.
uint32_t share_prefill_sms(uint32_t sm_count, uint32_t level);

// Each start gives the step's level. `blocks` is the number of KV blocks that the step reads in each layer.
uint32_t share_start_prefill(share_policy *self, uint32_t tokens, prefill_load load, int64_t now_us);
uint32_t share_start_decode(share_policy *self, uint32_t tokens, uint64_t blocks);
void share_end_prefill(share_policy *self, int64_t now_us);
void share_end_decode(share_policy *self);
