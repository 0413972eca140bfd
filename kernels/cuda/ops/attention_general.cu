// Online-softmax attention on BF16 mma.sync, for any GPU and either KV format. A producer warp streams blocks
// through a ring, and each consumer warp has 16 rows: one warp when narrow, eight when wide. INT8 becomes
// BF16 in the consumers' registers; its scales go on the scores and the probabilities.
#include "kernels/cuda/device/attention_run.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/strip.cuh"

namespace {

// One warp's 16 rows against each page. A lane holds rows lane / 4 and lane / 4 + 8.
template <int HEAD_SIZE, kv_format FORMAT>
struct WarpAttention {
    static constexpr bool BYTES = FORMAT == KV_INT8;
    static constexpr uint32_t ROW_BYTES = BYTES ? HEAD_SIZE : 2 * HEAD_SIZE, CHUNKS = ROW_BYTES / 16;
    static constexpr uint32_t SCALES = 2 * PAGE_TOKENS * ROW_BYTES;

    QueryRow rows[2];
    uint32_t query[HEAD_SIZE / 16][4];
    float mixed[HEAD_SIZE / 8][4] = {}, largest[2] = {-1e30F, -1e30F}, total[2] = {};

    DEVICE WarpAttention(const attention_arguments &arguments, const Span &span, uint32_t first_row)
        : rows{{arguments.setup, span, first_row + lane_index() / 4},
               {arguments.setup, span, first_row + lane_index() / 4 + 8}} {
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 8; i++) {
            int half = i % 2;
            const uint16_t *sixteen = reinterpret_cast<const uint16_t *>(arguments.queries.rows) +
                                      size_t(rows[half].index) * HEAD_SIZE + i / 2 * 16;
            if constexpr (BYTES) {  // a lane's key bytes arrive as dimensions 0, 2 and then 1, 3 of its four
                uint2 four = __ldcg(reinterpret_cast<const uint2 *>(sixteen) + lane_index() % 4);
                query[i / 2][half] = __byte_perm(four.x, four.y, 0x5410);
                query[i / 2][half + 2] = __byte_perm(four.x, four.y, 0x7632);
            } else {
                query[i / 2][half] = __ldcg(reinterpret_cast<const uint32_t *>(sixteen) + lane_index() % 4);
                query[i / 2][half + 2] =
                    __ldcg(reinterpret_cast<const uint32_t *>(sixteen) + lane_index() % 4 + 4);
            }
        }
    }

    // The scores of the eight keys from `key` on, in powers of two.
    DEVICE void score(float (&scores)[4], uint32_t block, uint32_t key) const {
        float sums[4] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
            uint32_t keys[4];
            load_matrices(
                keys, block + kv_chunk_offset(ROW_BYTES, key + lane_index() % 8, chunk + lane_index() / 8));
#pragma unroll
            for (int i = 0; i < 4; i++) {
                if constexpr (BYTES)
                    mma_bf16(sums, query[chunk + i], even_bytes_to_bf16(keys[i]), odd_bytes_to_bf16(keys[i]));
                else if (i % 2 == 0)
                    mma_bf16(sums, query[(chunk + i) / 2], keys[i], keys[i + 1]);
            }
        }
        uint32_t scales =
            BYTES ? shared_at<uint32_t>(block + SCALES + 2 * key + lane_index() % 4 * 4) : 0x3f803f80;
        const float unit = LOG2_E * rsqrtf(HEAD_SIZE);
#pragma unroll
        for (int i = 0; i < 4; i++)
            scores[i] = sums[i] * (unit * (i % 2 ? high_bf16(scales) : low_bf16(scales)));
    }

    // Turns scores into weights relative to each row's largest score so far.
    DEVICE void soften(float (&scores)[PAGE_TOKENS / 8][4]) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float most = largest[half];
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 4; i++) most = fmaxf(most, scores[i / 2][2 * half + i % 2]);
            most = lanes_max<4>(most);
            float shrink = fast_exp2(largest[half] - most);
            largest[half] = most;
            total[half] *= shrink;
#pragma unroll
            for (int i = 0; i < PAGE_TOKENS / 4; i++) {
                float &score = scores[i / 2][2 * half + i % 2];
                score = fast_exp2(score - most);
                total[half] += score;
            }
            if (__all_sync(ALL_LANES, shrink == 1)) continue;
