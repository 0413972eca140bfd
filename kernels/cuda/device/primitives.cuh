// The small pieces that every kernel is made of, in plain C++ over the instructions of ptx.cuh.
#pragma once

#include "kernels/cuda/device/ptx.cuh"

constexpr uint32_t ALL_LANES = 0xffffffff;

DEVICE uint32_t lane_index() { return threadIdx.x % 32; }
// For a value that is the same in every lane: the shuffle tells the compiler so,
// and it can use uniform registers.
DEVICE uint32_t uniform(uint32_t value) { return __shfl_sync(ALL_LANES, value, 0); }
// Keeps the compiler from working a lane's value out again at each use. The whole warp must call it.
DEVICE uint32_t opaque(uint32_t value) { return __shfl_xor_sync(ALL_LANES, value, 0); }
DEVICE uint32_t warp_index() { return uniform(threadIdx.x / 32); }

// ---- Chaining kernels ----

DEVICE void write_stamp(uint64_t *stamp) {
    if (stamp && !(threadIdx.x | blockIdx.x | blockIdx.y)) *stamp = clock_ns();
}

// Spaces out loads that nothing needs yet. Asked for all at once, they would queue in L2 in front of the
// loads of the short kernels that everything is waiting for.
struct Pacer {
    uint32_t due_ns = uint32_t(clock_ns());

    DEVICE void delay(uint32_t ns) { due_ns += ns; }

    DEVICE void await() const {
        constexpr int MOST_NAPS = 256;
        for (int naps = 0; naps < MOST_NAPS && int32_t(due_ns - uint32_t(clock_ns())) > 0; naps++)
            __nanosleep(32);
    }
};

// Must come before a thread reads what an earlier kernel wrote, and before it writes anything.
DEVICE void await_previous_kernel(uint64_t *stamp = nullptr) {
    await_dependencies();
    write_stamp(stamp);
}

// The compiler would put off loads and arithmetic until their first use, which is after the wait, when every
// cycle counts. This makes it finish `values` here,
// by feeding them to an instruction that in practice never runs.
DEVICE uint32_t digest(uint32_t value) { return value; }
DEVICE uint32_t digest(float value) { return __float_as_uint(value); }
DEVICE uint32_t digest(const void *value) {
    return uint32_t(uint64_t(value)) ^ uint32_t(uint64_t(value) >> 32);
}

template <class... Values>
DEVICE void have_ready(Values... values) {
    pretend_to_use((digest(values) ^ ...));
}

// ---- Memory ----

// L2 policies. Data that is read once must not push out the activations.
constexpr uint64_t L2_EVICT_FIRST = 0x12F0000000000000, L2_EVICT_NORMAL = 0x1000000000000000;

DEVICE uint32_t shared_address(const void *pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

template <class T>
DEVICE T &shared_at(uint32_t address) {
    return *static_cast<T *>(__cvta_shared_to_generic(address));
}

// Describes swizzled lines of 128 or 64 bytes, from an address that is a multiple of 1024. Adding 2 moves it
// 32 bytes along the lines.
template <uint32_t LINE_BYTES = 128>
DEVICE uint64_t wgmma_descriptor(uint32_t address) {
    return uint64_t((LINE_BYTES == 128 ? 1U : 2U) << 30 | 8 * LINE_BYTES >> 4) << 32 | 1 << 16 |
           (address & 0x3ffff) >> 4;
}

// The same for an operand whose lines run along N, with `stride` bytes from each 64 columns to the next.
DEVICE uint64_t wgmma_transposed_descriptor(uint32_t address, uint32_t stride) {
    return wgmma_descriptor(address) + (((stride >> 4) - 1) << 16);
}

// ---- Arithmetic ----

DEVICE void mma_bf16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; i++) words[i] = __float_as_uint(sums[i]);
    mma_bf16(words, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = __uint_as_float(words[i]);
}

// Bytes 1 and 3, E4M3, as two FP16, exactly: the same bits one place down, times 2^8.
DEVICE uint32_t odd_fp8_to_fp16(uint32_t bytes) {
    return multiply_fp16(mask_and_set<0x3f803f80>(bytes >> 1, bytes & 0x80008000), 0x5c005c00);
}

// The shape of mma_int8() on E4M3, for GPUs that have no such instruction.
DEVICE void mma_fp8(uint32_t *sums, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int shift = 0; shift <= 8; shift += 8) {
        uint32_t wide[4];
#pragma unroll
        for (int i = 0; i < 4; i++) wide[i] = odd_fp8_to_fp16(a[i] << shift);
        mma_fp16(sums, wide, odd_fp8_to_fp16(b0 << shift), odd_fp8_to_fp16(b1 << shift));
    }
}

constexpr float LOG2_E = 1.44269504F;

DEVICE float swiglu(float gate, float up) {
    return gate * up * fast_reciprocal(1 + fast_exp2(-LOG2_E * gate));
}

// Half the special-function work, with an error of 2^-12 times gate * up, which rounding to 8 bits buries.
DEVICE float rough_swiglu(float gate, float up) {
    float half = 0.5F * gate;
    return fmaf(half, fast_tanh(half), half) * up;
}

DEVICE float low_bf16(uint32_t pair) { return __uint_as_float(pair << 16); }
DEVICE float high_bf16(uint32_t pair) { return __uint_as_float(pair & 0xffff0000); }

DEVICE uint32_t multiply_bf16(uint32_t first, uint32_t second) {
    return multiply_add_bf16(first, second, 0x80008000);
}

// Bytes 0 and 2 of `bytes`, signed, as two BF16, exactly: 128 + the low seven bits, less 128 or 256.
DEVICE uint32_t even_bytes_to_bf16(uint32_t bytes) {
    uint32_t magnitude = mask_and_set<0x007f007f>(bytes, 0x43004300),
             negated_bias = mask_and_set<0x00800080>(bytes, 0xc300c300);
    return multiply_add_bf16(magnitude, 0x3f803f80, negated_bias);
}

DEVICE uint32_t odd_bytes_to_bf16(uint32_t bytes) { return even_bytes_to_bf16(bytes >> 8); }
