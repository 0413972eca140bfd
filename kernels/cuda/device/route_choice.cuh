// One warp picks a token's experts from the router's scores.
#pragma once

#include "kernels/cuda/device/strip.cuh"
#include "kernels/cuda/ops/route.h"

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

DEVICE void load_keys(uint32_t (&keys)[LANE_FOURS][4], const route_choice &choice, uint32_t token) {
    constexpr uint32_t AT_ONCE = 4;
    const matrix_product &scores = choice.scores;
    const float *row = static_cast<const float *>(scores.data) + size_t(token) * scores.width;
#pragma unroll
    for (int t = 0; t < LANE_FOURS; t++) {
        float sums[4] = {};
#pragma unroll 1
        for (uint32_t done = 0; done < scores.splits && lane_expert(t, 0) < choice.experts; done += AT_ONCE) {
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
            keys[t][b] = lane_expert(t, b) < choice.experts ? score_key(sums[b], lane_expert(t, b)) : 0;
    }
}

struct Route {
    uint32_t expert, slot;  // the slot is NO_PLACE if the expert is not here
    float weight;
};

DEVICE uint32_t find_slot(const route_choice &choice, uint32_t expert) {
    return choice.slots ? __ldg(choice.slots + expert) : expert;
}

// Lane r gets the token's route r.
DEVICE Route choose_routes(const route_choice &choice, uint32_t token) {
    uint32_t keys[LANE_FOURS][4], own = 0, first = 0, latest = 0;
    load_keys(keys, choice, token);
#pragma unroll 1
    for (uint32_t route = 0; route < choice.active; route++) {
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
    if (!choice.normalize) FOR_STRIP(LANE_FOURS) total += weigh(keys[t][b] < latest ? keys[t][b] : 0);
    uint32_t expert = key_expert(own);
    return {expert, own ? find_slot(choice, expert) : NO_PLACE,
            weight * fast_reciprocal(lanes_sum<32>(total))};
}

// By the lane of each route, for one token of `rows`.
DEVICE void record_route(const route_choice &choice, const device_routes &routes, const Route &route,
                         uint32_t place, uint32_t token, uint32_t rows) {
    atomicAdd(reinterpret_cast<unsigned long long *>(choice.totals + route.expert), 1);
    routes.places[token * routes.active + lane_index()] = place;
    routes.weights[token * routes.active + lane_index()] = route.weight;
    if (place != NO_PLACE) routes.targets[place] = lane_index() * rows + token;
}
