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

// Unlike a plain load or a shuffle in a loop, this lets the compiler see that a warp's lanes agree, and so
// keep the loops that follow in uniform registers.
template <class T>
DEVICE T load_uniform(const T *source) {
    T value;
#pragma unroll
    for (uint32_t i = 0; i < sizeof(T) / 4; i++)
        reinterpret_cast<uint32_t *>(&value)[i] = __ldg(reinterpret_cast<const uint32_t *>(source) + i);
    return value;
}

// A run that starts in the middle of a unit leaves that part for last. All CTAs then start at a first page,
// and those that read the same long prefix find it in L2.
struct AttentionRun {
    const attention_arguments &arguments;

    DEVICE explicit AttentionRun(const attention_arguments &given) : arguments(given) {}

    DEVICE attention_plan plan() const { return load_uniform(&arguments.step->plans[arguments.plan]); }
    DEVICE uint32_t team() const { return divide(blockIdx.x, arguments.setup.by_team_size); }
    DEVICE attention_cursor cursor(uint32_t later) const {
        return load_uniform(plan().cursors + team() + later);
    }
    DEVICE uint32_t page_count() const { return cursor(1).pages_before - cursor(0).pages_before; }

    DEVICE uint32_t span_count() const {
        attention_cursor start = cursor(0), end = cursor(1);
        return start.pages_before == end.pages_before ? 0 : end.unit - start.unit + (end.page > 0);
    }

    DEVICE Span span(uint32_t number) const {
        attention_cursor start = cursor(0), end = cursor(1);
        uint32_t index = number + (start.page > 0), unit = start.unit + (index == span_count() ? 0 : index);
        const attention_setup &setup = arguments.setup;
        uint32_t tile_index = divide(unit, setup.by_units);
        query_tile tile = load_uniform(plan().tiles + tile_index);
        return {tile, (unit - team()) * setup.team_size + blockIdx.x - tile_index * setup.kv_heads,
                unit == start.unit ? start.split : 0, tile.first_page + (unit == start.unit ? start.page : 0),
                unit == end.unit ? tile.first_page + end.page : tile.end_page};
    }
};

// The blocks of a run, one after another.
// A whole warp walks together, each lane fetching one entry of the table.
struct PageWalk {
    AttentionRun run;
    uint32_t spans_done = 0, entry = 0, end_entry = 0, fresh_entry = 0, end_slot = 0, head = 0, lane = 0,
             own_page = 0;

    // There must be another.
    DEVICE const uint8_t *next() {
        const attention_arguments &arguments = run.arguments;
        if (entry == end_entry) {
            Span span = run.span(spans_done++);
            entry = span.tile.page_table + span.first_page;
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
    pacer.delay(walk.run.team() * arguments.setup.team_size * arguments.block_ps / 1000);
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
        uint32_t wanted = divide(row, setup.by_group), token = min(wanted, span.tile.token_count - 1);
        real = wanted == token;
        position = span.tile.position + token;
        index = ((span.tile.first_token + token) * setup.kv_heads + span.head - wanted) * setup.group + row;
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
