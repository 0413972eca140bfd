// What attention kernels share: walking a CTA's run of the plan,
// feeding its pages into a ring, and query rows.
#pragma once

#include <type_traits>

#include "kernels/cuda/device/ring.cuh"
#include "kernels/cuda/device/strip.cuh"
#include "kernels/cuda/ops/attention.h"

// The pages of one unit that one CTA handles.
struct Span {
    query_tile tile;
    uint32_t head, split, first_page, end_page;
};

// A run that starts in the middle of a unit leaves that part for last. All CTAs then start at a first page,
// and those that read the same long prefix find it in L2.
struct AttentionRun {
    const attention_arguments &arguments;
    uint32_t done = 0;

    DEVICE explicit AttentionRun(const attention_arguments &given) : arguments(given) {}

    DEVICE const attention_plan &plan() const { return arguments.step->plans[arguments.plan]; }
    DEVICE const attention_cursor *cursors() const {
        return plan().cursors + blockIdx.x / arguments.setup.team_size;
    }
    DEVICE uint32_t page_count() const {
        return uniform(cursors()[1].pages_before - cursors()[0].pages_before);
    }

    DEVICE bool next(Span &span) {
        attention_cursor start = cursors()[0], end = cursors()[1];
        uint32_t count = start.pages_before == end.pages_before ? 0 : end.unit - start.unit + (end.page > 0);
        if (done == uniform(count)) return false;
        uint32_t index = uniform(start.page) ? ++done : done++,
                 unit = start.unit + (index == count ? 0 : index);
        uint32_t team_size = arguments.setup.team_size, units_per_tile = arguments.setup.kv_heads / team_size;
        span.tile = plan().tiles[unit / units_per_tile];
        span.head = unit % units_per_tile * team_size + blockIdx.x % team_size;
        span.split = unit == start.unit ? start.split : 0;
        span.first_page = uniform(span.tile.first_page + (unit == start.unit ? start.page : 0));
        span.end_page = uniform(unit == end.unit ? span.tile.first_page + end.page : span.tile.end_page);
        return true;
    }
};

// The blocks of a run, one after another.
// A whole warp walks together, each lane fetching one entry of the table.
struct PageWalk {
    AttentionRun run;
    uint32_t entry = 0, end_entry = 0, fresh_entry = 0, end_slot = 0, head = 0, lane = 0, own_page = 0;

    // There must be another.
    DEVICE const uint8_t *next() {
        const attention_arguments &arguments = run.arguments;
        if (entry == end_entry) {
            Span span;
            run.next(span);
            entry = uniform(span.tile.page_table) + span.first_page;
            end_entry = entry + span.end_page - span.first_page;
            fresh_entry = span.tile.page_table + span.tile.first_fresh_page;
            end_slot = span.tile.page_table * PAGE_TOKENS + span.tile.position + span.tile.token_count;
            head = span.head;
            lane = 0;
        }
        if (lane % 32 == 0 && entry + lane_index() < end_entry)
            own_page = __ldg(arguments.step->pages + entry + lane_index());
        entry++;
        return pool_block(&arguments.pool, arguments.layer, __shfl_sync(ALL_LANES, own_page, lane++), head);
    }

    // Of the block that next() last gave: whether this step writes to it,
    // and how many of its tokens are needed. A block past the end of a tile that moved back is loaded whole.
    DEVICE bool is_fresh() const { return entry > fresh_entry; }
    DEVICE uint32_t token_count() const {
        return min(end_slot - (entry - 1) * PAGE_TOKENS - 1, PAGE_TOKENS - 1U) + 1;
    }
};

// Of a partly filled block, only the rows in use and the scales.
template <bool BULK>
DEVICE void load_block(Ring<BULK> &ring, uint32_t target, const uint8_t *block, const device_pool &pool,
                       uint32_t tokens, uint64_t policy) {
    uint32_t row_bytes = kv_row_bytes(pool.shape.head_size, pool.shape.format),
             values = PAGE_TOKENS * row_bytes;
    uint32_t bytes = pool.block_bytes - 2 * (PAGE_TOKENS - tokens) * row_bytes;
    ring.claim(bytes);
    if (tokens == PAGE_TOKENS) {
        ring.copy(target, block, bytes, policy);
    } else {
        ring.copy(target, block, tokens * row_bytes, policy);
        ring.copy(target + values, block + values, tokens * row_bytes, policy);
        if (pool.shape.format == KV_INT8)
            ring.copy(target + 2 * values, block + 2 * values, pool.block_bytes - 2 * values, policy);
    }
    ring.submit();
}

