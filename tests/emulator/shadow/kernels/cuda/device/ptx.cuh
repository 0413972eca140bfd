// Takes the place of the backend's file of this name: each instruction as NVIDIA's PTX manual defines it.
#pragma once

#include "tests/emulator/numbers.h"

constexpr bool HOPPER_TARGET = true;

#define DEVICE inline

DEVICE bool elect_lane() {
    __syncwarp();
    return threadIdx.x % 32 == 0;
}

// ---- Chaining kernels ----

// Time flies, so that nothing paced has to wait.
DEVICE uint64_t clock_ns() {
    static uint64_t now;
    return now += 1000;
}

DEVICE void release_next_kernel() { emulator::release_later_kernels(); }
DEVICE void await_dependencies() { emulator::await_earlier_kernels(); }
DEVICE void pretend_to_use(uint32_t) {}

// ---- Barriers ----

namespace emulator {

struct Mbarrier {
    uint32_t parity;
    uint16_t arrivals, awaited;
};

inline Mbarrier &mbarrier_at(uint32_t address, Cta &cta = *self->cta) {
    return *reinterpret_cast<Mbarrier *>(shared_bytes(address, sizeof(Mbarrier), cta));
}

inline int32_t &owed_bytes(uint32_t address, Cta &cta) { return cta.owed_bytes[(address - SHARED_BASE) / 8]; }

inline void count_at(Cta &cta, uint32_t address, uint16_t arrivals, int32_t more_bytes) {
    Mbarrier &barrier = mbarrier_at(address, cta);
    if (barrier.awaited < arrivals) fault("too many arrivals at a barrier");
    barrier.awaited -= arrivals;
    if ((owed_bytes(address, cta) += more_bytes) == 0 && barrier.awaited == 0)
        barrier = {barrier.parity ^ 1, barrier.arrivals, barrier.arrivals};
}

inline void copy_to(Cta &cta, uint32_t target, const void *source, uint32_t bytes) {
    if ((target | bytes | uintptr_t(source)) % 16) fault("a misaligned copy");
    std::memcpy(shared_bytes(target, bytes, cta), source, bytes);
}

inline void deliver(Cta &cta, uint32_t target, const void *source, uint32_t bytes, uint32_t barrier) {
    copy_to(cta, target, source, bytes);
    count_at(cta, barrier, 0, -int32_t(bytes));
}

}  // namespace emulator

DEVICE void named_barrier(uint32_t id, uint32_t threads) {
    emulator::meet(emulator::self->cta->barriers[id], threads);
}
DEVICE void cluster_barrier() { emulator::meet_cluster(); }

DEVICE void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
    emulator::mbarrier_at(barrier) = {0, uint16_t(arrivals), uint16_t(arrivals)};
    emulator::owed_bytes(barrier, *emulator::self->cta) = 0;
}

DEVICE void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
    emulator::count_at(*emulator::self->cta, barrier, 1, int32_t(bytes));
}
DEVICE void mbarrier_arrive(uint32_t barrier) { mbarrier_expect(barrier, 0); }
DEVICE void mbarrier_arrive_at(uint32_t barrier, uint32_t rank) {
    emulator::count_at(emulator::cluster_member(rank), barrier, 1, 0);
}

// Whole warps call these two, and all their lanes get one answer.
DEVICE bool mbarrier_has_ended(uint32_t barrier, uint32_t parity) {
    return __shfl_sync(~0U, emulator::mbarrier_at(barrier).parity, 0) != parity;
}

DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
    const uint32_t &current = emulator::mbarrier_at(barrier).parity;
    if (elect_lane() && current == parity) emulator::await_change(current);
    __syncwarp();
}

// ---- Asynchronous copies ----

DEVICE void bulk_copy(uint32_t target, const void *source, uint32_t bytes, uint32_t barrier, uint64_t) {
    emulator::deliver(*emulator::self->cta, target, source, bytes, barrier);
}

DEVICE void bulk_copy_to_pair(uint32_t target, const void *source, uint32_t bytes, uint32_t barrier) {
    for (uint32_t rank = 0; rank < 2; rank++)
        emulator::deliver(emulator::cluster_member(rank), target, source, bytes, barrier);
}

DEVICE void bulk_prefetch(const void *source, uint32_t bytes) {
    if ((uintptr_t(source) | bytes) % 16) emulator::fault("a misaligned prefetch");
}

DEVICE void add_bf16_to_memory(void *target, uint4 eight) {
    if (uintptr_t(target) % 16) emulator::fault("a misaligned sum");
    uint16_t *sums = static_cast<uint16_t *>(target), added[8];
    std::memcpy(added, &eight, sizeof added);
    for (int i = 0; i < 8; i++) sums[i] = bf16_from_float(bf16_to_float(sums[i]) + bf16_to_float(added[i]));
}

