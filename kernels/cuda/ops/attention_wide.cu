// Prompt attention over the 8-bit cache, on Hopper's wgmma. Bound by the tensor cores and the exponentials.
//
// Three consumer warpgroups have 64 query rows each. A page's softmax overlaps the mixing of the page before,
// and the other warpgroups' products. Only the queries' high bytes are used, which lets scores come from the
// stored keys at the 8-bit rate. A fourth warpgroup loads blocks and turns their values into scaled BF16, so
// that sums over values are FP32.
#include "kernels/cuda/device/attention_run.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/strip.cuh"
#include "kernels/cuda/device/wgmma.cuh"

// Nothing but an empty kernel is compiled for other GPUs.
#pragma nv_diag_suppress declared_but_not_referenced

namespace {

constexpr uint32_t CONSUMER_WARPS = ATTENTION_HOPPER_ROWS / 16, THREADS = 32 * CONSUMER_WARPS + 128;
constexpr uint32_t STAGES = 6, LOOKAHEAD = 3;
// Scores are measured from a reference that is raised only when a page's weights pass this, which is seldom.
constexpr float LARGEST_WEIGHT = 0x1p16F;
// Converted values are too small by this power of two.
constexpr uint32_t SHRINKAGE_BITS = 33;

// A place in the ring. All that belongs to a page is at a fixed offset from `block`.
template <int HEAD_SIZE>
struct Stage {
    static constexpr uint32_t ROWS_BYTES = PAGE_TOKENS * HEAD_SIZE, SCALES = 2 * ROWS_BYTES,
                              KEY_SCALES = SCALES + 4 * PAGE_TOKENS, BARRIERS = KEY_SCALES + 4 * PAGE_TOKENS,
                              VALUES = SCALES + 1024, BYTES = VALUES + 2 * ROWS_BYTES;

    uint32_t first, block = first, lap = 0;

    // FP32, in the order in which the four lanes of a row read them.
    DEVICE uint32_t key_scales() const { return block + KEY_SCALES; }
    // [64 dimensions][key] swizzled lines. Of 16 dimensions, the 8 even ones come first.
    DEVICE uint32_t values() const { return block + VALUES; }
    DEVICE uint32_t loaded() const { return block + BARRIERS; }
    DEVICE uint32_t converted() const { return loaded() + 8; }
    DEVICE uint32_t used() const { return loaded() + 16; }

    DEVICE void advance() {
        block += BYTES;
        if (block == first + STAGES * BYTES) block = first, lap ^= 1;
    }

    DEVICE void init() const {
        if (threadIdx.x >= STAGES) return;
        Stage own = {first + threadIdx.x * BYTES};
        mbarrier_init(own.loaded(), 1);
        mbarrier_init(own.converted(), 4);
        mbarrier_init(own.used(), CONSUMER_WARPS);
        fence_async_proxy();
    }
};

// Two threads convert each key's value. An unsigned byte read as a BF16 is that many times 2^-133, so one
// multiply-add both centres and scales a pair.
template <int HEAD_SIZE>
struct Converter {
    using Page = Stage<HEAD_SIZE>;
    static constexpr uint32_t CHUNKS = HEAD_SIZE / 32;
    uint32_t scale, key_scale, source, target;  // offsets in a stage

    DEVICE Converter() {
        uint32_t key = threadIdx.x % PAGE_TOKENS, chunk = threadIdx.x % 128 / PAGE_TOKENS * CHUNKS;
        scale = opaque(Page::SCALES + 2 * key);
        key_scale = opaque(4 * (key / 16 * 16 + key / 2 % 4 * 4 + key / 8 % 2 * 2 + key % 2));
        source = opaque(Page::ROWS_BYTES + kv_chunk_offset(HEAD_SIZE, key, chunk));
        target = opaque(chunk / 4 * PAGE_TOKENS * 128 + line_chunk_offset(key, chunk % 4 * 2));
    }

