// How data lies in device memory: the agreement between the host code and the kernels.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/base/numbers.h"
#include "common/compute/program.h"
#include "common/compute/relay.h"
#include "common/compute/sampling.h"
#include "common/compute/step.h"

// Lets a kernel divide by multiplying, if the number times the divisor is under 2^31.
typedef struct {
    uint32_t factor;
} divisor;

SHARED_INLINE divisor make_divisor(uint32_t value) {
    divisor made = {(1U << 31) / value + 1};
    return made;
}

SHARED_INLINE uint32_t divide(uint32_t number, divisor by) {
    return (uint64_t)(2 * number) * by.factor >> 32;
}

// ---- Matrices ----
//
// A matrix's rows are padded with zeros to ROW_UNIT. The rows of a gate and up matrix alternate.
//
// cuBLASLt takes plain rows. Our own kernel takes tiles, padded to COLUMN_UNIT and stored exactly as shared
// memory holds them, so that a stage is one bulk copy. Weights are [row tile][column tile] tiles; inputs are
// [token tile][column tile][token] lines. A line is TILE_COLUMNS bytes in 8 chunks of 16. Chunk c holds the
// columns 32 * t + 4 * c + b at byte 4 * t + b, which gives each tensor-core lane one whole INT4 group, and
// stands at c ^ (line % 8), the 128-byte swizzle.
//
// A tile of 16-bit values is two blocks of lines, whose 16 chunks are numbered straight through. The same
// columns are then in chunk 2 * c + b % 2, at byte 4 * t + 2 * (b / 2).
enum {
    TILE_ROWS = 128,
    TILE_COLUMNS = 128,
    ROW_UNIT = 2 * TILE_ROWS,
    COLUMN_UNIT = 2 * TILE_COLUMNS,
    INT4_NIBBLE_BYTES = TILE_ROWS * TILE_COLUMNS / 2,  // [line][group][16], then the codes
    INT4_TILE_BYTES = INT4_NIBBLE_BYTES + TILE_ROWS * 4,
    // In place of codes, WEIGHTS_GROUPED has FP16 scales and then zeros, as [pair of rows][group][row].
    GROUP_SCALE_BYTES = TILE_ROWS * 2,
    GROUP_BYTES = GROUP_SCALE_BYTES + TILE_ROWS,
    BYTE_TILE_BYTES = TILE_ROWS * TILE_COLUMNS,
    MATMUL_MAX_SPLITS = 8,
};

SHARED_INLINE uint32_t column_tile_count(uint32_t columns) {
    return ROUND_UP(columns, COLUMN_UNIT) / TILE_COLUMNS;
}

// Where one of the `splits` parts of a product's columns starts.
SHARED_INLINE uint32_t split_first_tile(uint32_t columns, uint32_t splits, uint32_t split) {
    return DIVIDE_UP(columns, COLUMN_UNIT) * split / splits * (COLUMN_UNIT / TILE_COLUMNS);
}

// In tiles. The last is as long as any.
SHARED_INLINE uint32_t longest_split(uint32_t columns, uint32_t splits) {
    return column_tile_count(columns) - split_first_tile(columns, splits, splits - 1);
}

// A lane's accumulators are lines g and g + 8 of its warp's 16. These hold neighbouring rows.
SHARED_INLINE uint32_t tile_line(uint32_t row) { return (row & 0x70) | (row & 1) << 3 | (row >> 1 & 7); }
SHARED_INLINE uint32_t line_chunk_offset(uint32_t line, uint32_t chunk) {
    return line * TILE_COLUMNS + (chunk ^ (line & 7)) * 16;
}

// The bytes of one input value, and so the blocks of lines in a tile of inputs.
#define INPUT_BLOCKS(format) ((format) == WEIGHTS_BF16 || (format) == WEIGHTS_GROUPED ? 2U : 1U)

