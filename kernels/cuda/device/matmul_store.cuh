// Scales a consumer warpgroup's sums and writes them out. A lane holds two neighbouring rows of many tokens,
// but memory wants whole lines of one token, so BF16 results turn round in shared memory,
// a chunk of tokens at a time.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/matmul_items.cuh"

template <weight_format FORMAT, int TOKENS, bool ROUTED>
struct MatmulStore {
    static constexpr bool INT4 = FORMAT == WEIGHTS_INT4, CAN_ADD = FORMAT == WEIGHTS_FP8 && !ROUTED;
    static constexpr int CHUNK_TOKENS = MATMUL_CHUNK_TOKENS(TOKENS), CHUNK_BYTES = 128 * CHUNK_TOKENS;
    static constexpr uint32_t TARGETS = TOKENS * MATMUL_TOKEN_BYTES(FORMAT, false);
    using Sums = uint32_t[TOKENS / 2];

    const matmul_arguments &arguments;
    uint32_t scales;   // the warpgroup's copy of the tokens' scales, then of their sums and targets
    uint32_t staging;  // two chunks, used in turn
    uint32_t barrier;  // the warpgroup's own
    uint32_t first_token, first_row, routed_tokens;
    size_t first_element;
    float2 row_scales;

    // May come before the wait for the previous kernel.
    DEVICE void locate(const Item &item) {
        first_token = item.token_item * TOKENS;
        first_row = item.row_tile * TILE_ROWS + threadIdx.x / 128 * 64;
        first_element =
            item.split * arguments.product.split_elements + size_t(first_token) * arguments.product.width;
        row_scales = __ldg(reinterpret_cast<const float2 *>(arguments.own.weights.row_scales) +
                           item.weight_tile * (TILE_ROWS / 2) + threadIdx.x / 4);
        routed_tokens = item.routed_tokens;
    }

    DEVICE void fetch_scales(const Item &item) const {
        const matrix_input &input = arguments.input;
        uint32_t token = threadIdx.x % 128 * 4,
                 first = item.split * input.padded_tokens + item.input_item * TOKENS;
        if (token >= TOKENS) return;
        async_copy_16(scales + 4 * token, input.token_scales + first + token);
        if constexpr (INT4) async_copy_16(scales + 4 * (TOKENS + token), input.token_sums + first + token);
        if constexpr (ROUTED)
            async_copy_16(scales + TARGETS + 4 * token, arguments.routes.targets + first + token);
    }

