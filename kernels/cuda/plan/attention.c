// Cuts attention's list of (tile, KV head, page) into one run of about equal cost for each CTA.
#include "kernels/cuda/plan/attention.h"

#include <string.h>

enum { CTA_OVERHEAD_BYTES = RING_BARRIER_BYTES + 1024 };

// Costs are in pages. A unit pays for loading its queries and storing its results.
enum {
    NARROW_UNIT_COST = 1,
    WIDE_UNIT_COST = 3,
    // In narrow pages: a wide page, and what a wide step loses in starting and in having no graph.
    WIDE_PAGE_COST = 2,
    WIDE_STEP_COST = 256,
};

// With heads of 128. Together they keep enough bytes in flight to cover memory's latency.
enum { NARROW_CTAS_PER_SM = 4, NARROW_STAGES = 3, WIDE_STAGES = 4 };

static uint32_t unit_cost(const attention_setup *setup) {
    return setup->regime == ATTENTION_NARROW ? NARROW_UNIT_COST : WIDE_UNIT_COST;
}

static uint32_t tile_tokens(const attention_setup *setup) { return setup->rows / setup->group; }

attention_regime attention_choose_regime(const step *batch, uint32_t group) {
    if (group > ATTENTION_NARROW_ROWS) return ATTENTION_WIDE;
    uint64_t narrow = 0, wide = 0;
    for (uint32_t i = 0; i < batch->sequence_count; i++) {
        const step_sequence *sequence = &batch->sequences[i];
        uint64_t pages = sequence_page_count(sequence);
        narrow +=
            (pages + NARROW_UNIT_COST) * DIVIDE_UP(sequence->token_count, ATTENTION_NARROW_ROWS / group);
        wide += (pages + WIDE_UNIT_COST) * DIVIDE_UP(sequence->token_count, ATTENTION_WIDE_ROWS / group);
    }
    return wide * WIDE_PAGE_COST + WIDE_STEP_COST < narrow ? ATTENTION_WIDE : ATTENTION_NARROW;
}

static void fit_kernel(attention_setup *setup, const gpu_traits *gpu, const kv_shape *shape) {
    uint32_t block_bytes = kv_block_bytes(shape->head_size, shape->format);
    uint32_t most_stages = (gpu->shared_bytes - CTA_OVERHEAD_BYTES) / block_bytes;
    if (setup->regime == ATTENTION_WIDE) {
        setup->ctas = gpu->sm_count;
        setup->team_size = 1;
        setup->kernel = gpu->hopper && shape->format == KV_INT8 ? ATTENTION_WIDE_INT8 : ATTENTION_GENERAL;
        setup->rows = setup->kernel == ATTENTION_WIDE_INT8 ? ATTENTION_HOPPER_ROWS : ATTENTION_WIDE_ROWS;
        setup->stages = MIN(WIDE_STAGES, most_stages);
        return;
    }

    uint32_t wanted = NARROW_CTAS_PER_SM * 128 / shape->head_size;
    setup->kernel = shape->format == KV_INT8 ? ATTENTION_NARROW_INT8 : ATTENTION_GENERAL;
    setup->rows = ATTENTION_NARROW_ROWS;
    setup->stages = MIN(NARROW_STAGES, most_stages);
    setup->ctas =
        gpu->sm_count * MIN(wanted, gpu->shared_bytes / (setup->stages * block_bytes + CTA_OVERHEAD_BYTES));
    setup->team_size = shape->kv_heads <= setup->ctas ? shape->kv_heads : 1;
    setup->ctas -= setup->ctas % setup->team_size;
}

void attention_fit(attention_setup *setup, const gpu_traits *gpu, const kv_shape *shape) {
    fit_kernel(setup, gpu, shape);
    setup->by_group = make_divisor(setup->group);
    setup->by_team_size = make_divisor(setup->team_size);
    setup->by_units = make_divisor(setup->kv_heads / setup->team_size);
}

uint32_t attention_tile_count(const attention_setup *setup, const step *batch) {
    uint32_t count = 0, tokens = tile_tokens(setup);
    for (uint32_t i = 0; i < batch->sequence_count; i++)
        count += DIVIDE_UP(batch->sequences[i].token_count, tokens);
    return count;
}

typedef struct {
    uint32_t tiles, tokens, longest;
    uint64_t cost;
} totals;

static totals list_tiles(const attention_setup *setup, const step *batch, query_tile *tiles) {
    totals sum = {};
    uint32_t most = tile_tokens(setup), page_table = 0;
    for (uint32_t i = 0; i < batch->sequence_count; i++) {
        const step_sequence *sequence = &batch->sequences[i];
        for (uint32_t done = 0; done < sequence->token_count; done += most) {
            uint32_t count = MIN(most, sequence->token_count - done), position = sequence->start + done;
            uint32_t earliest = position - sequence->unverified;
            uint32_t first_seen =
                setup->window && earliest >= setup->window ? earliest + 1 - setup->window : 0;
            query_tile tile = {.first_token = sum.tokens + done,
                               .token_count = count,
                               .position = position,
                               .page_table = page_table,
                               .first_page = first_seen / PAGE_TOKENS,
                               .end_page = DIVIDE_UP(position + count, PAGE_TOKENS),
                               .first_fresh_page = (sequence->start - sequence->unverified) / PAGE_TOKENS};
            tiles[sum.tiles++] = tile;
            sum.longest = MAX(sum.longest, tile.end_page - tile.first_page);
            sum.cost += tile.end_page - tile.first_page + unit_cost(setup);
        }
        sum.tokens += sequence->token_count;
        page_table += sequence_page_count(sequence);
    }
    return sum;
}

uint32_t attention_make_plan(const attention_setup *setup, const step *batch,
                             const attention_plan_arrays *plan) {
    totals sum = list_tiles(setup, batch, plan->tiles);
    uint32_t max_splits = MIN(ATTENTION_MAX_SPLITS, setup->partial_rows / MAX(sum.tokens, 1));
    uint32_t teams = setup->ctas / setup->team_size, units_per_tile = setup->kv_heads / setup->team_size;
    uint64_t run = MAX(DIVIDE_UP(sum.cost * units_per_tile, teams), DIVIDE_UP(sum.longest + 1, max_splits));

    uint32_t team = 0, unit = 0, pages_before = 0;
    uint64_t spent = 0;  // before this unit; a team would ideally start at team * run
    for (const query_tile *tile = plan->tiles; tile < plan->tiles + sum.tiles; tile++) {
        uint32_t pages = tile->end_page - tile->first_page;
        for (uint32_t head = 0; head < setup->kv_heads; head += setup->team_size, unit++) {
            uint32_t splits = 1, last_cut = 0;
            for (; team < teams && team * run < spent + pages; team++) {
                uint32_t cut = team * run > spent ? (uint32_t)(team * run - spent) : 0;
                if (cut > last_cut && splits == max_splits) break;
                splits += cut > last_cut;
                last_cut = cut;
                plan->cursors[team] = (attention_cursor){
                    .unit = unit, .page = cut, .split = splits - 1, .pages_before = pages_before + cut};
            }
            for (uint32_t token = tile->first_token; token < tile->first_token + tile->token_count; token++)
                memset(plan->split_counts + (size_t)token * setup->kv_heads + head, (int)splits,
                       setup->team_size);
            spent += pages + unit_cost(setup);
            pages_before += pages;
        }
    }
    for (uint32_t idle = team; idle <= teams; idle++)
        plan->cursors[idle] = (attention_cursor){.unit = unit, .pages_before = pages_before};
    return team * setup->team_size;
}