// A producer warp. Pages that earlier steps wrote are loaded without waiting for the previous kernel.
// Pacing keeps CTAs level, so that they end together and neighbouring heads are read together.
template <bool BULK>
DEVICE void feed_pages(const attention_arguments &arguments, Ring<BULK> ring, uint32_t stages) {
    uint64_t policy = arguments.setup.regime == ATTENTION_NARROW ? L2_EVICT_FIRST : L2_EVICT_NORMAL;
    uint32_t block_bytes = arguments.pool.block_bytes;
    Pacer pacer;
    PageWalk walk = {AttentionRun(arguments)};
    uint32_t page_ns = walk.run.plan().busy_ctas * arguments.block_ps / 1000;
    pacer.delay(blockIdx.x / arguments.setup.team_size * arguments.setup.team_size * arguments.block_ps /
                1000);
    bool waited = false;
    for (uint32_t i = 0, count = walk.run.page_count(); i < count; i++) {
        const uint8_t *block = walk.next();
        if (!waited && walk.is_fresh()) {
            have_ready(block);
            await_previous_kernel();
            waited = true;
        }
        uint32_t tokens = uniform(walk.token_count());
        if (i > 0) pacer.delay(page_ns * tokens / PAGE_TOKENS);
        if (arguments.block_ps) pacer.await();
        load_block(ring, stages + ring.stage * block_bytes, block, arguments.pool, tokens, policy);
    }
    ring.drain();
}

DEVICE bool is_visible(uint32_t position, uint32_t key, uint32_t window) {
    return position - key < (window ? window : 1U << 31);
}

// Whether some position from `first` to `end` - 1 cannot see some key of the page.
DEVICE bool needs_mask(uint32_t first, uint32_t end, uint32_t page, uint32_t window) {
    return (page + 1) * PAGE_TOKENS > first + 1 || (window && page * PAGE_TOKENS + window < end);
}

// Row `row` of a span, which four lanes share. Rows past the tile's end repeat its last token.
struct QueryRow {
    uint32_t index, position;  // among [token][query head], and in the sequence
    bool real;

    DEVICE QueryRow(const attention_setup &setup, const Span &span, uint32_t row) {
        uint32_t token = min(row / setup.group, span.tile.token_count - 1);
        real = row / setup.group < span.tile.token_count;
        position = span.tile.position + token;
        index =
            ((span.tile.first_token + token) * setup.kv_heads + span.head) * setup.group + row % setup.group;
    }

    // Loads the row's high or low bytes (PLANE 0 or 1) as the upper or lower HALF of tensor-core operands.
    template <int PLANE, int HALF, int STEPS>
    DEVICE void load_bytes(uint32_t (&operands)[STEPS][4], const attention_queries &queries) const {
        using Chunk = std::conditional_t<STEPS == 4, uint4, uint2>;
        const auto *chunks =
            reinterpret_cast<const Chunk *>(queries.rows) + (2 * size_t(index) + PLANE) * STRIP_LANES;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            Chunk chunk = __ldcg(chunks + 4 * i + lane_index() % 4);
#pragma unroll
            for (int t = 0; t < STEPS; t++) operands[t][2 * i + HALF] = (&chunk.x)[t];
        }
    }

    // Writes the row's weight, and gives where its values go and what normalises them. `total` is the lane's
    // share of the denominator, in units of 2 ^ `reference`. The whole warp must call it.
    DEVICE uint16_t *finish(const attention_arguments &arguments, const Span &span, float reference,
                            float total, float &factor) const {
        const attention_setup &setup = arguments.setup;
        size_t partial =
            size_t(span.split) * arguments.step->token_count * setup.kv_heads * setup.group + index;
        total = lanes_sum<4>(total);
        factor = total == 0 ? 0 : fast_reciprocal(total);
        if (real && lane_index() % 4 == 0) arguments.partials.weights[partial] = reference + __log2f(total);
        return arguments.partials.values + partial * arguments.pool.shape.head_size;
    }

    // A lane has dimensions 16 * t + 4 * (lane % 4) + b.
    template <int SIXTEENS>
    DEVICE void store(const attention_arguments &arguments, const Span &span,
                      const float (&values)[SIXTEENS][4], float reference, float total) const {
        float factor;
        uint16_t *own =
            finish(arguments, span, reference, total, factor) + partial_offset(lane_index() % 4 * 4);
#pragma unroll
        for (int t = 0; t < SIXTEENS; t++) {
            if (t & 2) continue;
            uint2 first = four_to_bf16(values[t], factor), second = four_to_bf16(values[t + 2], factor);
            if (real)
                *reinterpret_cast<uint4 *>(own + partial_offset(16 * t)) = {first.x, first.y, second.x,
                                                                            second.y};
        }
    }
};