    // The lane's two rows, for each of its two tokens among the tile's 8 * eight to 8 * eight + 7.
    DEVICE void finish(float2 (&out)[2], const Sums &sums, int eight) const {
        uint32_t own = scales + 4 * (8 * eight + lane_index() % 4 * 2);
        float2 both = shared_at<float2>(own);
        uint2 excesses = INT4 ? shared_at<uint2>(own + 4 * TOKENS) : uint2{};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            float scale = i ? both.y : both.x;
            uint32_t excess = i ? excesses.y : excesses.x;
            out[i] = {to_float(sums[4 * eight + i], excess) * row_scales.x * scale,
                      to_float(sums[4 * eight + 2 + i], excess) * row_scales.y * scale};
        }
    }

    static DEVICE float to_float(uint32_t sum, uint32_t excess) {
        return INT4 || FORMAT == WEIGHTS_INT8 ? float(int32_t(sum - excess)) : __uint_as_float(sum);
    }

    DEVICE void store_floats(const Sums &sums) const {
        uint32_t own = lane_index() % 4 * 2, width = arguments.product.width;
        float *out = static_cast<float *>(arguments.product.data) + first_element + own * width + first_row +
                     threadIdx.x % 128 / 4 * 2;
#pragma unroll
        for (int eight = 0; eight < TOKENS / 8; eight++) {
            float2 values[2];
            finish(values, sums, eight);
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (first_token + own + 8 * eight + i < arguments.tokens)
                    *reinterpret_cast<float2 *>(out + (8 * eight + i) * width) = values[i];
        }
        named_barrier(barrier, 128);  // the scales may be replaced
    }

    // A token has 128 bytes, or 64 if GATED.
    // The 16-byte pieces of each 128 are swizzled by the lane that wrote them.
    template <bool GATED>
    static DEVICE uint32_t staged_offset(uint32_t token, uint32_t byte) {
        return (token * (GATED ? 64 : 128) + byte) ^ (token / 2 % 4 * (GATED ? 16 : 32));
    }

    // Every scale is read before any result is written. The compiler cannot tell that they are apart, and
    // would otherwise do eight tokens at a time.
    template <bool GATED>
    DEVICE void stage(uint32_t chunk, const Sums &sums, int first) const {
        uint32_t thread = threadIdx.x % 128, words[CHUNK_TOKENS / 8][2];
#pragma unroll
        for (int at = 0; at < CHUNK_TOKENS && first + at < TOKENS; at += 8) {
            float2 values[2];
            finish(values, sums, (first + at) / 8);
#pragma unroll
            for (int i = 0; i < 2; i++)
                words[at / 8][i] = GATED ? pack_bf16(rough_swiglu(values[i].x, values[i].y), 0)
                                         : pack_bf16(values[i].x, values[i].y);
        }
#pragma unroll
        for (int at = 0; at < CHUNK_TOKENS && first + at < TOKENS; at += 8) {
#pragma unroll
            for (int i = 0; i < 2; i++) {
                using Word = std::conditional_t<GATED, uint16_t, uint32_t>;
                shared_at<Word>(chunk + at * 32 * sizeof(Word) +
                                staged_offset<GATED>(thread % 4 * 2 + i, thread / 4 * sizeof(Word))) =
                    Word(words[at / 8][i]);
            }
        }
    }

    template <bool GATED>
    DEVICE void put(uint16_t *target, uint4 eight) const {
        if (CAN_ADD && !GATED && arguments.output == MATMUL_ADD_BF16)
            add_bf16_to_memory(target, eight);
        else
            *reinterpret_cast<uint4 *>(target) = eight;
    }

    template <bool GATED>
    DEVICE void store_bf16(const Sums &sums) const {
        constexpr int PIECES = GATED ? 4 : 8, PASS_TOKENS = 128 / PIECES;
        constexpr bool SCATTERED = ROUTED && !GATED;
        uint32_t thread = threadIdx.x % 128, token = thread / PIECES, width = arguments.product.width;
        uint16_t *out = static_cast<uint16_t *>(arguments.product.data) +
                        (SCATTERED ? 0 : first_element + token * width) + first_row / (GATED ? 2 : 1) +
                        thread % PIECES * 8;
        uint32_t count = min(ROUTED ? routed_tokens : arguments.tokens - first_token, TOKENS);
        int32_t remaining = int32_t(count - token);
#pragma unroll
        for (int first = 0; first < TOKENS; first += CHUNK_TOKENS) {
            if (ROUTED && first > 0 && first >= count) break;
            uint32_t chunk = staging + first / CHUNK_TOKENS % 2 * CHUNK_BYTES;
            stage<GATED>(chunk, sums, first);
            uint32_t rows[DIVIDE_UP(CHUNK_TOKENS, PASS_TOKENS)];  // read before the scales may be replaced
#pragma unroll
            for (int at = 0; at < CHUNK_TOKENS && first + at < TOKENS; at += PASS_TOKENS)
                rows[at / PASS_TOKENS] =
                    SCATTERED && first + at < remaining
                        ? shared_at<uint32_t>(scales + TARGETS + 4 * (first + at + token))
                        : first + at;
            named_barrier(barrier, 128);
#pragma unroll
            for (int at = 0; at < CHUNK_TOKENS && first + at < TOKENS; at += PASS_TOKENS)
                if (first + at < remaining)
                    put<GATED>(out + rows[at / PASS_TOKENS] * width,
                               shared_at<uint4>(chunk + at * PIECES * 16 +
                                                staged_offset<GATED>(token, thread % PIECES * 16)));
        }
    }

    DEVICE void store(const Sums &sums) const {
        if (arguments.output == MATMUL_TO_GATED)
            store_bf16<true>(sums);
        else if (ROUTED || arguments.output != MATMUL_TO_FLOAT)
            store_bf16<false>(sums);
        else
            store_floats(sums);
    }
};
