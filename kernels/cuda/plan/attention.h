// How to spread attention evenly over the SMs, whatever the lengths of the sequences.
#pragma once

#include "kernels/cuda/layout.h"
#include "kernels/cuda/plan/gpu.h"

// A tile's rows are its tokens times the query heads that share a KV head.
typedef enum {
    ATTENTION_NARROW,  // for decoding: bound by memory
    ATTENTION_WIDE,    // for chunks of a prompt: bound by arithmetic
} attention_regime;

typedef enum {
    ATTENTION_GENERAL,  // either regime, either KV format, any GPU
    ATTENTION_NARROW_INT8,
    ATTENTION_WIDE_INT8,  // Hopper alone
} attention_kernel;

enum {
    ATTENTION_NARROW_ROWS = 8,
    ATTENTION_WIDE_ROWS = 128,
    ATTENTION_HOPPER_ROWS = 192,
    ATTENTION_MAX_SPLITS = 72,
    ATTENTION_MAX_CTAS_PER_SM = 8
};

typedef struct {
    uint32_t kv_heads, group;  // `group` query heads share a KV head
    uint32_t window;
    attention_regime regime;
    attention_kernel kernel;
    uint32_t rows, ctas, stages;
    // A team of CTAs walks the same pages, a KV head each.
    // Heads are neighbours in memory, which reads faster.
    uint32_t team_size;
    divisor by_group, by_team_size, by_units;  // a tile has a unit for each team of KV heads
    uint32_t partial_rows;                     // the room for [split][token]
} attention_setup;

// The arrays of an attention_plan, in host memory.
typedef struct {
    query_tile *tiles;
    attention_cursor *cursors;
    uint8_t *split_counts;
} attention_plan_arrays;

attention_regime attention_choose_regime(const step *batch, uint32_t group);
// Chooses the kernel for the regime, and sets the sizes that follow.
void attention_fit(attention_setup *setup, const gpu_traits *gpu, const kv_shape *shape);
uint32_t attention_tile_count(const attention_setup *setup, const step *batch);
// Page tables are taken to follow one another, each as long as its sequence needs.
uint32_t attention_make_plan(const attention_setup *setup, const step *batch,
                             const attention_plan_arrays *plan);
