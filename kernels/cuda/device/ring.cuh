// A ring of shared-memory stages that producer warps fill from global memory and consumer warps drain. Each
// of FEEDS producers fills its own part of every stage. With BULK one lane drives the copy engine; without it
// the whole warp issues cp.async, as sm_80 can.
#pragma once

#include "kernels/cuda/device/primitives.cuh"
#include "kernels/cuda/plan/gpu.h"

// Each thread has its own copy, which knows the stage that the thread is at.
template <bool BULK, int FEEDS = 1>
struct Ring {
    static constexpr uint32_t STRIDE = 8 * (FEEDS + 1);
    static_assert(RING_MAX_STAGES * STRIDE <= RING_BARRIER_BYTES);

    uint32_t barriers, stage_count;
    uint32_t stage = 0, lap = 0;

    DEVICE uint32_t empty() const { return barriers + STRIDE * stage; }
    DEVICE uint32_t full(int feed = 0) const { return empty() + 8 + 8 * feed; }

    DEVICE void advance() {
        if (++stage < stage_count) return;
        stage = 0;
        lap ^= 1;
    }

    // All threads call this, then synchronise. A stage is free again after `releases` arrivals at empty().
    DEVICE void init(uint32_t releases) const {
        constexpr uint32_t FILLS = BULK ? 1 : 32;
        if (threadIdx.x >= stage_count) return;
        for (int i = 0; i <= FEEDS; i++)
            mbarrier_init(barriers + STRIDE * threadIdx.x + 8 * i, i == 0 ? releases : FILLS);
        if constexpr (BULK) fence_async_proxy();
    }

    // ---- A producer warp: claim, copy `bytes` in all, submit; and drain before it ends ----

    DEVICE void claim(uint32_t bytes, int feed = 0) const {
        mbarrier_wait(empty(), lap ^ 1);
        if constexpr (BULK)
            if (elect_lane()) mbarrier_expect(full(feed), bytes);
    }

    DEVICE void copy(uint32_t target, const uint8_t *source, uint32_t bytes, uint64_t policy,
                     int feed = 0) const {
        if constexpr (BULK) {
            if (elect_lane()) bulk_copy(target, source, bytes, full(feed), policy);
        } else {
            for (uint32_t at = 16 * lane_index(); at < bytes; at += 512)
                async_copy_16(target + at, source + at);
        }
    }

    DEVICE void submit(int feed = 0) {
        if constexpr (!BULK) async_copies_arrive(full(feed));
        advance();
    }

    DEVICE void drain() const {
        if constexpr (!BULK) async_copies_wait();
    }

    // ---- A consumer warp: await, read, release ----

    DEVICE void await(int feed = 0) const { mbarrier_wait(full(feed), lap); }

    DEVICE void release() {
        __syncwarp();
        if (lane_index() == 0) mbarrier_arrive(empty());
        advance();
    }
};
