// Chooses a product's tile and splits by a model of its time. The constants are SM cycles, fitted on an H100.
#include <math.h>

#include "kernels/cuda/plan/matmul.h"

// More weights than this on their way to one SM only queue in L2, and delay the loads of other kernels.
enum { BYTES_IN_FLIGHT = 64 << 10, EARLY_BYTES_IN_FLIGHT = 32 << 10 };
// Pairs start more slowly, which pays only with more input than this.
enum { PAIRED_INPUT_BYTES = 2 << 20 };

static const double SM_BYTES_PER_CYCLE = 48;        // what one SM can take in from L2
static const double L2_BYTES_PER_CYCLE = 4600;      // what all can
static const double MEMORY_BYTES_PER_CYCLE = 2700;  // device memory, counting what was loaded early as free

static const uint32_t TILE_TOKENS[] = {MATMUL_MIN_TILE_TOKENS, 16, 32, 64, 96, 128, 160, 192, 224,
                                       MATMUL_MAX_TILE_TOKENS};

// Whether there is a kernel for such a tile. Two stages of it must fit any GPU that uses it.
static bool has_tile(const gpu_traits *gpu, weight_format format, uint32_t tokens) {
    if (!gpu->hopper) return tokens == 16 || tokens == (format == WEIGHTS_BF16 ? 32 : 64);
    return INPUT_BLOCKS(format) == 1 || (tokens <= 128 && tokens != 96);
}

static uint32_t line_bytes(const device_matrix *weights, const matmul_plan *plan) {
    return INPUT_BLOCKS(weights->format) * plan->tile_tokens * TILE_COLUMNS;
}

static uint32_t stage_bytes(const device_matrix *weights, const matmul_plan *plan) {
    return MATMUL_STAGE_TILES(weights->format, plan->tile_tokens) *
           (line_bytes(weights, plan) + tile_bytes(weights));
}

static uint32_t round_count(const matmul_plan *plan) {
    return DIVIDE_UP(plan->row_items * plan->token_items * plan->splits, plan->ctas);
}

uint32_t matmul_shared_bytes(const device_matrix *weights, const matmul_plan *plan) {
    uint32_t warpgroup_bytes = plan->tile_tokens * MATMUL_TOKEN_BYTES(weights->format, plan->routed);
    if (plan->routed || round_count(plan) > 1) warpgroup_bytes += MATMUL_STAGING_BYTES(plan->tile_tokens);
    return plan->stages * stage_bytes(weights, plan) + RING_BARRIER_BYTES + 2 * warpgroup_bytes;
}

static double column_tile_cycles(const device_matrix *weights, const matmul_plan *plan) {
    bool packed = weights->format == WEIGHTS_INT4 || weights->format == WEIGHTS_GROUPED;
    double tokens = plan->tile_tokens,
           arithmetic =
               INPUT_BLOCKS(weights->format) * (packed ? fmax(4.2 * tokens, 270 + 1.8 * tokens) : 4 * tokens);
    double bytes = line_bytes(weights, plan) + tile_bytes(weights),
           shared = plan->paired ? tokens * TILE_COLUMNS / 2 : 0;
    return fmax(arithmetic,
                fmax(bytes / SM_BYTES_PER_CYCLE, (bytes - shared) * plan->ctas / L2_BYTES_PER_CYCLE));
}

static double estimate_cycles(const device_matrix *weights, uint32_t tokens, const matmul_plan *plan) {
    double storing = 300 + 10.0 * plan->tile_tokens;
    double computing =
        round_count(plan) *
        (longest_split(weights->columns, plan->splits) * column_tile_cycles(weights, plan) + storing);
    double streaming = (double)plan->row_items * column_tile_count(weights->columns) * tile_bytes(weights) /
                       MEMORY_BYTES_PER_CYCLE;
    // The next kernel sums the splits, with one CTA for each token, four at a time.
    double summing = (plan->splits > 4 ? 4.0 : 2.0) * plan->splits * weights->rows *
                     (1 / SM_BYTES_PER_CYCLE + tokens / L2_BYTES_PER_CYCLE);
    return fmax(computing, streaming) + 0.5 * computing + 1.5 * summing;
}