#pragma unroll
            for (int i = 0; i < HEAD_SIZE / 4; i++) mixed[i / 2][2 * half + i % 2] *= shrink;
        }
    }

    // Adds the 16 values from `key` on. Those at or past `written` may hold anything, NaN included.
    DEVICE void mix(const float (*weights)[4], uint32_t block, uint32_t key, uint32_t written) {
        uint32_t operand[4], keep[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint32_t own = key + 8 * i + lane_index() % 4 * 2;
            keep[i] = own + 1 < written ? 0xffffffff : own < written ? 0xffff : 0;
            uint32_t scales =
                BYTES ? shared_at<uint32_t>(block + SCALES + 2 * (PAGE_TOKENS + own)) & keep[i] : 0x3f803f80;
            operand[2 * i] = pack_bf16(weights[i][0] * low_bf16(scales), weights[i][1] * high_bf16(scales));
            operand[2 * i + 1] =
                pack_bf16(weights[i][2] * low_bf16(scales), weights[i][3] * high_bf16(scales));
        }
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk += 2) {
            uint32_t values[4];
            load_matrices_transposed(
                values, block + PAGE_TOKENS * ROW_BYTES +
                            kv_chunk_offset(ROW_BYTES, key + lane_index() % 16, chunk + lane_index() / 16));
#pragma unroll
            for (int i = 0; i < 2; i++) {
                uint32_t first = values[2 * i], second = values[2 * i + 1];
                if constexpr (BYTES) {
                    mma_bf16(mixed[2 * (chunk + i)], operand, even_bytes_to_bf16(first),
                             even_bytes_to_bf16(second));
                    mma_bf16(mixed[2 * (chunk + i) + 1], operand, odd_bytes_to_bf16(first),
                             odd_bytes_to_bf16(second));
                } else {
                    mma_bf16(mixed[chunk + i], operand, first & keep[0], second & keep[1]);
                }
            }
        }
    }

    DEVICE void attend(const query_tile &tile, uint32_t window, uint32_t page, uint32_t block) {
        uint32_t page_start = page * PAGE_TOKENS;
        float scores[PAGE_TOKENS / 8][4];
#pragma unroll
        for (int eight = 0; eight < PAGE_TOKENS / 8; eight++) score(scores[eight], block, 8 * eight);
        if (needs_mask(tile.position, tile.position + tile.token_count, page, window)) {
            uint32_t own = page_start + lane_index() % 4 * 2;
            FOR_STRIP(PAGE_TOKENS / 8)
            if (!is_visible(rows[b / 2].position, own + 8 * t + b % 2, window)) scores[t][b] = -INFINITY;
        }
        soften(scores);
        uint32_t written = max(tile.position + tile.token_count, page_start) - page_start;
#pragma unroll
        for (int i = 0; i < PAGE_TOKENS / 16; i++) mix(scores + 2 * i, block, 16 * i, written);
    }

    DEVICE void store(const attention_arguments &arguments, const Span &span, int half) const {
        float factor;
        uint16_t *row = rows[half].finish(arguments, span, largest[half], total[half], factor);
        if (!rows[half].real) return;
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 8; i += 2) {
            const float *first = mixed[i] + 2 * half, *second = mixed[i + 1] + 2 * half;
            if constexpr (BYTES) {  // even dimensions, then odd ones
                float four[4] = {first[0], second[0], first[1], second[1]};
                *reinterpret_cast<uint2 *>(row + partial_offset(8 * i + lane_index() % 4 * 4)) =
                    four_to_bf16(four, factor);
            } else {
                auto *pairs =
                    reinterpret_cast<uint32_t *>(row + partial_offset(8 * i + lane_index() % 4 * 2));
                pairs[0] = pack_bf16(first[0] * factor, first[1] * factor);
                pairs[partial_offset(8) / 2] = pack_bf16(second[0] * factor, second[1] * factor);
            }
        }
    }
};

template <int HEAD_SIZE, kv_format FORMAT>
__global__ void __launch_bounds__(2 * ATTENTION_WIDE_ROWS + 32, 1)
    general_kernel(const __grid_constant__ attention_arguments arguments, uint64_t *stamp) {
    uint8_t *shared = dynamic_shared();
    release_next_kernel();
    uint32_t block_bytes = kv_block_bytes(HEAD_SIZE, FORMAT),
             stages = shared_address(shared) + RING_BARRIER_BYTES;
    uint32_t warp = warp_index(), consumers = blockDim.x / 32 - 1;
    Ring<false> ring = {shared_address(shared), arguments.setup.stages};
    ring.init(consumers);
    __syncthreads();
    if (warp == consumers) return feed_pages(arguments, ring, stages);

    AttentionRun run(arguments);
    await_previous_kernel(stamp);
    for (uint32_t i = 0, count = run.span_count(); i < count; i++) {
        Span span = run.span(i);
        WarpAttention<HEAD_SIZE, FORMAT> attention(arguments, span, 16 * warp);
        bool idle = 16 * warp >= span.tile.token_count * arguments.setup.group;
        for (uint32_t page = span.first_page; page < span.end_page; page++) {
            ring.await();
            if (!idle)
                attention.attend(span.tile, arguments.setup.window, page, stages + ring.stage * block_bytes);
            ring.release();
        }
#pragma unroll
        for (int half = 0; half < 2; half++) attention.store(arguments, span, half);
    }
}

template <kv_format FORMAT>
status launch_format(const launch_site *site, const attention_arguments &arguments) {
    const attention_setup &setup = arguments.setup;
    Grid grid = {setup.ctas, (setup.regime == ATTENTION_NARROW ? 32U : 2 * ATTENTION_WIDE_ROWS) + 32,
                 RING_BARRIER_BYTES + setup.stages * arguments.pool.block_bytes};
    return arguments.pool.shape.head_size == 64 ? launch<general_kernel<64, FORMAT>>(site, grid, arguments)
                                                : launch<general_kernel<128, FORMAT>>(site, grid, arguments);
}

}  // namespace

status attention_general_launch(const launch_site *site, const attention_arguments *arguments) {
    return arguments->pool.shape.format == KV_INT8 ? launch_format<KV_INT8>(site, *arguments)
                                                   : launch_format<KV_BF16>(site, *arguments);
}
