// The shared memory of a matrix product's CTA, and the two producer warps that fill it.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/matmul_items.cuh"
#include "kernels/cuda/device/ring.cuh"

enum Feed { WEIGHT_FEED, INPUT_FEED };

template <weight_format FORMAT, int TOKENS, bool HOPPER, bool ROUTED>
struct MatmulFeed {
    using Items = std::conditional_t<ROUTED, ExpertItems<TOKENS>, DenseItems>;
    static constexpr uint32_t DEPTH = MATMUL_STAGE_TILES(FORMAT, TOKENS), BLOCKS = INPUT_BLOCKS(FORMAT);
    static constexpr uint32_t LINES_BYTES = TOKENS * TILE_COLUMNS, INPUT_BYTES = DEPTH * BLOCKS * LINES_BYTES;

    // An expert's last tile is seldom full, and then only its first tokens are loaded and multiplied.
    static constexpr bool NARROWS =
        HOPPER && ROUTED && TOKENS >= 128 && (FORMAT == WEIGHTS_FP8 || FORMAT == WEIGHTS_INT8);
    static constexpr int NARROW_UNIT = 32;

    const matmul_arguments &arguments;
    // Shared memory: each stage's inputs, each stage's weights, the barriers, and room for the consumers.
    uint32_t inputs, weights;
    Ring<HOPPER, 2> ring;

    DEVICE MatmulFeed(const matmul_arguments &given, uint32_t shared)
        : arguments(given),
          inputs(shared),
          weights(inputs + given.own.plan.stages * INPUT_BYTES),
          ring{weights + given.own.plan.stages * weight_bytes(), given.own.plan.stages} {}

    // A constant, for all but WEIGHTS_GROUPED.
    DEVICE uint32_t own_tile_bytes() const {
        device_matrix known = {.format = FORMAT, .tile_groups = arguments.own.weights.tile_groups};
        return tile_bytes(&known);
    }
    DEVICE uint32_t weight_bytes() const { return DEPTH * own_tile_bytes(); }

    static DEVICE uint32_t used_tokens(const Item &item) {
        return min(ROUND_UP(item.routed_tokens, NARROW_UNIT), TOKENS);
    }

    DEVICE uint32_t stage_inputs() const { return inputs + ring.stage * INPUT_BYTES; }
    DEVICE uint32_t stage_weights() const { return weights + ring.stage * weight_bytes(); }
    DEVICE bool paired() const {
        return HOPPER && TOKENS >= MATMUL_MIN_PAIRED_TILE_TOKENS && arguments.own.plan.paired;
    }

    // Weights never wait for the previous kernel, but until it ends fewer are asked for at once.
    DEVICE void feed_weights(Items items) {
        const matmul_plan &plan = arguments.own.plan;
        Ring<HOPPER, 2> oldest = ring, newest = ring;
        uint32_t in_flight = 0, first_inputs = ring.full(INPUT_FEED);
        bool early = true;
        for (uint32_t index = blockIdx.x; index < items.count(); index += gridDim.x) {
            Item item = items.take(index);
            uint64_t policy = item.weights_shared ? L2_EVICT_NORMAL : L2_EVICT_FIRST;
            const uint8_t *source =
                matrix_tile(&arguments.own.weights, item.weight_tile, item.first_column_tile);
            for (uint32_t done = 0; done < item.column_tiles; done += DEPTH, source += weight_bytes()) {
                early = early && ring.lap == 0 && !mbarrier_has_ended(first_inputs, 0);
                if (in_flight == (early ? plan.early_stages_in_flight : plan.stages_in_flight)) {
                    oldest.await(WEIGHT_FEED);
                    oldest.advance();
                } else {
                    in_flight++;
                }
                ring.claim(weight_bytes(), WEIGHT_FEED);
                ring.copy(stage_weights(), source, weight_bytes(), policy, WEIGHT_FEED);
                newest = ring;
                ring.submit(WEIGHT_FEED);
            }
        }
        if constexpr (HOPPER && !ROUTED) prefetch_next_product(newest);
        ring.drain();
    }

    // Gives memory one tile of each CTA at a time, until a barrier's phase ends.
    template <class Locate>
    DEVICE void prefetch_until(uint32_t barrier, uint32_t parity, uint32_t count, uint32_t bytes,
                               Locate locate) const {
        Pacer pacer;
        for (uint32_t i = 0; i < count && !mbarrier_has_ended(barrier, parity); i++) {
            pacer.delay(arguments.prefetch_tile_ns);
            pacer.await();
            if (elect_lane()) bulk_prefetch(locate(i), bytes);
        }
    }

    // Hits that are spread so evenly leave memory busy throughout the experts' product.
    DEVICE void prefetch_every_expert(uint32_t barrier, uint32_t parity) const {
        const device_matrix &experts = arguments.next.weights;
        prefetch_until(barrier, parity, arguments.prefetch_tiles, tile_bytes(&experts), [&](uint32_t i) {
            uint32_t index = arguments.first_guess + i * gridDim.x + blockIdx.x,
                     rows = arguments.guessed_row_tiles;
            return matrix_tile(&experts, index % rows, index / rows);
        });
    }

    // Keeps memory busy with the next matrix until the consumers release the last stage.
    DEVICE void prefetch_next_product(const Ring<HOPPER, 2> &last) const {
        const planned_matrix &next = arguments.next;
        if (arguments.guessed_row_tiles) return prefetch_every_expert(last.empty(), last.lap);
        if (arguments.prefetch_tiles == 0 || blockIdx.x >= next.plan.ctas) return;
        Item item = find_item(next, blockIdx.x);
        const uint8_t *tile = matrix_tile(&next.weights, item.row_tile, item.first_column_tile);
        uint32_t count = min(arguments.prefetch_tiles, item.column_tiles), bytes = tile_bytes(&next.weights);
        prefetch_until(last.empty(), last.lap, count, bytes, [&](uint32_t i) { return tile + i * bytes; });
    }

    DEVICE void feed_inputs(Items items) {
        for (uint32_t index = blockIdx.x; index < items.count(); index += gridDim.x) {
            Item item = items.take(index);
            uint32_t bytes = NARROWS ? used_tokens(item) * TILE_COLUMNS : INPUT_BYTES;
            const uint8_t *source =
                input_lines(&arguments.input, item.input_item, BLOCKS * item.first_column_tile);
            have_ready(source, item.column_tiles);
            if (index == blockIdx.x) await_previous_kernel();
            for (uint32_t done = 0; done < item.column_tiles; done += DEPTH, source += INPUT_BYTES) {
                ring.claim(bytes, INPUT_FEED);
                if (!paired()) {
                    ring.copy(stage_inputs(), source, bytes, L2_EVICT_NORMAL, INPUT_FEED);
                } else if constexpr (HOPPER) {
                    uint32_t half = blockIdx.x % 2 * (bytes / 2);
                    if (elect_lane())
                        bulk_copy_to_pair(stage_inputs() + half, source + half, bytes / 2,
                                          ring.full(INPUT_FEED));
                }
                ring.submit(INPUT_FEED);
            }
        }
        ring.drain();
    }
};