    DEVICE void convert(const Page &page) const {
        // An unwritten scale may be NaN, and is made finite for its weight of zero.
        constexpr uint32_t LARGEST_SCALE = 0x4c80, TWO_TO_100 = 0x71807180,
                           MINUS_TWO_TO_MINUS_26 = 0xb280b280;
        uint4 chunks[CHUNKS];
#pragma unroll
        for (uint32_t i = 0; i < CHUNKS; i++) chunks[i] = shared_at<uint4>((page.block + source) ^ 16 * i);
        uint32_t both =
            min(uint32_t(shared_at<uint16_t>(page.block + scale + 2 * PAGE_TOKENS)), LARGEST_SCALE) * 0x10001;
        if (warp_index() % 4 < 2)
            shared_at<float>(page.key_scales() + key_scale) =
                low_bf16(shared_at<uint16_t>(page.block + scale));
        uint32_t factor = multiply_bf16(both, TWO_TO_100),
                 centre = multiply_bf16(both, MINUS_TWO_TO_MINUS_26);
#pragma unroll
        for (uint32_t i = 0; i < 2 * CHUNKS; i++) {
            auto pair = [&](uint32_t word) {
                return multiply_add_bf16(__byte_perm(word ^ 0x80808080, 0, i % 2 ? 0x4341 : 0x4240), factor,
                                         centre);
            };
            const uint4 &bytes = chunks[i / 2];
            shared_at<uint4>((page.values() + target) ^ 16 * i) = {pair(bytes.x), pair(bytes.y),
                                                                   pair(bytes.z), pair(bytes.w)};
        }
        fence_async_proxy();
    }
};

template <int HEAD_SIZE>
DEVICE void produce(const attention_arguments &arguments, Stage<HEAD_SIZE> page) {
    bool loads = warp_index() == CONSUMER_WARPS + 3;
    PageWalk walk = {AttentionRun(arguments)};
    uint32_t page_count = walk.run.page_count();
    Stage<HEAD_SIZE> ahead = page;
    Converter<HEAD_SIZE> converter;
    await_previous_kernel();
    for (int32_t index = -int32_t(LOOKAHEAD); index < int32_t(page_count); index++) {
        if (index >= 0) {
            mbarrier_wait(page.loaded(), page.lap);
            converter.convert(page);
            __syncwarp();
            if (elect_lane()) mbarrier_arrive(page.converted());
            page.advance();
        }
        if (!loads || index + LOOKAHEAD >= page_count) continue;
        const uint8_t *block = walk.next();
        mbarrier_wait(ahead.used(), ahead.lap ^ 1);
        if (elect_lane()) {
            mbarrier_expect(ahead.loaded(), arguments.pool.block_bytes);
            bulk_copy(ahead.block, block, arguments.pool.block_bytes, ahead.loaded(), L2_EVICT_NORMAL);
        }
        ahead.advance();
    }
}

DEVICE QueryRow own_row(const attention_arguments &arguments, const Span &span, int half) {
    return {arguments.setup, span, threadIdx.x / 32 * 16 + lane_index() / 4 + 8 * half};
}

// A lane holds rows lane / 4 and lane / 4 + 8 of its warp's 16, and keys 8 * eight + 2 * (lane % 4) + i.
template <int HEAD_SIZE>
struct WideAttention {
    uint32_t query[HEAD_SIZE / 32][4], sums[32], weights[4][4], mixed[HEAD_SIZE / 2];
    float query_scales[2], reference[2], totals[2];
    uint32_t own_scales = opaque(lane_index() % 4 * 16);

    // Leaves what store() needs.
    DEVICE void load_query(const attention_arguments &arguments, const Span &span) {
        QueryRow upper = own_row(arguments, span, 0), lower = own_row(arguments, span, 1);
        upper.load_bytes<0, 0>(query, arguments.queries);
        lower.load_bytes<0, 1>(query, arguments.queries);
        query_scales[0] = __ldcg(arguments.queries.scales + upper.index);
        query_scales[1] = __ldcg(arguments.queries.scales + lower.index);
    }

    DEVICE void begin() {
#pragma unroll
        for (int half = 0; half < 2; half++)
            query_scales[half] *= 256, reference[half] = -1e30F, totals[half] = 0;
#pragma unroll
        for (uint32_t &sum : mixed) sum = 0;
    }

    DEVICE void start_scores(const Stage<HEAD_SIZE> &page) {
        uint64_t keys = wgmma_descriptor<HEAD_SIZE>(page.block);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 32; i++) wgmma_int8(sums, query[i], keys + 2 * i, i > 0);
        wgmma_commit();
    }