// Fills in what follows from the tile and the splits.
static void complete(matmul_plan *plan, const gpu_traits *gpu, const device_matrix *weights,
                     uint32_t tokens) {
    plan->row_items = weights->rows / TILE_ROWS;
    uint32_t items = plan->row_items * plan->token_items * plan->splits,
             rounds = DIVIDE_UP(items, gpu->sm_count & ~1U);
    plan->ctas = MIN(items, plan->routed ? gpu->sm_count & ~1U : ROUND_UP(DIVIDE_UP(items, rounds), 2));

    plan->paired = plan->tile_tokens >= MATMUL_MIN_PAIRED_TILE_TOKENS &&
                   (uint64_t)tokens * weights->columns > PAIRED_INPUT_BYTES;

    uint32_t depth = MATMUL_STAGE_TILES(weights->format, plan->tile_tokens),
             weight_bytes = depth * tile_bytes(weights);
    uint32_t room = gpu->shared_bytes - matmul_shared_bytes(weights, plan);
    uint32_t steps = rounds * longest_split(weights->columns, plan->splits) / depth;
    plan->stages = MIN(MIN(room / stage_bytes(weights, plan), RING_MAX_STAGES), MAX(steps, 2));
    bool streams = plan->tile_tokens <= 64;
    plan->stages_in_flight =
        streams ? MIN(plan->stages, DIVIDE_UP(BYTES_IN_FLIGHT, weight_bytes)) : plan->stages;
    plan->early_stages_in_flight =
        streams ? MIN(plan->stages, DIVIDE_UP(EARLY_BYTES_IN_FLIGHT, weight_bytes)) : plan->stages;
}

matmul_plan matmul_choose_plan(const gpu_traits *gpu, const device_matrix *weights, uint32_t tokens,
                               uint32_t max_splits) {
    max_splits = MIN(MIN(max_splits, MATMUL_MAX_SPLITS), DIVIDE_UP(weights->columns, COLUMN_UNIT));
    matmul_plan best = {};
    double best_cycles = INFINITY;
    for (size_t i = 0; i < COUNT_OF(TILE_TOKENS); i++) {
        if (!has_tile(gpu, weights->format, TILE_TOKENS[i])) continue;
        for (uint32_t splits = 1; splits <= max_splits; splits++) {
            matmul_plan plan = {.tile_tokens = TILE_TOKENS[i],
                                .token_items = DIVIDE_UP(tokens, TILE_TOKENS[i]),
                                .splits = splits};
            complete(&plan, gpu, weights, tokens);
            double cycles = estimate_cycles(weights, tokens, &plan);
            if (cycles >= best_cycles) continue;
            best = plan;
            best_cycles = cycles;
        }
    }
    return best;
}

// The narrowest tile that takes a busy expert's tokens in as few tiles as the widest would.
static uint32_t choose_expert_tile(const gpu_traits *gpu, const expert_load *load) {
    double mean = (double)load->tokens * load->active / load->experts;
    uint32_t busy = MIN(load->tokens, (uint32_t)(mean + 2 * sqrt(mean)) + 1), best = 0;
    for (const uint32_t *tile = TILE_TOKENS; *tile <= MATMUL_MAX_EXPERT_TILE_TOKENS; tile++) {
        if (!has_tile(gpu, load->formats[0], *tile) || !has_tile(gpu, load->formats[1], *tile)) continue;
        if (!best || DIVIDE_UP(busy, *tile) < DIVIDE_UP(busy, best)) best = *tile;
    }
    return best;
}

matmul_plan matmul_choose_expert_plan(const gpu_traits *gpu, const device_matrix *weights,
                                      const expert_load *load) {
    uint32_t routes = load->tokens * load->active;
    matmul_plan plan = {.tile_tokens = choose_expert_tile(gpu, load), .splits = 1, .routed = true};
    plan.token_items = MIN(routes, load->held + routes / plan.tile_tokens);
    complete(&plan, gpu, weights, routes);
    return plan;
}
