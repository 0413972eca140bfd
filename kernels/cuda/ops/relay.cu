// One warp amends one sequence: a lane for each token, and then for each query tile. Attention was planned
// for every page that the sequence could see from any start, and masks those that it turns out not to. Bound
// by the latency of a few dependent loads.
#include "kernels/cuda/ops/relay.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/primitives.cuh"

namespace {

constexpr uint32_t THREADS = 32;

DEVICE slot_view view_slot(const device_slots &slots, uint32_t slot) {
    if (!slots.draws) return {};
    return {slots.draws + slot, slots.history + size_t(slot) * slots.context};
}

__global__ void __launch_bounds__(THREADS)
    relay_kernel(const __grid_constant__ relay_arguments arguments, uint64_t *stamp) {
    await_previous_kernel(stamp);
    relayed_sequence sequence = arguments.sequences[blockIdx.x];
    step_token *tokens = arguments.tokens + sequence.first_token;
    relay slots = {view_slot(arguments.own, tokens[0].slot),
                   view_slot(arguments.partner, sequence.partner_slot), arguments.drafts,
                   arguments.vocabulary};
    uint32_t rejected = relay_rejected(&slots, sequence.unverified);

    uint32_t silent_tokens = sequence.token_count - sequence.output_count;
    for (uint32_t i = threadIdx.x; i < sequence.token_count; i += THREADS) {
        step_token &token = tokens[i];
        token.position -= rejected;
        token.page = arguments.pages[sequence.page_table + token.position / PAGE_TOKENS];
        token.id = relay_token(&slots, rejected, token.id, token.position);
        if (i >= silent_tokens) arguments.fed[sequence.first_output + i - silent_tokens] = token.id;
    }
    for (uint32_t window = 0; window < MAX_WINDOWS && rejected > 0; window++) {
        for (uint32_t i = threadIdx.x; i < arguments.tile_counts[window]; i += THREADS) {
            query_tile &tile = arguments.tiles[window][i];
            if (tile.page_table == sequence.page_table) tile.position -= rejected;
        }
    }
}

}  // namespace

status relay_launch(const launch_site *site, const relay_arguments *arguments) {
    return launch<relay_kernel>(site, {arguments->sequence_count, THREADS}, *arguments);
}