    DEVICE void start_mixing(const Stage<HEAD_SIZE> &page) {
        uint64_t values = wgmma_transposed_descriptor(page.values(), PAGE_TOKENS * 128);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 4; i++) wgmma_bf16_transposed(mixed, weights[i], values + i * (16 * 128 / 16));
        wgmma_commit();
    }

    DEVICE void pin_mixing() {
#pragma unroll
        for (int i = 0; i < 4; i++) pin_registers(weights[i]);
        pin_registers(mixed);
    }

    template <int PENDING>
    DEVICE void finish_scores() {
        wgmma_wait<PENDING>();
        pin_registers(sums);
    }

    DEVICE void finish_mixing(const Stage<HEAD_SIZE> &page) {
        wgmma_wait<0>();
        pin_mixing();
        if (elect_lane()) mbarrier_arrive(page.used());
    }

    // Works on `sums` in place. Scores are still to be multiplied by the queries' scales.
    template <class Edit>
    DEVICE void make_scores(const Stage<HEAD_SIZE> &page, Edit edit) {
#pragma unroll
        for (int sixteen = 0; sixteen < 4; sixteen++) {
            float scales[4];
            unpack(scales, shared_at<float4>(page.key_scales() + own_scales + 64 * sixteen));
#pragma unroll
            for (int i = 0; i < 8; i++) {
                uint32_t &sum = sums[8 * sixteen + i];
                sum = __float_as_uint(edit(float(int32_t(sum)) * scales[i / 4 * 2 + i % 2], i / 2 % 2,
                                           16 * sixteen + i / 4 * 8 + i % 2));
            }
        }
    }

    DEVICE float weigh(float score, int half, float (&added)[2]) const {
        float weight = fast_exp2(fmaf(score, query_scales[half], -reference[half]));
        added[half] += weight;
        return weight;
    }

    DEVICE void pack_weights() {
#pragma unroll
        for (int i = 0; i < 16; i++)
            weights[i / 4][i % 4] = pack_bf16(__uint_as_float(sums[2 * i]), __uint_as_float(sums[2 * i + 1]));
        pin_mixing();
    }

    // For a page that needs no mask. Fails, spoiling only the sums, if the references are too low.
    DEVICE bool soften_quickly(const Stage<HEAD_SIZE> &page) {
        float added[2] = {-0.0F, -0.0F};  // to which adding takes no instruction
        make_scores(page, [&](float score, int half, int) { return weigh(score, half, added); });
        pin_registers(sums);
        bool fits = !__any_sync(ALL_LANES, added[0] + added[1] > LARGEST_WEIGHT);
        if (fits) totals[0] += added[0], totals[1] += added[1];
        return fits;
    }

    // By this warp alone.
    DEVICE void score_again(const Stage<HEAD_SIZE> &page) {
#pragma unroll
        for (uint32_t &sum : sums) sum = 0;
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 8; i++) {
            uint32_t bytes[4], eight = i % 8, step = i / 8 * 2;
            load_matrices(bytes, page.block + kv_chunk_offset(HEAD_SIZE, 8 * eight + lane_index() % 8,
                                                              2 * step + lane_index() / 8));
            mma_int8<true>(sums + 4 * eight, query[step], bytes[0], bytes[1]);
            mma_int8<true>(sums + 4 * eight, query[step + 1], bytes[2], bytes[3]);
        }
    }

    DEVICE void raise_reference(int half, float most) {
        float raised = fmaxf(reference[half], lanes_max<4>(most) * query_scales[half]),
              shrink = fast_exp2(reference[half] - raised);
        reference[half] = raised;
        totals[half] *= shrink;
#pragma unroll
        for (int i = 0; i < HEAD_SIZE / 4; i++) {
            uint32_t &sum = mixed[i / 2 * 4 + 2 * half + i % 2];
            sum = __float_as_uint(__uint_as_float(sum) * shrink);
        }
    }

    DEVICE void soften(const attention_arguments &arguments, const Span &span, const Stage<HEAD_SIZE> &page,
                       uint32_t number) {
        float most[2] = {-INFINITY, -INFINITY};
        uint32_t own = number * PAGE_TOKENS + lane_index() % 4 * 2,
                 distances[2] = {own_row(arguments, span, 0).position - own,
                                 own_row(arguments, span, 1).position - own};
        make_scores(page, [&](float score, int half, int key) {
            score = is_visible(distances[half], key, arguments.setup.window) ? score : -INFINITY;
            most[half] = fmaxf(most[half], score);
            return score;
        });
        raise_reference(0, most[0]);
        raise_reference(1, most[1]);
#pragma unroll
        for (int i = 0; i < 32; i++)
            sums[i] = __float_as_uint(weigh(__uint_as_float(sums[i]), i / 2 % 2, totals));
    }

    DEVICE void store(const attention_arguments &arguments, const Span &span) const {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float values[HEAD_SIZE / 16][4];
            FOR_STRIP(HEAD_SIZE / 16)
            values[t][b] = __uint_as_float(mixed[8 * t + b % 2 * 4 + 2 * half + b / 2]);
            own_row(arguments, span, half)
                .store(arguments, span, values, reference[half] + SHRINKAGE_BITS,
                       totals[half] / (1ULL << SHRINKAGE_BITS));
        }
    }
};

