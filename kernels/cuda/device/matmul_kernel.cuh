// product[token][row] = weights[row] . input[token], for tiled weights of every format.
//
// Weights are the tensor cores' 64-row operand and tokens the narrow one, so one kernel serves 1 token and
// 8,192. Each consumer warpgroup owns 64 rows of an item; 4-bit weights are unpacked in its registers. With
// ROUTED, each token tile is multiplied by its own expert.
// Memory-bound up to about 100 tokens, and bound by the tensor cores above that.
#pragma once

#include "kernels/cuda/device/int4.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/matmul_feed.cuh"
#include "kernels/cuda/device/matmul_store.cuh"
#include "kernels/cuda/device/wgmma.cuh"

constexpr uint32_t WARPGROUPS = 2, CONSUMER_WARPS = 4 * WARPGROUPS;

template <weight_format FORMAT, int TOKENS, bool HOPPER, bool ROUTED>
struct Matmul : MatmulFeed<FORMAT, TOKENS, HOPPER, ROUTED> {
    using Base = MatmulFeed<FORMAT, TOKENS, HOPPER, ROUTED>;
    using Base::Base, Base::arguments, Base::ring, Base::DEPTH, Base::BLOCKS, Base::LINES_BYTES;
    using Sums = uint32_t[TOKENS / 2];
    static constexpr bool INT4 = FORMAT == WEIGHTS_INT4, PACKED = INT4 || FORMAT == WEIGHTS_GROUPED;
    using Groups = std::conditional_t<INT4, Int4Groups, ScaledGroups>;
    // A step is one instruction's worth of columns, 32 bytes of a line.
    static constexpr int HALF_STAGE_STEPS = 2 * DEPTH * BLOCKS;

    uint32_t warp = warp_index();

    DEVICE void synchronize() const {
        if constexpr (HOPPER)
            if (this->paired()) return cluster_barrier();
        __syncthreads();
    }

    static DEVICE void step_by_warp(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
        if constexpr (FORMAT == WEIGHTS_BF16)
            mma_bf16(sums, a, b0, b1);
        else if constexpr (FORMAT == WEIGHTS_GROUPED)
            mma_fp16(sums, a, b0, b1);
        else if constexpr (FORMAT == WEIGHTS_FP8)
            mma_fp8(sums, a, b0, b1);
        else
            mma_int8<!INT4>(sums, a, b0, b1);
    }

    DEVICE void multiply_block_by_warp(Sums &sums, uint32_t tile, const Groups &groups, int block,
                                       uint32_t lines) const {
        uint32_t operands[4][4], lane = lane_index();
#pragma unroll
        for (int quarter = 0; quarter < 4; quarter++) {
            if constexpr (PACKED)
                groups.decode(operands[quarter], 4 * block + quarter);
            else
                load_matrices(operands[quarter],
                              tile + block * BYTE_TILE_BYTES +
                                  line_chunk_offset(warp * 16 + lane % 16, 2 * quarter + lane / 16));
        }
#pragma unroll
        for (int i = 0; i < TOKENS / 4; i++) {
            int half = i / (TOKENS / 8), eight = i % (TOKENS / 8);
            uint32_t bytes[4];
            load_matrices(bytes, lines + line_chunk_offset(8 * eight + lane % 8, 4 * half + lane / 8));
            step_by_warp(sums + 4 * eight, operands[2 * half], bytes[0], bytes[1]);
            step_by_warp(sums + 4 * eight, operands[2 * half + 1], bytes[2], bytes[3]);
        }
    }