// The experts that a rank holds lie one after another, as if they were one tall matrix.
typedef struct {
    weight_format format;
    bool tiled;
    uint32_t rows, columns;  // of one expert; rows with their padding
    uint32_t tile_groups;    // WEIGHTS_GROUPED: the groups in a row of a tile, 1, 2 or 4
    uint8_t *data;
    float *row_scales;  // [rows]; NULL for plain BF16
} device_matrix;

SHARED_INLINE uint32_t tile_bytes(const device_matrix *self) {
    if (self->format == WEIGHTS_GROUPED) return INT4_NIBBLE_BYTES + self->tile_groups * GROUP_BYTES;
    return self->format == WEIGHTS_INT4 ? INT4_TILE_BYTES : INPUT_BLOCKS(self->format) * BYTE_TILE_BYTES;
}

SHARED_INLINE uint8_t *matrix_tile(const device_matrix *self, uint32_t row_tile, uint32_t column_tile) {
    return self->data +
           ((size_t)row_tile * column_tile_count(self->columns) + column_tile) * tile_bytes(self);
}

// The input of a matrix, in its format and layout. Each split of the columns may have its own scale.
typedef struct {
    uint8_t *data;
    float *token_scales;  // [split][padded token]
    int32_t
        *token_sums;  // likewise: the bytes' sum times INT4_ZERO, which an INT4 product must take off again
    uint16_t split_columns[MATMUL_MAX_SPLITS + 1];        // where each starts, and the last ends
    uint32_t splits, padded_tokens, tile_tokens, blocks;  // blocks in a token tile
} matrix_input;

SHARED_INLINE uint8_t *input_lines(const matrix_input *self, uint32_t token_tile, uint32_t block) {
    return self->data + ((size_t)token_tile * self->blocks + block) * self->tile_tokens * TILE_COLUMNS;
}

// A matrix's output: the sum of `splits` arrays of [token][width], times the scales if there are any.
typedef struct {
    void *data;
    bool plain;     // made by cuBLASLt
    bool is_float;  // else BF16
    uint32_t width, splits;
    size_t split_elements;
    const float *row_scales, *token_scales;
} matrix_product;

// [token][width], as wide as a product that adds to it. It is FP32, or BF16 between products of FP8, whose
// rounding is sixteen times as coarse.
typedef struct {
    void *data;
    bool is_float;
    uint32_t width;
} device_residual;

// ---- Experts ----
//
// Each route of a token to an expert on this rank gets a place: a line in a token tile that is the expert's
// own. Experts are numbered here by their slots in the tall matrix. An expert's first tile has its number,
// and any more are handed out as they fill. Places vary from run to run, but no result depends on them.
#define NO_PLACE UINT32_MAX

// One layer's, zeroed before the step. Its experts' lists of further tiles follow, each `more_tiles` long.
typedef struct {
    uint32_t tokens[MAX_EXPERTS];
    uint32_t tiles_added, unused[3];
} route_tally;

typedef struct {
    route_tally *tally;
    uint32_t *places;   // [token][route]; NO_PLACE if the expert is on another rank
    float *weights;     // [token][route]
    uint32_t *targets;  // [place]: its row of the down product, in which each route is a split
    uint32_t active, more_tiles;
} device_routes;

// Where the number of an expert's tile is, for any but its first. It is 0 until the tile is handed out.
SHARED_INLINE uint32_t *further_tile(const device_routes *self, uint32_t expert, uint32_t tile) {
    return (uint32_t *)(self->tally + 1) + expert * self->more_tiles + tile - 1;
}

// ---- KV ----
//
// The pool is [layer][page][KV head] blocks. A block is the rows of K, the rows of V and, for KV_INT8, the
// BF16 scales of K and then of V. A row's 16-byte chunks are swizzled so that eight rows cover all banks.
#define KV_LAYOUT_NAME "cuda-1"