// Each turn scores one page and mixes the one before, under the new page's softmax where that is quick.
// This leaves the last page's weights, with `stage` still at that page.
template <int HEAD_SIZE>
DEVICE void attend_span(const attention_arguments &arguments, const Span &span,
                        WideAttention<HEAD_SIZE> &attention, Stage<HEAD_SIZE> &stage) {
    uint32_t window = arguments.setup.window, end = span.tile.position + span.tile.token_count;
    // From the first of these to the second, no page needs a mask.
    uint32_t first_plain = window && end > window ? DIVIDE_UP(end - window, PAGE_TOKENS) : 0,
             end_plain = min((span.tile.position + 1) / PAGE_TOKENS, span.end_page);
    mbarrier_wait(stage.converted(), stage.lap);
    attention.start_scores(stage);
    attention.begin();
    attention.template finish_scores<0>();
    auto start_turn = [&] {
        Stage<HEAD_SIZE> before = stage;
        stage.advance();
        mbarrier_wait(stage.converted(), stage.lap);
        attention.start_scores(stage);
        attention.start_mixing(before);
        return before;
    };
    for (uint32_t page = span.first_page;;) {
        attention.soften(arguments, span, stage, page++);
        attention.pack_weights();
        bool fits = true;
        for (uint32_t stop = page < first_plain ? 0 : end_plain; page < stop; page++) {
            Stage<HEAD_SIZE> before = start_turn();
            attention.template finish_scores<1>();
            fits = attention.soften_quickly(stage);
            attention.finish_mixing(before);
            if (!fits) break;
            attention.pack_weights();
        }
        if (page == span.end_page) return;
        if (fits) {
            attention.finish_mixing(start_turn());
            pin_registers(attention.sums);
        } else {
            attention.score_again(stage);
        }
    }
}

template <int HEAD_SIZE>
DEVICE void consume(const attention_arguments &arguments, Stage<HEAD_SIZE> stage, uint64_t *stamp) {
    AttentionRun run(arguments);
    WideAttention<HEAD_SIZE> attention;
    uint32_t count = run.span_count();
    if (count == 0) return await_previous_kernel(stamp);
    Span span = run.span(0);
    await_previous_kernel(stamp);
    attention.load_query(arguments, span);
    for (uint32_t i = 0; i < count; i++) {
        attend_span(arguments, span, attention, stage);
        attention.start_mixing(stage);
        Span next = run.span(min(i + 1, count - 1));
        attention.load_query(arguments, next);
        attention.finish_mixing(stage);
        stage.advance();
        attention.store(arguments, span);
        span = next;
    }
}

template <int HEAD_SIZE>
__global__ void __launch_bounds__(THREADS, 1)
    wide_kernel(const __grid_constant__ attention_arguments arguments, uint64_t *stamp) {
    if constexpr (HOPPER_TARGET) {
        uint8_t *memory = dynamic_shared();
        release_next_kernel();
        Stage<HEAD_SIZE> stage = {uniform(shared_address(memory))};
        stage.init();
        __syncthreads();
        if (warp_index() >= CONSUMER_WARPS) {
            give_up_registers<32>();
            produce(arguments, stage);
        } else {
            take_registers<160>();
            consume(arguments, stage, stamp);
        }
    }
}

}  // namespace

status attention_wide_launch(const launch_site *site, const attention_arguments *arguments) {
    uint32_t ctas = arguments->setup.ctas;
    if (arguments->pool.shape.head_size == 64)
        return launch<wide_kernel<64>>(site, {ctas, THREADS, STAGES * Stage<64>::BYTES}, *arguments);
    return launch<wide_kernel<128>>(site, {ctas, THREADS, STAGES * Stage<128>::BYTES}, *arguments);
}