    DEVICE void multiply_by_warp(Sums &sums, uint32_t column_tiles) {
        for (uint32_t done = 0; done < column_tiles; done += DEPTH) {
            ring.await(WEIGHT_FEED);
            ring.await(INPUT_FEED);
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                uint32_t tile = this->stage_weights() + i * this->own_tile_bytes();
                Groups groups;
                if constexpr (PACKED) groups.load(tile, threadIdx.x, arguments.own.weights);
#pragma unroll
                for (int block = 0; block < BLOCKS; block++)
                    multiply_block_by_warp(sums, tile, groups, block,
                                           this->stage_inputs() + (i * BLOCKS + block) * LINES_BYTES);
            }
            ring.release();
        }
    }

    // A stage of a pair is refilled by both CTAs, so both must hear that it is free.
    DEVICE void release(uint32_t barrier, bool wanted) const {
        if (this->paired()) {
            if (wanted && lane_index() < 2) mbarrier_arrive_at(barrier, lane_index());
        } else if (wanted && lane_index() == 0) {
            mbarrier_arrive(barrier);
        }
    }

    // Decodes and starts half a stage while the half before it runs, and waits for that one.
    DEVICE void multiply_packed_half(Sums &sums, uint32_t (&operands)[HALF_STAGE_STEPS][4],
                                     const Groups (&groups)[DEPTH], uint64_t lines, int half) const {
        int first = half * HALF_STAGE_STEPS;
#pragma unroll
        for (int i = 0; i < HALF_STAGE_STEPS; i++) {
            groups[first / (4 * BLOCKS)].decode(operands[i], (first + i) % (4 * BLOCKS));
            pin_registers(operands[i]);
        }
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < HALF_STAGE_STEPS; i++) {
            uint64_t columns = lines + first / 4 * (LINES_BYTES / 16) + 2 * ((first + i) % 4);
            if constexpr (INT4)
                wgmma_uint8(sums, operands[i], columns);
            else
                wgmma_fp16(sums, operands[i], columns);
        }
        wgmma_commit();
        wgmma_wait<1>();
    }

    template <int WIDTH>
    DEVICE void multiply_in_place(Sums &all, uint64_t lines) const {
        auto &sums = reinterpret_cast<uint32_t (&)[WIDTH / 2]>(all);
        uint64_t tile = wgmma_descriptor(this->stage_weights() + warp / 4 * (BYTE_TILE_BYTES / 2));
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4 * BLOCKS; i++) {
            uint64_t rows = tile + i / 4 * (BYTE_TILE_BYTES / 16) + i % 4 * 2,
                     columns = lines + i / 4 * (LINES_BYTES / 16) + i % 4 * 2;
            if constexpr (FORMAT == WEIGHTS_FP8)
                wgmma_fp8(sums, rows, columns);
            else if constexpr (FORMAT == WEIGHTS_BF16)
                wgmma_bf16(sums, rows, columns);
            else
                wgmma_int8(sums, rows, columns);
        }
        wgmma_commit();
        wgmma_wait<1>();
    }

    // One group of wgmma is always in flight, so each stage is released during the next.
    template <int WIDTH = TOKENS>
    DEVICE void multiply_by_warpgroup(Sums &sums, const Item &item) {
        if constexpr (Base::NARROWS && WIDTH > Base::NARROW_UNIT)
            if (Base::used_tokens(item) < WIDTH)
                return multiply_by_warpgroup<WIDTH - Base::NARROW_UNIT>(sums, item);
        uint32_t previous = 0, operands[2][HALF_STAGE_STEPS][4];
        pin_registers(sums);
        for (uint32_t done = 0; done < item.column_tiles; done += DEPTH) {
            Groups groups[DEPTH];
            ring.await(WEIGHT_FEED);
#pragma unroll
            for (int i = 0; i < DEPTH * PACKED; i++)
                groups[i].load(this->stage_weights() + i * this->own_tile_bytes(), threadIdx.x,
                               arguments.own.weights);
            ring.await(INPUT_FEED);
            uint64_t lines = wgmma_descriptor(this->stage_inputs());
            if constexpr (PACKED)
                multiply_packed_half(sums, operands[0], groups, lines, 0);
            else
                multiply_in_place<WIDTH>(sums, lines);
            release(previous, done > 0);
            if constexpr (PACKED) multiply_packed_half(sums, operands[1], groups, lines, 1);
            previous = ring.empty();
            ring.advance();
        }
        wgmma_wait<0>();
        pin_registers(sums);
        release(previous, true);
    }

    DEVICE void consume(typename Base::Items items, uint64_t *stamp) {
        constexpr uint32_t SCALE_BYTES = TOKENS * MATMUL_TOKEN_BYTES(FORMAT, ROUTED);
        uint32_t warpgroup = warp / 4, scales = ring.barriers + RING_BARRIER_BYTES;
        bool ring_is_spare = !ROUTED && items.count() == gridDim.x;
        uint32_t staging = ring_is_spare ? this->inputs : scales + WARPGROUPS * SCALE_BYTES;
        MatmulStore<FORMAT, TOKENS, ROUTED> out = {arguments, scales + warpgroup * SCALE_BYTES,
                                                   staging + warpgroup * MATMUL_STAGING_BYTES(TOKENS),
                                                   1 + warpgroup};
        // Even with nothing to do, a kernel must not end before the one before it.
        if (ROUTED && blockIdx.x >= items.count()) await_previous_kernel(stamp);
        for (uint32_t index = blockIdx.x; index < items.count(); index += gridDim.x) {
            Item item = items.take(index);
            out.locate(item);
            have_ready(item.token_item, item.split, item.column_tiles);
            if (index == blockIdx.x) {
                await_previous_kernel(stamp);
                items.release_next();  // any sooner, and attention's early loads would compete with ours
            }
            out.fetch_scales(item);
            Sums sums = {};
            if constexpr (HOPPER)
                multiply_by_warpgroup(sums, item);
            else
                multiply_by_warp(sums, item.column_tiles);
            async_copies_wait();
            named_barrier(ring_is_spare ? 1 + WARPGROUPS : out.barrier,
                          ring_is_spare ? 128 * WARPGROUPS : 128);
            out.store(sums);
        }
    }
};