SHARED_INLINE uint32_t kv_row_bytes(uint32_t head_size, kv_format format) {
    return format == KV_INT8 ? head_size : 2 * head_size;
}
SHARED_INLINE uint32_t kv_block_bytes(uint32_t head_size, kv_format format) {
    return 2 * PAGE_TOKENS * (kv_row_bytes(head_size, format) + (format == KV_INT8 ? 2 : 0));
}
SHARED_INLINE uint32_t kv_chunk_offset(uint32_t row_bytes, uint32_t token, uint32_t chunk) {
    return token * row_bytes + (chunk ^ (row_bytes == 64 ? token >> 1 & 3 : token & 7)) * 16;
}

typedef struct {
    uint8_t *data;
    kv_shape shape;
    uint32_t page_count, block_bytes;
} device_pool;

SHARED_INLINE uint8_t *pool_block(const device_pool *pool, uint32_t layer, uint32_t page, uint32_t head) {
    return pool->data +
           (((size_t)layer * pool->page_count + page) * pool->shape.kv_heads + head) * pool->block_bytes;
}

// ---- A step ----
//
// Uploaded whole before the step's first kernel, so a kernel may read it before waiting for the one before.
enum { MAX_WINDOWS = 2 };  // different attention windows in one model

static inline uint32_t sequence_page_count(const step_sequence *sequence) {
    return DIVIDE_UP(sequence->start + sequence->token_count, PAGE_TOKENS);
}

typedef struct {
    int32_t id;
    uint32_t position, page, slot;
} step_token;

typedef struct {
    uint32_t token;  // index in the step
    int32_t forced;
    int32_t mask;         // index in `masks`, or -1
    uint32_t later_rows;  // of its sequence
} step_output;

// Consecutive tokens of one sequence, whose query heads fill one CTA's rows.
typedef struct {
    uint32_t first_token, token_count, position;
    uint32_t page_table;            // index in `pages` of the sequence's first page
    uint32_t first_page, end_page;  // what the tile can see, however far it moves back
    uint32_t first_fresh_page;      // the first that this step may write
    uint32_t unused;
} query_tile;

// Attention's work is one long list: for each tile and KV head (a unit), its pages. A CTA works from its own
// cursor to the next CTA's. A unit that is cut in several splits leaves a partial result for each.
typedef struct {
    uint32_t unit, page, split;
    uint32_t pages_before;  // in the whole list
} attention_cursor;

typedef struct {
    const query_tile *tiles;
    const attention_cursor *cursors;  // [CTAs + 1]
    const uint8_t *split_counts;      // [token][KV head]
    uint32_t busy_ctas;
} attention_plan;

typedef struct {
    uint32_t token_count, output_count;
    const step_token *tokens;
    const step_output *outputs;
    const uint32_t *pages, *masks;
    attention_plan plans[MAX_WINDOWS];
    int32_t *drawn;  // [output], in host memory, like the next
    row_logprobs *logprobs;
} step_data;

// Queries are [token][query head] rows of 2 * head_size bytes. Kernels on integer tensor cores take 16-bit
// fixed point, as a row of high bytes and a row of low ones, both signed and ordered like a tile's line.
// Others take plain BF16.
typedef struct {
    uint8_t *rows;
    float *
        scales;  // for each row: what turns a product with a key into a score in powers of two; NULL for BF16
    bool coarse;  // the low bytes are not needed
} attention_queries;

// What attention leaves for each [split][token of the step][query head].
typedef struct {
    uint16_t *values;  // [head_size] of BF16, normalised within the split, each at partial_offset()
    float *weights;    // log2 of the split's softmax denominator
} attention_partials;

// Lets both the writer and the reader move 16 bytes at a time.
SHARED_INLINE uint32_t partial_offset(uint32_t dimension) {
    return (dimension & 64) | (dimension & 28) << 1 | (dimension & 32) >> 3 | (dimension & 3);
}

// A sampler with its lists in place of its pointers.
typedef struct {
    sampler settings;
    int32_t stop_tokens[MAX_STOP_TOKENS];
    logit_bias biases[MAX_LOGIT_BIASES];
} slot_sampler;

typedef struct {
    slot_sampler *samplers;
    slot_draws *draws;
    int32_t *history;  // [slot][context]
    uint32_t context;
} device_slots;
