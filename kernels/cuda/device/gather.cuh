// The ways to gather one strip of a matrix's input from what came before it.
#pragma once

#include "kernels/cuda/device/strip.cuh"
#include "kernels/cuda/ops/input.h"

// What a row needs from the step, read before the wait.
struct Row {
    uint32_t token, step_tokens;
    step_token details;
    const uint8_t *split_counts;
};

DEVICE void gather_embedding(float (&values)[4][4], const input_arguments &arguments, const Row &row,
                             uint32_t column) {
    const device_slots &slots = arguments.slots;
    int32_t id =
        row.details.id == TOKEN_LAST_DRAWN ? __ldcg(slots.draws[row.details.slot].tokens) : row.details.id;
    if (column == 0 && slots.history)
        slots.history[size_t(row.details.slot) * slots.context + row.details.position] = id;
#pragma unroll
    for (int t = 0; t < 4; t++)
        if (column + 32 * t < arguments.columns)
            load_four(values[t], arguments.embedding + size_t(id) * arguments.columns + column + 32 * t);
}

template <input_source SOURCE, bool USUAL, bool MANY_SPLITS>
DEVICE void gather_residual(float (&values)[4][4], const input_arguments &arguments, const Row &row,
                            uint32_t column) {
    if constexpr (SOURCE == INPUT_EMBEDDING)
        gather_embedding(values, arguments, row, column);
    else
        load_residual(values, arguments.residual, row.token, column);
    if constexpr (SOURCE == INPUT_RESIDUAL)
        add_product<USUAL, MANY_SPLITS ? 8 : 4>(values, arguments.product, row.token, column);
    if constexpr (SOURCE != INPUT_SETTLED) store_residual(arguments.residual, row.token, column, values);
}

// Merges the splits of one head into QUARTERS quarters of a strip, as an online softmax over the splits. With
// SPREAD, a warp's four groups of lanes share one strip, and each takes every fourth split.
template <int QUARTERS, bool SPREAD>
DEVICE void merge_head(float (*values)[4], const input_arguments &arguments, const Row &row, uint32_t column,
                       uint32_t splits) {
    constexpr uint32_t HEAD_SIZE = 32 * QUARTERS, AT_ONCE = SPREAD ? 5 : 2, STEP = SPREAD ? 4 : 1;
    uint32_t first = SPREAD ? lane_index() / STRIP_LANES : 0, stride = row.step_tokens * arguments.columns;
    uint32_t at =
        row.token * arguments.columns + column / 64 * 64 + partial_offset(column % 64) + first * stride;
    float largest = -1e30F, total = 0;
#pragma unroll 1
    for (uint32_t done = 0; done < splits; done += AT_ONCE * STEP) {
        uint4 loaded[AT_ONCE][QUARTERS / 2] = {};
        float weights[AT_ONCE], before = largest;
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++, at += STEP * stride) {
            bool real = done + first + i * STEP < splits;
            weights[i] = real ? __ldcg(arguments.partials.weights + at / HEAD_SIZE) : -INFINITY;
#pragma unroll
            for (int t = 0; t < QUARTERS / 2; t++)
                if (real)
                    loaded[i][t] =
                        __ldcg(reinterpret_cast<const uint4 *>(arguments.partials.values + at) + 8 * t);
        }
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) largest = fmaxf(largest, weights[i]);
        if constexpr (SPREAD) largest = lanes_max<32, STRIP_LANES>(largest);
        float shrink = fast_exp2(before - largest);
        total *= shrink;
        FOR_STRIP(QUARTERS) values[t][b] *= shrink;
#pragma unroll
        for (uint32_t i = 0; i < AT_ONCE; i++) {
            if (done + i * STEP >= splits) break;
            float weight = fast_exp2(weights[i] - largest), four[QUARTERS][4];
            total += weight;
#pragma unroll
            for (int t = 0; t < QUARTERS; t++) {
                const uint4 &eight = loaded[i][t / 2];
                unpack(four[t], t % 2 ? uint2{eight.z, eight.w} : uint2{eight.x, eight.y});
            }
            FOR_STRIP(QUARTERS) values[t][b] = fmaf(weight, four[t][b], values[t][b]);
        }
    }
    float factor = splits ? fast_reciprocal(lanes_sum<STEP * STRIP_LANES, STRIP_LANES>(total)) : 0;
    FOR_STRIP(QUARTERS) values[t][b] = lanes_sum<STEP * STRIP_LANES, STRIP_LANES>(values[t][b]) * factor;
}

template <bool SPREAD>
DEVICE void gather_mixed(float (&values)[4][4], const input_arguments &arguments, const Row &row,
                         uint32_t column, const uint32_t (&splits)[2]) {
    if (arguments.head_size == 128) return merge_head<4, SPREAD>(values, arguments, row, column, splits[0]);
    merge_head<2, SPREAD>(values, arguments, row, column, splits[0]);
    merge_head<2, SPREAD>(values + 2, arguments, row, column + 64, splits[1]);
}

DEVICE const uint8_t *find_split_counts(const input_arguments &arguments, uint32_t row) {
    return arguments.step->plans[arguments.plan].split_counts +
           (arguments.first_token + row) * arguments.kv_heads;
}

DEVICE uint32_t count_splits(const input_arguments &arguments, const Row &row, uint32_t column) {
    if (column >= arguments.columns) return 0;
    return __ldg(row.split_counts + divide(column, arguments.by_kv_head_columns));
}

DEVICE void gather_gate_up(float (&values)[4][4], const input_arguments &arguments, const Row &row,
                           uint32_t column) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        float pairs[4][4] = {};
        add_plain_product(pairs, arguments.product, row.token, 2 * column + 4 * half, 64);
        FOR_STRIP(4) if (b < 2) values[t][2 * half + b] = swiglu(pairs[t][2 * b], pairs[t][2 * b + 1]);
    }
}

// A CTA loads, waits and stores in turn, and too few fit on an SM to keep memory busy by themselves.
template <input_source SOURCE>
DEVICE void prefetch_row(const input_arguments &arguments, size_t row) {
    size_t columns = arguments.columns;
    const matrix_product &product = arguments.product;
    const device_residual &residual = arguments.residual;
    uint32_t bytes = residual.is_float ? 4 : 2;
    if constexpr (SOURCE == INPUT_MIXED)
        bulk_prefetch(arguments.partials.values + row * columns, 2 * columns);
    if constexpr (SOURCE == INPUT_RESIDUAL || SOURCE == INPUT_GATED)
        bulk_prefetch(static_cast<const uint16_t *>(product.data) + row * product.width, 2 * columns);
    if constexpr (SOURCE == INPUT_RESIDUAL || SOURCE == INPUT_SETTLED)
        bulk_prefetch(static_cast<const uint8_t *>(residual.data) + row * residual.width * bytes,
                      bytes * columns);
}
