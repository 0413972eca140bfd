// Instructions that CUDA C++ has no plain spelling for. Shared memory is addressed by 32-bit offsets.
// Every function here and in wgmma.cuh has a twin in tests/emulator.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>

// True while compiling device code that may use Hopper's own instructions.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool HOPPER_TARGET = true;
#else
constexpr bool HOPPER_TARGET = false;
#endif

#define DEVICE __device__ __forceinline__

// True in one lane of a converged warp; unlike a test of the lane's index,
// it keeps operands in uniform registers.
DEVICE bool elect_lane() {
    uint32_t elected;
    asm volatile("{.reg .pred one; elect.sync _|one, 0xffffffff; selp.u32 %0, 1, 0, one;}" : "=r"(elected));
    return elected;
}

// ---- Chaining kernels ----

DEVICE uint64_t clock_ns() {
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

// Lets the next kernel take whatever room this one leaves, and start loading what no kernel writes.
DEVICE void release_next_kernel() {
    if constexpr (HOPPER_TARGET) asm volatile("griddepcontrol.launch_dependents;");
}

DEVICE void await_dependencies() {
    if constexpr (HOPPER_TARGET) asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void pretend_to_use(uint32_t value) {
    asm volatile("{.reg .pred odd; setp.eq.u32 odd, %0, 0x9e3779b9; @odd nanosleep.u32 0;}" ::"r"(value)
                 : "memory");
}

// ---- Barriers ----

// Synchronises `threads` threads, which leaves a producer warp out. Barrier 0 is __syncthreads().
DEVICE void named_barrier(uint32_t id, uint32_t threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

DEVICE void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void mbarrier_arrive(uint32_t barrier) {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(barrier) : "memory");
}

// Arrives at the barrier at the same offset in the cluster's CTA number `rank`.
DEVICE void mbarrier_arrive_at(uint32_t barrier, uint32_t rank) {
    asm volatile(
        "{.reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [remote];}" ::"r"(barrier),
        "r"(rank)
        : "memory");
}

// Arrives, and holds the phase open until bulk copies have delivered `bytes`.
DEVICE void mbarrier_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

DEVICE bool mbarrier_has_ended(uint32_t barrier, uint32_t parity) {
    uint32_t ended;
    asm volatile(
        "{.reg .pred ended; mbarrier.test_wait.parity.shared.b64 ended, [%1], %2; selp.u32 %0, 1, 0, ended;}"
        : "=r"(ended)
        : "r"(barrier), "r"(parity)
        : "memory");
    return ended;
}

// Waits for the phase with this parity to end. A wait of seconds is a bug, and ends the kernel with an error.
DEVICE void mbarrier_wait(uint32_t barrier, uint32_t parity) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define MBARRIER_POLL "mbarrier.try_wait.parity.shared.b64 ended, [%0], %1;"
#else
#define MBARRIER_POLL "mbarrier.test_wait.parity.shared.b64 ended, [%0], %1;"
#endif
    asm volatile("{.reg .pred ended, more; .reg .b32 polls;" MBARRIER_POLL
                 "@ended bra DONE; mov.b32 polls, 0;"
                 "AGAIN:" MBARRIER_POLL
                 "@ended bra DONE;"
                 "add.u32 polls, polls, 1; setp.lt.u32 more, polls, 1 << 28; @more bra AGAIN;"
                 "trap; DONE:}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
#undef MBARRIER_POLL
}

// ---- Asynchronous copies ----

DEVICE void bulk_copy(uint32_t target, const void *source, uint32_t bytes, uint32_t barrier,
                      uint64_t policy) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
        "[%3], %4;" ::"r"(target),
        "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
        : "memory");
}

// One read of L2 feeds both CTAs of a pair, at the same offsets in each.
DEVICE void bulk_copy_to_pair(uint32_t target, const void *source, uint32_t bytes, uint32_t barrier) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1], %2, [%3], %4;" ::"r"(target),
        "l"(source), "r"(bytes), "r"(barrier), "h"(uint16_t(3))
        : "memory");
}

DEVICE void bulk_prefetch(const void *source, uint32_t bytes) {
    if constexpr (HOPPER_TARGET)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

// Adds eight BF16 to those in memory, and does not wait. Hopper only.
DEVICE void add_bf16_to_memory(void *target, uint4 eight) {
    if constexpr (HOPPER_TARGET)
        asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(eight.x),
                     "r"(eight.y), "r"(eight.z), "r"(eight.w)
                     : "memory");
}

DEVICE void async_copy_16(uint32_t target, const void *source) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(source) : "memory");
}

// Arrives once this thread's async_copy_16 calls so far have landed.
DEVICE void async_copies_arrive(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

DEVICE void async_copies_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Makes ordinary writes to shared memory visible to bulk copies and to wgmma.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Shared memory ----

DEVICE uint8_t *dynamic_shared() {
    extern __shared__ __align__(1024) uint8_t memory[];
    return memory;
}

// Four 8 x 8 matrices of 16-bit values; lanes 8 * i to 8 * i + 7 give the rows of matrix i.
DEVICE void load_matrices(uint32_t (&out)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row)
                 : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&out)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
                 : "r"(row)
                 : "memory");
}

// ---- Arithmetic ----

// The sums of these are kept as raw words.
#define MMA(SHAPE_AND_TYPES)                                               \
    asm("mma.sync.aligned." SHAPE_AND_TYPES                                \
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])       \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// sums[16][8] += a[16][32] * b[32][8], on bytes. `b` is signed, and `a` is if SIGNED.
template <bool SIGNED>
DEVICE void mma_int8(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (SIGNED)
        MMA("m16n8k32.row.col.s32.s8.s8.s32");
    else
        MMA("m16n8k32.row.col.s32.u8.s8.s32");
}

// sums[16][8] += a[16][16] * b[16][8], on 16-bit floats.
DEVICE void mma_fp16(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA("m16n8k16.row.col.f32.f16.f16.f32");
}

DEVICE void mma_bf16(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
}
#undef MMA

DEVICE uint32_t multiply_fp16(uint32_t first, uint32_t second) {
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
    return first;
}

DEVICE uint32_t subtract_fp16(uint32_t first, uint32_t second) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
    return first;
}

// (bits & MASK) | extra, in one instruction.
template <uint32_t MASK>
DEVICE uint32_t mask_and_set(uint32_t bits, uint32_t extra) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "n"(MASK), "r"(extra));
    return bits;
}

// One instruction each; exp2f() and division add range checks that no caller needs.
DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE uint32_t pack_bf16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Saturates instead of overflowing.
DEVICE uint32_t pack_fp16(float low, float high) {
    uint32_t pair;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// For each half; the signs of the results mean nothing. Hopper only.
DEVICE uint32_t larger_magnitudes_bf16(uint32_t first, uint32_t second) {
    if constexpr (HOPPER_TARGET) asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(first) : "r"(second));
    return first;
}

DEVICE uint32_t multiply_add_bf16(uint32_t first, uint32_t second, uint32_t third) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(first) : "r"(second), "r"(third));
    return first;
}
