// A CTA holds one token's row in registers, as strips, and readies it. Meanwhile its last warp picks the
// experts and claims a place with each. Then the CTA writes the row to all of them. Bound by latency for few
// tokens, and by memory for many.
#include "kernels/cuda/ops/route.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/rounding.cuh"
#include "kernels/cuda/ops/score.h"

namespace {

constexpr int LANE_FOURS = MAX_EXPERTS / 128;

// A score in an order that integers keep, with its last eight bits given up to the expert's number, so that
// no two are equal. 0 is left for experts that do not exist.
DEVICE uint32_t score_key(float score, uint32_t expert) {
    static_assert(MAX_EXPERTS == 256);
    uint32_t bits = __float_as_uint(score);
    return (max(bits >> 31 ? ~bits : bits | 1U << 31, 256U) | 255) - expert;
}

DEVICE float key_score(uint32_t key) { return __uint_as_float(key >> 31 ? key & ~(1U << 31) : ~key); }
DEVICE uint32_t key_expert(uint32_t key) { return ~key & 255; }

DEVICE uint32_t lane_expert(int four, int b) { return 128 * four + 4 * lane_index() + b; }

DEVICE void load_keys(uint32_t (&keys)[LANE_FOURS][4], const route_arguments &arguments) {
    constexpr uint32_t AT_ONCE = 4;
    const matrix_product &scores = arguments.scores;
    const float *row = static_cast<const float *>(scores.data) + size_t(blockIdx.x) * scores.width;
#pragma unroll
    for (int t = 0; t < LANE_FOURS; t++) {
        float sums[4] = {};
#pragma unroll 1
        for (uint32_t done = 0; done < scores.splits && lane_expert(t, 0) < arguments.experts;
             done += AT_ONCE) {
            float parts[AT_ONCE][4] = {};
#pragma unroll
            for (uint32_t i = 0; i < AT_ONCE; i++)
                if (done + i < scores.splits)
                    load_four(parts[i], row + (done + i) * scores.split_elements + lane_expert(t, 0));
#pragma unroll
            for (uint32_t i = 0; i < 4 * AT_ONCE; i++) sums[i % 4] += parts[i / 4][i % 4];
        }
#pragma unroll
        for (int b = 0; b < 4; b++)
            keys[t][b] = lane_expert(t, b) < arguments.experts ? score_key(sums[b], lane_expert(t, b)) : 0;
    }
}

struct Route {
    uint32_t expert, slot;  // the slot is NO_PLACE if the expert is not here
    float weight;
};

DEVICE uint32_t find_slot(const route_arguments &arguments, uint32_t expert) {
    return arguments.slots ? __ldg(arguments.slots + expert) : expert;
}

// Lane r gets the token's route r.
DEVICE Route choose_routes(const route_arguments &arguments) {
    uint32_t keys[LANE_FOURS][4], own = 0, first = 0, latest = 0;
    load_keys(keys, arguments);
#pragma unroll 1
    for (uint32_t route = 0; route < arguments.routes.active; route++) {
        // The least step down from the latest key. For those already taken it wraps round.
        uint32_t gap = UINT32_MAX;
        FOR_STRIP(LANE_FOURS) gap = min(gap, latest + ~keys[t][b]);
        latest -= 1 + __reduce_min_sync(ALL_LANES, gap);
        first = max(first, latest);
        if (lane_index() == route) own = latest;
    }
    auto weigh = [&](uint32_t key) {
        return key ? fast_exp2((key_score(key) - key_score(first)) * LOG2_E) : 0;
    };
    float weight = weigh(own), total = weight;
    if (!arguments.normalize) FOR_STRIP(LANE_FOURS) total += weigh(keys[t][b] < latest ? keys[t][b] : 0);
    uint32_t expert = key_expert(own);
    return {expert, own ? find_slot(arguments, expert) : NO_PLACE,
            weight * fast_reciprocal(lanes_sum<32>(total))};
}

// By one warp of a further CTA.
DEVICE void prefetch_experts(const route_arguments &arguments) {
    const device_matrix &weights = arguments.weights;
    uint32_t own = choose_routes(arguments).slot, rows = weights.rows / TILE_ROWS;
    for (uint32_t i = blockIdx.y - 1; i < arguments.routes.active * rows; i += arguments.prefetch_ctas) {
        uint32_t slot = __shfl_sync(ALL_LANES, own, i / rows);
        if (slot != NO_PLACE && lane_index() == 0)
            bulk_prefetch(matrix_tile(&weights, slot * rows + i % rows, 0),
                          arguments.prefetch_tiles * tile_bytes(&weights));
    }
}

struct Place {
    uint32_t tile, line;  // the tile is NO_PLACE if there is none