DEVICE void async_copy_16(uint32_t target, const void *source) {
    emulator::copy_to(*emulator::self->cta, target, source, 16);
}
DEVICE void async_copies_arrive(uint32_t barrier) { mbarrier_arrive(barrier); }
DEVICE void async_copies_wait() {}
DEVICE void fence_async_proxy() {}

// ---- Shared memory ----

DEVICE uint8_t *dynamic_shared() { return emulator::self->cta->shared; }

namespace emulator {

template <bool TRANSPOSED>
void load_matrices(uint32_t (&out)[4], uint32_t row) {
    if (row % 16) fault("a misaligned matrix");
    Mail rows = exchange(row);
    uint16_t values[4][2];
    for (uint32_t i = 0; i < 8; i++) {
        uint32_t own_row = self->index.x % 32 / 4, column = self->index.x % 4 * 2 + i % 2;
        if (TRANSPOSED) std::swap(own_row, column);
        std::memcpy(&values[i / 2][i % 2], shared_bytes(rows[i / 2 * 8 + own_row][0] + 2 * column, 2), 2);
    }
    std::memcpy(out, values, sizeof out);
    __syncwarp();
}

template <Kind KIND>
void mma(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    Mail mail = exchange(a[0], a[1], a[2], a[3], b0, b1);
    auto rows = register_rows(mail);
    for (uint32_t column = 0; column < 2; column++) {
        Line right = register_line(mail, self->index.x % 4 * 2 + column, 4, 5);
        for (uint32_t row = 0; row < 2; row++) add_product<KIND>(sums[2 * row + column], rows[row], right);
    }
}

// Applies a function of 16-bit values to the low halves of words, and to the high ones.
uint32_t on_halves(auto function, auto... words) {
    return function(uint16_t(words)...) | function(uint16_t(words >> 16)...) << 16;
}

}  // namespace emulator

DEVICE void load_matrices(uint32_t (&out)[4], uint32_t row) { emulator::load_matrices<false>(out, row); }
DEVICE void load_matrices_transposed(uint32_t (&out)[4], uint32_t row) {
    emulator::load_matrices<true>(out, row);
}

// ---- Arithmetic ----

template <bool SIGNED>
DEVICE void mma_int8(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma<SIGNED ? emulator::Kind::INT8 : emulator::Kind::UINT8>(sums, a, b0, b1);
}

DEVICE void mma_fp16(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma<emulator::Kind::FP16>(sums, a, b0, b1);
}
DEVICE void mma_bf16(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    emulator::mma<emulator::Kind::BF16>(sums, a, b0, b1);
}

DEVICE uint32_t multiply_fp16(uint32_t first, uint32_t second) {
    using namespace emulator;
    return on_halves([](auto a, auto b) { return to_fp16(from_fp16(a) * from_fp16(b)); }, first, second);
}

DEVICE uint32_t subtract_fp16(uint32_t first, uint32_t second) {
    using namespace emulator;
    return on_halves([](auto a, auto b) { return to_fp16(from_fp16(a) - from_fp16(b)); }, first, second);
}

DEVICE uint32_t larger_magnitudes_bf16(uint32_t first, uint32_t second) {
    return emulator::on_halves([](auto... bits) -> uint32_t { return std::max({(bits & 0x7fffU)...}); },
                               first, second);
}

DEVICE uint32_t multiply_add_bf16(uint32_t first, uint32_t second, uint32_t third) {
    return emulator::on_halves(
        [](auto... bits) -> uint32_t { return bf16_from_float(fmaf(bf16_to_float(bits)...)); }, first, second,
        third);
}

template <uint32_t MASK>
DEVICE uint32_t mask_and_set(uint32_t bits, uint32_t extra) {
    return (bits & MASK) | extra;
}

DEVICE float fast_exp2(float x) { return exp2f(x); }
DEVICE float fast_reciprocal(float x) { return 1 / x; }
DEVICE float fast_tanh(float x) { return tanhf(x); }
DEVICE uint32_t pack_bf16(float low, float high) {
    return bf16_from_float(low) | uint32_t(bf16_from_float(high)) << 16;
}

DEVICE uint32_t pack_fp16(float low, float high) {
    constexpr float LARGEST = 65504;
    return emulator::to_fp16(std::clamp(low, -LARGEST, LARGEST)) |
           emulator::to_fp16(std::clamp(high, -LARGEST, LARGEST)) << 16;
}
