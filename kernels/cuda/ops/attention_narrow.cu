// Decoding attention over the 8-bit cache, on integer tensor cores, so that K and V are never converted.
//
// A CTA is one producer warp and one consumer warp with 8 query rows. Queries and probabilities are 16-bit
// fixed point, whose high and low bytes are the two halves of mma.sync's 16 rows; each page's probabilities
// have their own scale, so a long tail of small ones is kept. About four CTAs share an SM. Bound by memory.
#include "kernels/cuda/device/attention_run.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/strip.cuh"

namespace {

constexpr float WEIGHT_LEVELS = 64512;  // under 2 ^ 16, since the largest weight may round to just over 1

// Element `i` of a product whose upper rows came from high bytes and whose lower rows from low ones.
DEVICE float join_bytes(const uint32_t (&sums)[4], int i) {
    return float(int32_t(sums[i] * 256 + sums[i + 2]));
}

// Lanes 4 * r to 4 * r + 3 hold row r. A lane's keys of a page are 8 * eight + 2 * (lane % 4) + i.
template <int HEAD_SIZE>
struct NarrowAttention {
    static constexpr uint32_t VALUES = PAGE_TOKENS * HEAD_SIZE, SCALES = 2 * VALUES, CHUNKS = HEAD_SIZE / 16;

    QueryRow row;
    uint32_t query[HEAD_SIZE / 32][4];
    float query_scale, mixed[CHUNKS][4] = {}, largest = -1e30F, total = 0;

    DEVICE void load_query(const attention_queries &queries) {
        row.load_bytes<0, 0>(query, queries);
        row.load_bytes<1, 1>(query, queries);
        query_scale = __ldcg(queries.scales + row.index);
    }

    // Scores, still to be multiplied by query_scale.
    DEVICE void score(float (&scores)[8][2], uint32_t block) const {
#pragma unroll
        for (int eight = 0; eight < 8; eight++) {
            uint32_t sums[4] = {}, keys[4];
#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk += 4) {
                load_matrices(keys,
                              block + 8 * eight * HEAD_SIZE +
                                  kv_chunk_offset(HEAD_SIZE, lane_index() % 8, chunk + lane_index() / 8));
                mma_int8<true>(sums, query[chunk / 2], keys[0], keys[1]);
                mma_int8<true>(sums, query[chunk / 2 + 1], keys[2], keys[3]);
            }
            uint32_t scales = shared_at<uint32_t>(block + SCALES + 16 * eight + lane_index() % 4 * 4);
            scores[eight][0] = join_bytes(sums, 0) * low_bf16(scales);
            scores[eight][1] = join_bytes(sums, 1) * high_bf16(scales);
        }
    }