// The widest tiles need more registers than an even share, so a whole producer warpgroup gives up its own.
__host__ __device__ constexpr bool moves_registers(int tokens) { return tokens > 192; }
constexpr uint32_t thread_count(int tokens) {
    return 32 * CONSUMER_WARPS + (moves_registers(tokens) ? 128 : 64);
}

// Narrow tiles keep to half the registers, so that the kernels on either side can be resident too.
template <weight_format FORMAT, int TOKENS, bool HOPPER, bool ROUTED>
__global__ void __launch_bounds__(thread_count(TOKENS),
                                  TOKENS <= (ROUTED || FORMAT == WEIGHTS_GROUPED ? 32 : 64) ? 2 : 1)
    matmul_kernel(const __grid_constant__ matmul_arguments arguments, uint64_t *stamp) {
    if constexpr (HOPPER_TARGET || !HOPPER) {
        uint8_t *shared = dynamic_shared();
        using Cta = Matmul<FORMAT, TOKENS, HOPPER, ROUTED>;
        Cta cta(arguments, shared_address(shared));
        cta.ring.init(CONSUMER_WARPS * (cta.paired() ? 2 : 1));
        cta.synchronize();
        if constexpr (HOPPER && ROUTED)
            if (cta.warp == CONSUMER_WARPS + WEIGHT_FEED)
                cta.prefetch_every_expert(cta.ring.full(INPUT_FEED), 0);
        typename Cta::Items items(arguments);
        if (cta.warp >= CONSUMER_WARPS) {
            if constexpr (moves_registers(TOKENS)) give_up_registers<56>();
            if (cta.warp == CONSUMER_WARPS + WEIGHT_FEED) cta.feed_weights(items);
            if (cta.warp == CONSUMER_WARPS + INPUT_FEED) cta.feed_inputs(items);
        } else {
            if constexpr (moves_registers(TOKENS)) take_registers<224>();
            cta.consume(items, stamp);
        }
        if (cta.paired()) cta.synchronize();  // the other CTA may still arrive at our barriers
    }
}

// Launches the kernel for the plan's tile, which is one of those listed.
template <weight_format FORMAT, bool HOPPER, bool ROUTED, int TOKENS, int... WIDER>
status launch_tile(const launch_site *site, const matmul_arguments &arguments) {
    const matmul_plan &plan = arguments.own.plan;
    if constexpr (sizeof...(WIDER) > 0)
        if (plan.tile_tokens > TOKENS) return launch_tile<FORMAT, HOPPER, ROUTED, WIDER...>(site, arguments);
    ASSERT(plan.tile_tokens == TOKENS && plan.routed == ROUTED);
    Grid grid = {plan.ctas, thread_count(TOKENS), matmul_shared_bytes(&arguments.own.weights, &plan),
                 plan.paired ? 2U : 1U};
    return launch<matmul_kernel<FORMAT, TOKENS, HOPPER, ROUTED>>(site, grid, arguments);
}

template <weight_format FORMAT, bool ROUTED>
status launch_format(const launch_site *site, const matmul_arguments &arguments) {
    if (!site->gpu.hopper)
        return launch_tile<FORMAT, false, ROUTED, 16, FORMAT == WEIGHTS_BF16 ? 32 : 64>(site, arguments);
    if constexpr (INPUT_BLOCKS(FORMAT) == 2)
        return launch_tile<FORMAT, true, ROUTED, 8, 16, 32, 64, 128>(site, arguments);
    else if constexpr (ROUTED)
        return launch_tile<FORMAT, true, ROUTED, 8, 16, 32, 64, 96, 128, 160, 192>(site, arguments);
    else
        return launch_tile<FORMAT, true, ROUTED, 8, 16, 32, 64, 96, 128, 160, 192, 224, 256>(site, arguments);
}

template <bool ROUTED>
status launch_matmul(const launch_site *site, const matmul_arguments &arguments) {
    switch (arguments.own.weights.format) {
        case WEIGHTS_INT4: return launch_format<WEIGHTS_INT4, ROUTED>(site, arguments);
        case WEIGHTS_INT8: return launch_format<WEIGHTS_INT8, ROUTED>(site, arguments);
        case WEIGHTS_FP8: return launch_format<WEIGHTS_FP8, ROUTED>(site, arguments);
        case WEIGHTS_GROUPED: return launch_format<WEIGHTS_GROUPED, ROUTED>(site, arguments);
        default: return launch_format<WEIGHTS_BF16, ROUTED>(site, arguments);
    }
}
