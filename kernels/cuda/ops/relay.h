// Amends an uploaded step as common/compute/relay.h defines. It runs before the step's graph, and only if
// some sequence follows unverified drafts or takes tokens from the partner.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct {
    uint32_t first_token, token_count, first_output, output_count;
    uint32_t page_table;  // as in its query tiles
    uint32_t unverified, partner_slot;
} relayed_sequence;

typedef struct {
    const relayed_sequence *sequences;
    uint32_t sequence_count;
    step_token *tokens;
    const uint32_t *pages;
    query_tile *tiles[MAX_WINDOWS];
    uint32_t tile_counts[MAX_WINDOWS];
    int32_t *fed;  // [output], in host memory
    device_slots own, partner;
    bool drafts;
    uint32_t vocabulary;
} relay_arguments;

status relay_launch(const launch_site *site, const relay_arguments *arguments);

#ifdef __cplusplus
}
#endif
