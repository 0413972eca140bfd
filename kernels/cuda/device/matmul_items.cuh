// The items of a matrix product. CTAs take them in turn, and each warp of a CTA works the list out for
// itself.
#pragma once

#include "kernels/cuda/device/route_choice.cuh"
#include "kernels/cuda/ops/matmul.h"

struct Item {
    uint32_t row_tile, weight_tile;          // among the product's rows, and among those of every expert
    uint32_t token_item, input_item, split;  // the tile of the product, and of the input
    uint32_t first_column_tile, column_tiles;
    uint32_t routed_tokens;  // an expert's, from this tile on
    bool weights_shared;     // with another item
};

// Items that run together cover a patch of up to eight token tiles, so that both operands are reused in L2.
// The two items of a pair differ only in their rows.
DEVICE Item find_item(const planned_matrix &matrix, uint32_t index) {
    constexpr uint32_t PATCH = 8;
    const matmul_plan &plan = matrix.plan;
    uint32_t member = index & plan.paired, group = index >> plan.paired, split = group % plan.splits;
    uint32_t row_group = group / plan.splits, token_item = 0;
    if (plan.token_items > 1) {
        uint32_t patch_items = PATCH * plan.row_items >> plan.paired, within = row_group % patch_items;
        token_item = row_group / patch_items * PATCH;
        uint32_t width = min(PATCH, plan.token_items - token_item);
        token_item += within % width;
        row_group = within / width;
    }
    uint32_t first = split_first_tile(matrix.weights.columns, plan.splits, split);
    uint32_t row_tile = (row_group << plan.paired) + member;
    return {row_tile,
            row_tile,
            token_item,
            token_item,
            split,
            first,
            split_first_tile(matrix.weights.columns, plan.splits, split + 1) - first,
            0,
            plan.token_items > 1};
}

struct DenseItems {
    const planned_matrix &matrix;

    DEVICE explicit DenseItems(const matmul_arguments &arguments) : matrix(arguments.own) {}
    DEVICE uint32_t count() const {
        return matrix.plan.row_items * matrix.plan.token_items * matrix.plan.splits;
    }
    DEVICE void release_next() const { release_next_kernel(); }
    DEVICE Item take(uint32_t index) const { return find_item(matrix, index); }
};

// The tiles that experts have filled, in the experts' order, so that one expert's tiles run together. Each
// lane keeps the tallies of a few experts. An item is found one turn early, as it may need a load.
template <uint32_t TOKENS>
struct ExpertItems {
    static constexpr int LANE_EXPERTS = MAX_EXPERTS / 32;

    const matmul_arguments &arguments;
    uint32_t tokens[LANE_EXPERTS], first_tile, total;
    Route chosen;
    Item upcoming;

    DEVICE bool chooses() const { return TOKENS <= 16 && arguments.chooses; }

    // The down product starts only after the gate and up product's wait, when the routes are known.
    DEVICE explicit ExpertItems(const matmul_arguments &given) : arguments(given) {
        if (chooses())
            have_ready(arguments.choice.scores.data, arguments.choice.experts, arguments.choice.totals);
        if (arguments.output == MATMUL_TO_GATED) await_previous_kernel();
        if (chooses()) chosen = choose_routes(arguments.choice, 0);
        total = (chooses() ? arguments.choice.active : count_tiles()) * arguments.own.plan.row_items;
        find(blockIdx.x);
    }

    DEVICE uint32_t count_tiles() {
        const uint4 *tallies =
            reinterpret_cast<const uint4 *>(arguments.routes.tally->tokens + LANE_EXPERTS * lane_index());
        uint32_t own = 0;
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i += 4) {
            uint4 four = __ldcg(tallies + i / 4);
            tokens[i] = four.x, tokens[i + 1] = four.y, tokens[i + 2] = four.z, tokens[i + 3] = four.w;
        }
#pragma unroll
        for (uint32_t each : tokens) own += DIVIDE_UP(each, TOKENS);
        uint32_t end = own;
#pragma unroll
        for (uint32_t distance = 1; distance < 32; distance *= 2) {
            uint32_t before = __shfl_up_sync(ALL_LANES, end, distance);
            if (lane_index() >= distance) end += before;
        }
        first_tile = end - own;
        return __shfl_sync(ALL_LANES, end, 31);
    }

    // The next kernels read the routes before their waits.
    DEVICE void release_next() const {
        if (chooses() && blockIdx.x == 0) {
            if (threadIdx.x >= 32) return;
            if (lane_index() < arguments.choice.active) {
                arguments.routes.tally->tokens[chosen.slot] = 1;
                record_route(arguments.choice, arguments.routes, chosen, chosen.slot * TOKENS, 0, 1);
            }
            __threadfence();
            __syncwarp();
        }
        release_next_kernel();
    }

    DEVICE uint32_t count() const { return total; }

    DEVICE Item take(uint32_t index) {
        Item item = upcoming;
        item.input_item = chooses() ? 0 : item.token_item;
        find(index + gridDim.x);
        return item;
    }

    struct Tile {
        uint32_t expert, turn, tokens;  // which of the expert's tiles it is, and the tokens in them all
    };

    DEVICE Tile find_tile(uint32_t wanted) const {
        if (chooses()) return {__shfl_sync(ALL_LANES, chosen.slot, wanted), 0, 1};
        uint32_t start = first_tile;
        Tile own = {};
#pragma unroll
        for (int i = 0; i < LANE_EXPERTS; i++) {
            if (start <= wanted) own = {LANE_EXPERTS * lane_index() + i, wanted - start, tokens[i]};
            start += DIVIDE_UP(tokens[i], TOKENS);
        }
        int owner = 31 - __clz(int(__ballot_sync(ALL_LANES, first_tile <= wanted)));
        return {__shfl_sync(ALL_LANES, own.expert, owner), __shfl_sync(ALL_LANES, own.turn, owner),
                __shfl_sync(ALL_LANES, own.tokens, owner)};
    }

    DEVICE void find(uint32_t index) {
        if (index >= total) return;
        uint32_t row_items = arguments.own.plan.row_items, wanted = index / row_items,
                 row_tile = index - wanted * row_items;
        Tile tile = find_tile(wanted);
        upcoming = {.row_tile = row_tile,
                    .weight_tile = tile.expert * row_items + row_tile,
                    .token_item = tile.expert,
                    .column_tiles = column_tile_count(arguments.own.weights.columns),
                    .routed_tokens = tile.tokens - tile.turn * TOKENS,
                    .weights_shared = tile.tokens > TOKENS};
        if (tile.turn) upcoming.token_item = __ldcg(further_tile(&arguments.routes, tile.expert, tile.turn));
    }
};