    DEVICE uint32_t number(const matrix_input &input) const {
        return tile == NO_PLACE ? NO_PLACE : tile * input.tile_tokens + line;
    }
};

// Whoever takes the first line of a further tile hands that tile out, before it waits for any other. So the
// wait is only ever for a CTA that is running. The whole warp must call this.
DEVICE Place claim_place(const route_arguments &arguments, uint32_t slot) {
    constexpr uint32_t MOST_POLLS = 1 << 22;
    const device_routes &routes = arguments.routes;
    if (gridDim.x == 1) {  // a lone token has nobody to take turns with
        if (slot != NO_PLACE) routes.tally->tokens[slot] = 1;
        return {slot, 0};
    }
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

DEVICE uint32_t product_row(uint32_t route) { return route * gridDim.x + blockIdx.x; }

// By the lane of each route.
DEVICE void record_route(const route_arguments &arguments, const Route &route, uint32_t place, float scale,
                         int32_t byte_sum) {
    const device_routes &routes = arguments.routes;
    atomicAdd(reinterpret_cast<unsigned long long *>(arguments.totals + route.expert), 1);
    routes.places[blockIdx.x * routes.active + lane_index()] = place;
    routes.weights[blockIdx.x * routes.active + lane_index()] = route.weight;
    if (place == NO_PLACE) return;
    routes.targets[place] = product_row(lane_index());
    arguments.target.token_scales[place] = scale;
    arguments.target.token_sums[place] = INT4_ZERO * byte_sum;
}

// Brings the layer's counts into L2, so that adding to them need not wait for memory. By one warp.
DEVICE void warm_counts(const route_arguments &arguments) {
    for (uint32_t i = 4 * lane_index(); i < arguments.experts; i += 4 * 32)
        have_ready(__ldcg(arguments.routes.tally->tokens + i), uint32_t(__ldcg(arguments.totals + i)));
}

DEVICE bool is_in_step(const route_arguments &arguments) {
    return arguments.first_token + blockIdx.x < arguments.step->token_count;
}

// The last line of a parcel.
struct Label {
    float weights[MAX_ACTIVE_EXPERTS], scale;
    int32_t byte_sum;
    uint8_t experts[MAX_ACTIVE_EXPERTS];
};
static_assert(sizeof(Label) <= TILE_COLUMNS);

DEVICE uint8_t *own_parcel(const route_arguments &arguments) {
    return arguments.parcels + blockIdx.x * arguments.parcel_bytes;
}

DEVICE Label &own_label(const route_arguments &arguments) {
    return *reinterpret_cast<Label *>(own_parcel(arguments) + arguments.parcel_bytes - TILE_COLUMNS);
}

// One thread's strip of the token's input.
template <bool ADDS>
struct RoutedStrip {
    const route_arguments &arguments;
    uint32_t column = strip_column(threadIdx.x);
    float values[4][4] = {}, scales[4][4] = {}, factor = 0;
    uint4 chunk = {};

    // Before the wait.
    DEVICE void load_scales() {
        if (column >= arguments.weights.columns) return;
#pragma unroll
        for (int t = 0; t < 4; t++) load_four_constant(scales[t], arguments.column_scales + column + 32 * t);
        have_ready(scales[0][0], scales[1][0], scales[2][0], scales[3][0]);
    }

    // Gives the token's scale.
    DEVICE float round(uint32_t threads) {
        const device_matrix &weights = arguments.weights;
        if (column < weights.columns) {
            load_residual(values, arguments.residual, blockIdx.x, column);
            if constexpr (ADDS) {
                add_product<true>(values, arguments.added, blockIdx.x, column);
                store_residual(arguments.residual, blockIdx.x, column, values);
            }
        }
        float squares = sum_of_squares(values),
              largest = ready_strip(values, scales, weights.format, weights.columns);
        cta_max_and_sum<true>(largest, squares, threads);
        Rounding rounding(weights.format, weights.columns, largest,
                          inverse_norm(squares, weights.columns, arguments.norm_epsilon),
                          weights.format != WEIGHTS_BF16);
        factor = rounding.factor;
        chunk = round_strip(values, weights.format, factor);
        return rounding.scale;
    }

    DEVICE void store(const matrix_input &target, const Place *places, uint32_t count) const {
        const weight_format format = arguments.weights.format;
        if (column >= ROUND_UP(arguments.weights.columns, COLUMN_UNIT)) return;
        uint32_t block = column / TILE_COLUMNS * INPUT_BLOCKS(format);
        if (INPUT_BLOCKS(format) == 1) {
#pragma unroll 4
            for (uint32_t i = 0; i < count; i++)
                if (Place place = places[i]; place.tile != NO_PLACE)
                    store_line(input_lines(&target, place.tile, block), place.line, chunk);
            return;
        }
        for (const Place *place = places; place < places + count; place++)
            if (place->tile != NO_PLACE)
                store_wide_line(input_lines(&target, place->tile, block), target.tile_tokens, place->line,
                                format, values, factor);
    }
};

__host__ __device__ inline uint32_t strip_threads(const route_arguments &arguments) {
    return ROUND_UP(column_tile_count(arguments.weights.columns) * STRIP_LANES, 32);
}

template <bool ADDS, bool PACKS = false>
__global__ void __launch_bounds__(ADDS ? SCORE_MAX_COLUMNS / 16 + 32 : ROUTE_MAX_COLUMNS / 16)
    route_kernel(const __grid_constant__ route_arguments arguments, uint64_t *stamp) {
    __shared__ Place places[MAX_ACTIVE_EXPERTS];
    __shared__ int32_t byte_sum;
    __shared__ float token_scale;
    release_next_kernel();
    if (!is_in_step(arguments)) return await_previous_kernel(stamp);
    bool chooses = threadIdx.x + 32 >= blockDim.x,
         records = chooses && lane_index() < arguments.routes.active;
    RoutedStrip<ADDS> strip = {arguments};
    if (threadIdx.x == 0) byte_sum = 0;
    if (!PACKS && chooses && !(blockIdx.x | blockIdx.y)) warm_counts(arguments);
    if (!blockIdx.y) strip.load_scales();
    await_previous_kernel(stamp);
    if (blockIdx.y) return chooses ? prefetch_experts(arguments) : void();

    if (threadIdx.x < strip_threads(arguments)) {
        float scale = strip.round(strip_threads(arguments));
        int32_t warp_sum = __reduce_add_sync(ALL_LANES, sum_of_bytes(strip.chunk));
        if (lane_index() == 0) atomicAdd(&byte_sum, warp_sum);
        if (threadIdx.x == 0) token_scale = scale;
    }
    Route route = {};
    Place place = {};
    if (chooses) route = choose_routes(arguments);
    if (!PACKS && chooses) place = claim_place(arguments, route.slot);
    if (records) places[lane_index()] = place;
    __syncthreads();
    if constexpr (PACKS) {
        strip.store({.data = own_parcel(arguments), .tile_tokens = 1}, &place, 1);
        Label &label = own_label(arguments);
        if (records) label.weights[lane_index()] = route.weight, label.experts[lane_index()] = route.expert;
        if (threadIdx.x == 0) label.scale = token_scale, label.byte_sum = byte_sum;
    } else {
        strip.store(arguments.target, places, arguments.routes.active);
        if (records) record_route(arguments, route, place.number(arguments.target), token_scale, byte_sum);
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
    uint32_t active = arguments.routes.active;
    if (threadIdx.x < 32) {
        const Label &label = own_label(arguments);
        Route route = {0, NO_PLACE};
        if (lane_index() < active) {
            uint32_t expert = label.experts[lane_index()];
            route = {expert, find_slot(arguments, expert), label.weights[lane_index()]};
        }
        Place place = claim_place(arguments, route.slot);
        if (lane_index() < active) {
            places[lane_index()] = place;
            record_route(arguments, route, place.number(arguments.target), label.scale, label.byte_sum);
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
    return {{rows, 1 + arguments.prefetch_ctas}, MIN(strip_threads(arguments) + 32, MOST_THREADS)};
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
