// A CTA holds one token's row in registers, as strips, and readies it. Meanwhile its last warp picks the
// experts and claims a place with each. Then the CTA writes the row to all of them. Bound by latency for few
// tokens, and by memory for many.
#include "kernels/cuda/ops/route.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/route_choice.cuh"
#include "kernels/cuda/device/routed_strip.cuh"
#include "kernels/cuda/ops/score.h"

namespace {

// By one warp of a further CTA.
DEVICE void prefetch_experts(const route_arguments &arguments) {
    const device_matrix &weights = arguments.weights;
    uint32_t own = choose_routes(arguments.choice, blockIdx.x).slot, rows = weights.rows / TILE_ROWS;
    for (uint32_t i = blockIdx.y - 1; i < arguments.choice.active * rows; i += arguments.prefetch_ctas) {
        uint32_t slot = __shfl_sync(ALL_LANES, own, i / rows);
        if (slot != NO_PLACE && lane_index() == 0)
            bulk_prefetch(matrix_tile(&weights, slot * rows + i % rows, 0),
                          arguments.prefetch_tiles * tile_bytes(&weights));
    }
}

// Whoever takes the first line of a further tile hands that tile out, before it waits for any other. So the
// wait is only ever for a CTA that is running. The whole warp must call this.
DEVICE Place claim_place(const route_arguments &arguments, uint32_t slot) {
    constexpr uint32_t MOST_POLLS = 1 << 22;
    const device_routes &routes = arguments.routes;
    uint32_t order = slot == NO_PLACE ? 0 : atomicAdd(&routes.tally->tokens[slot], 1),
             turn = order / arguments.target.tile_tokens;
    Place place = {slot, order - turn * arguments.target.tile_tokens};
    volatile uint32_t *published = further_tile(&routes, slot, turn);
    if (turn && place.line == 0) *published = arguments.held + atomicAdd(&routes.tally->tiles_added, 1);
    __syncwarp();
    for (uint32_t polls = 0; turn && (place.tile = *published) == 0; polls++)
        if (polls == MOST_POLLS) __trap();
    return place;
}

// By the lane of each route.
DEVICE void record(const route_arguments &arguments, const Route &route, const Place &place,
                   const Measures &measures) {
    uint32_t number = place.number(arguments.target);
    record_route(arguments.choice, arguments.routes, route, number, blockIdx.x, gridDim.x);
    measures.store(arguments.target, number);
}

// Brings the layer's counts into L2, so that adding to them need not wait for memory. By one warp.
DEVICE void warm_counts(const route_arguments &arguments) {
    for (uint32_t i = 4 * lane_index(); i < arguments.choice.experts; i += 4 * 32)
        have_ready(__ldcg(arguments.routes.tally->tokens + i), uint32_t(__ldcg(arguments.choice.totals + i)));
}

DEVICE bool is_in_step(const route_arguments &arguments) {
    return arguments.first_token + blockIdx.x < arguments.step->token_count;
}

// The last line of a parcel.
struct Label {
    Measures measures;
    float weights[MAX_ACTIVE_EXPERTS];
    uint8_t experts[MAX_ACTIVE_EXPERTS];
};
static_assert(sizeof(Label) <= TILE_COLUMNS);

DEVICE uint8_t *own_parcel(const route_arguments &arguments) {
    return arguments.parcels + blockIdx.x * arguments.parcel_bytes;
}

DEVICE Label &own_label(const route_arguments &arguments) {
    return *reinterpret_cast<Label *>(own_parcel(arguments) + arguments.parcel_bytes - TILE_COLUMNS);
}

template <bool ADDS, bool PACKS = false>
__global__ void __launch_bounds__(ADDS ? SCORE_MAX_COLUMNS / 16 + 32 : ROUTE_MAX_COLUMNS / 16)
    route_kernel(const __grid_constant__ route_arguments arguments, uint64_t *stamp) {
    __shared__ Place places[MAX_ACTIVE_EXPERTS];
    __shared__ Measures measures;
    release_next_kernel();
    if (!is_in_step(arguments)) return await_previous_kernel(stamp);
    bool chooses = threadIdx.x + 32 >= blockDim.x,
         records = chooses && lane_index() < arguments.choice.active;
    RoutedStrip<ADDS> strip = {arguments};
    if (threadIdx.x == 0) measures = {};
    if (!PACKS && chooses && !(blockIdx.x | blockIdx.y)) warm_counts(arguments);
    if (!blockIdx.y) strip.load_scales();
    await_previous_kernel(stamp);
    if (blockIdx.y) return chooses ? prefetch_experts(arguments) : void();

    if (threadIdx.x < strip_threads(arguments.weights)) strip.round(measures);
    Route route = {};
    Place place = {};
    if (chooses) route = choose_routes(arguments.choice, blockIdx.x);
    if (!PACKS && chooses) place = claim_place(arguments, route.slot);
    if (records) places[lane_index()] = place;
    __syncthreads();
    if constexpr (PACKS) {
        strip.store({.data = own_parcel(arguments), .tile_tokens = 1}, &place, 1);
        Label &label = own_label(arguments);
        if (records) label.weights[lane_index()] = route.weight, label.experts[lane_index()] = route.expert;
        if (threadIdx.x == 0) label.measures = measures;
    } else {
        strip.store(arguments.target, places, arguments.choice.active);
        if (records) record(arguments, route, place, measures);
    }
}

constexpr uint32_t UNPACK_THREADS = 128;

// Follows a collective, and so starts only once the parcels are complete.
__global__ void __launch_bounds__(UNPACK_THREADS)
    unpack_kernel(const __grid_constant__ route_arguments arguments, uint64_t *stamp) {
    __shared__ Place places[MAX_ACTIVE_EXPERTS];
    release_next_kernel();
    await_previous_kernel(stamp);
    if (!is_in_step(arguments)) return;
    uint32_t active = arguments.choice.active;
    if (threadIdx.x < 32) {
        const Label &label = own_label(arguments);
        Route route = {0, NO_PLACE};
        if (lane_index() < active) {
            uint32_t expert = label.experts[lane_index()];
            route = {expert, find_slot(arguments.choice, expert), label.weights[lane_index()]};
        }
        Place place = claim_place(arguments, route.slot);
        if (lane_index() < active) {
            places[lane_index()] = place;
            record(arguments, route, place, label.measures);
        }
    }
    __syncthreads();
    for (uint32_t i = threadIdx.x; i < arguments.target.blocks * STRIP_LANES; i += UNPACK_THREADS) {
        uint4 chunk = reinterpret_cast<const uint4 *>(own_parcel(arguments))[i];
        for (const Place *place = places; place < places + active; place++)
            if (place->tile != NO_PLACE)
                store_line(input_lines(&arguments.target, place->tile, i / STRIP_LANES), place->line, chunk);
    }
}

Grid route_grid(const route_arguments &arguments, uint32_t rows) {
    constexpr uint32_t MOST_THREADS = ROUTE_MAX_COLUMNS / 16;
    return {{rows, 1 + arguments.prefetch_ctas}, MIN(strip_threads(arguments.weights) + 32, MOST_THREADS)};
}

}  // namespace

status route_launch(const launch_site *site, const route_arguments *arguments, uint32_t rows) {
    Grid grid = route_grid(*arguments, rows);
    return arguments->added.splits ? launch<route_kernel<true>>(site, grid, *arguments)
                                   : launch<route_kernel<false>>(site, grid, *arguments);
}

status route_pack_launch(const launch_site *site, const route_arguments *arguments, uint32_t rows) {
    return launch<route_kernel<false, true>>(site, route_grid(*arguments, rows), *arguments);
}

status route_unpack_launch(const launch_site *site, const route_arguments *arguments, uint32_t rows) {
    return launch<unpack_kernel>(site, {rows, UNPACK_THREADS}, *arguments);
}