    // mixed = mixed * shrink + weights * values * factor
    DEVICE void mix(const uint32_t (&weights)[2][4], uint32_t block, float shrink, float factor) {
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            uint32_t even[4] = {}, odd[4] = {}, values[4];
#pragma unroll
            for (int half = 0; half < 2; half++) {  // each word holds two dimensions of two keys
                load_matrices_transposed(values, block + VALUES + 32 * half * HEAD_SIZE +
                                                     kv_chunk_offset(HEAD_SIZE, lane_index(), chunk));
                mma_int8<false>(even, weights[half], __byte_perm(values[0], values[1], 0x6420),
                                __byte_perm(values[2], values[3], 0x6420));
                mma_int8<false>(odd, weights[half], __byte_perm(values[0], values[1], 0x7531),
                                __byte_perm(values[2], values[3], 0x7531));
            }
#pragma unroll
            for (int b = 0; b < 4; b++)
                mixed[chunk][b] =
                    fmaf(join_bytes(b % 2 ? odd : even, b / 2), factor, mixed[chunk][b] * shrink);
        }
    }

    DEVICE void attend(const query_tile &tile, uint32_t window, uint32_t page, uint32_t block) {
        // Each lane takes the scales of two values, and clears those that no token has written.
        uint32_t first_key = page * PAGE_TOKENS, end_key = tile.position + tile.token_count;
        uint32_t value_scales = shared_at<uint32_t>(block + SCALES + 2 * PAGE_TOKENS + 4 * lane_index());
        uint32_t own_key = first_key + 2 * lane_index();
        value_scales &= own_key + 1 < end_key ? 0xffffffff : own_key < end_key ? 0xffff : 0;
        float widest = warp_max_magnitude(fmaxf(low_bf16(value_scales), high_bf16(value_scales)));

        float scores[8][2], most = -1e30F, sum = 0;
        score(scores, block);
        if (needs_mask(tile.position, end_key, page, window)) {
#pragma unroll
            for (int i = 0; i < 16; i++)
                if (!is_visible(row.position, first_key + i / 2 * 8 + lane_index() % 4 * 2 + i % 2, window))
                    scores[i / 2][i % 2] = -INFINITY;
        }
#pragma unroll
        for (int eight = 0; eight < 8; eight++) most = fmaxf(most, fmaxf(scores[eight][0], scores[eight][1]));
        most = lanes_max<4>(most) * query_scale;

        uint32_t weights[2][4];
#pragma unroll
        for (int sixteen = 0; sixteen < 4; sixteen++) {
            float four[4];
#pragma unroll
            for (int b = 0; b < 4; b++) {
                int eight = 2 * sixteen + b / 2;
                uint32_t scales = __shfl_sync(ALL_LANES, value_scales, 4 * eight + lane_index() % 4);
                float weight = fast_exp2(fmaf(scores[eight][b % 2], query_scale, -most));
                sum += weight;
                four[b] = weight * (b % 2 ? high_bf16(scales) : low_bf16(scales));
            }
            uint32_t *pair = weights[sixteen / 2] + sixteen % 2 * 2;
            split_bytes(four, WEIGHT_LEVELS * fast_reciprocal(widest), 0, pair[0], pair[1]);
        }
        float before = largest;
        largest = fmaxf(before, most);
        float shrink = fast_exp2(before - largest), share = fast_exp2(most - largest);
        total = fmaf(sum, share, total * shrink);
        mix(weights, block, shrink, share * widest * (1 / WEIGHT_LEVELS));
    }
};

template <int HEAD_SIZE, bool BULK>
DEVICE void attend_run(const attention_arguments &arguments, uint32_t shared, uint64_t *stamp) {
    uint32_t block_bytes = kv_block_bytes(HEAD_SIZE, KV_INT8), stages = shared + RING_BARRIER_BYTES;
    Ring<BULK> ring = {shared, arguments.setup.stages};
    ring.init(1);
    __syncthreads();
    if (warp_index() == 1) return feed_pages(arguments, ring, stages);

    AttentionRun run(arguments);
    uint32_t count = run.span_count();
    for (uint32_t i = 0; i < count; i++) {
        Span span = run.span(i);
        NarrowAttention<HEAD_SIZE> attention = {{arguments.setup, span, lane_index() / 4}};
        have_ready(attention.row.index);
        if (i == 0) await_previous_kernel(stamp);
        attention.load_query(arguments.queries);
        for (uint32_t page = span.first_page; page < span.end_page; page++) {
            ring.await();
            attention.attend(span.tile, arguments.setup.window, page, stages + ring.stage * block_bytes);
            ring.release();
        }
        attention.row.store(arguments, span, attention.mixed, attention.largest, attention.total);
    }
    // Idle CTAs make room at once, but one must wait, or the next kernel could overtake the previous one.
    if (count == 0 && blockIdx.x == 0) await_previous_kernel(stamp);
}

template <int HEAD_SIZE, bool BULK>
__global__ void __launch_bounds__(64, HEAD_SIZE == 64 ? ATTENTION_MAX_CTAS_PER_SM : 6)
    narrow_kernel(const __grid_constant__ attention_arguments arguments, uint64_t *stamp) {
    uint8_t *shared = dynamic_shared();
    release_next_kernel();
    if constexpr (HOPPER_TARGET || !BULK)
        attend_run<HEAD_SIZE, BULK>(arguments, shared_address(shared), stamp);
}

template <int HEAD_SIZE>
status launch_head_size(const launch_site *site, const attention_arguments &arguments) {
    Grid grid = {arguments.setup.ctas, 64,
                 RING_BARRIER_BYTES + arguments.setup.stages * arguments.pool.block_bytes};
    return site->gpu.hopper ? launch<narrow_kernel<HEAD_SIZE, true>>(site, grid, arguments)
                            : launch<narrow_kernel<HEAD_SIZE, false>>(site, grid, arguments);
}

}  // namespace

status attention_narrow_launch(const launch_site *site, const attention_arguments *arguments) {
    return arguments->pool.shape.head_size == 64 ? launch_head_size<64>(site, *arguments)
                                                 : launch_head_size<128>(site, *arguments);
}
