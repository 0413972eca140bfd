// The forward pass as data. common/model builds a program; a backend loads it, and quantises and packs the
// weights as it likes. Nothing that a program points to is needed once loading has returned.
//
// Operations pass values through five buffers, each with one row per token of the step:
//   residual [hidden]                  query [query_heads][head_size]     mixed [query_heads][head_size]
//   gated [ffn]                        logits [vocabulary], for output rows only
// The residual is FP32, though a backend may keep it in BF16 between products of FP8.
// With experts there are also a token's routes, and one row of `gated` for each.
//
// The ranks of a group each run a program of their own over the same steps. Its heads, ffn and matrices are
// that rank's share, and its collective operations keep the residual and the logits equal on all.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    PAGE_TOKENS = 64,
    WIDTH_UNIT = 64,  // hidden and ffn are multiples of this
    MATRIX_MAX_PARTS = 3,
    INT4_GROUP = 32,
    MAX_EXPERTS = 256,
    MAX_ACTIVE_EXPERTS = 16,
    MAX_RANKS = 16,
    COLLECTIVE_SMS =
        16,  // what NCCL may use of a GPU, and what products leave to a sum that runs beside them
};

typedef enum { ELEMENT_BF16, ELEMENT_F16, ELEMENT_F32, ELEMENT_FP8, ELEMENT_INT4 } element_type;

// A row of ELEMENT_INT4 is an array of these. Weight i is (nibble - zero) * scale, where the nibble is the
// low half of nibbles[i / 2] if i is even, and else the high half.
typedef struct {
    float scale;
    uint32_t zero;  // 0 to 16
    uint8_t nibbles[INT4_GROUP / 2];
} int4_group;

// Not for ELEMENT_INT4.
static inline size_t element_bytes(element_type type) {
    return type == ELEMENT_F32 ? 4 : type == ELEMENT_FP8 ? 1 : 2;
}

static inline size_t element_row_bytes(element_type type, uint32_t columns) {
    return type == ELEMENT_INT4 ? columns / INT4_GROUP * sizeof(int4_group) : columns * element_bytes(type);
}

// common/compute/formats.h defines each of these.
typedef enum { WEIGHTS_BF16, WEIGHTS_FP8, WEIGHTS_INT8, WEIGHTS_INT4, WEIGHTS_GROUPED } weight_format;
typedef enum { KV_INT8, KV_BF16 } kv_format;

// Rows of a checkpoint tensor in host memory.
typedef struct {
    // Dense rows, perhaps unaligned unless they are ELEMENT_INT4; with `read`, whatever that needs. NULL: the
    // weights are random_weight(seed, row, column) * deviation.
    const void *data;
    // NULL, or writes dense rows to `out`, for a tensor that is stored in another way. It works on the
    // calling thread alone, and several may call it at once.
    void (*read)(const void *data, uint32_t first_row, uint32_t row_count, void *out);
    element_type type;
    uint32_t rows;
    uint64_t seed;
    float deviation;
    // ELEMENT_FP8 alone: [rows][DIVIDE_UP(columns, scale_columns)], non-zero. Each multiplies a run of
    // `scale_columns` weights. A WEIGHTS_FP8 matrix keeps a scale that spans its row, and so the exact
    // values.
    const float *scales;
    uint32_t scale_columns;  // a multiple of WIDTH_UNIT
} matrix_part;

// A linear map from `columns` inputs to `rows` outputs. Its rows are those of its parts, in order.
typedef struct {
    uint32_t rows, columns;
    weight_format format;
    uint32_t part_count;
    matrix_part parts[MATRIX_MAX_PARTS];
    // [columns], non-zero; NULL for ones. Inputs are multiplied by it and weight columns divided by it before
    // either is rotated or rounded, which leaves the exact product unchanged. INT8 and INT4 only.
    const float *input_scale;
    // WEIGHTS_GROUPED alone, whose parts are ELEMENT_INT4.
    uint32_t group_columns;  // each run of this many has one scale and zero; a multiple of INT4_GROUP
    const uint32_t
        *column_order;  // [columns] or NULL: column i of the parts multiplies input column_order[i]
} matrix;

typedef struct {
    uint32_t part_count;
    matrix_part parts[2];
} expert_parts;

typedef enum {
    // residual = weights[token]; the format is BF16.
    OP_EMBED,
    // q, k, v = weights * (rms_norm(residual) * gain) + bias, from parts in that order; then, on each head
    // of q and k: head norm, RoPE, key equaliser. q goes to `query`, and k and v to the pages of `layer`.
    OP_QKV,
    // The same with parts k and v alone: the last operation of a program that only makes KV.
    OP_KV,
    // mixed = softmax(query . k / sqrt(head_size)) v, over the stored KV of `layer`, causally.
    OP_ATTENTION,
    // residual += weights * mixed
    OP_ATTENTION_OUT,
    // gate, up = weights * (rms_norm(residual) * gain), from parts in that order; gated = silu(gate) * up
    OP_GATE_UP,
    // residual += weights * gated
    OP_DOWN,
    // routes = the active_experts largest of softmax(weights * (rms_norm(residual) * gain)), the lower expert
    // first among equals, and with normalize_routes divided by their sum. The format is BF16.
    OP_ROUTE,
    // Follows OP_ROUTE, with the same gain: OP_GATE_UP by the expert of each route.
    OP_EXPERT_GATE_UP,
    // residual += the sum over routes of route * (its expert * its gated)
    OP_EXPERT_DOWN,
    // Follows an operation that adds to the residual, and makes it add the sum of every rank's product.
    OP_ALL_REDUCE,
    // logits = weights * (rms_norm(residual) * gain), for output rows
    OP_LOGITS,
    // Follows OP_LOGITS, whose rows on a rank are the vocabulary from rank * rank_vocabulary() on, and gives
    // every rank all the logits.
    OP_ALL_GATHER,
    // Draws a token for each output row: see common/compute/sampling.h.
    OP_SAMPLE,
    OP_KIND_COUNT,
} op_kind;

typedef struct {
    op_kind kind;
    uint32_t layer;
    matrix weights;
    // The two expert operations: [program.experts]. `weights` has no parts, and gives the size, format, input
    // scale and group of every expert; none has a column_order. An expert with no parts is on another rank.
    const expert_parts *experts;
    const float *gain;                   // [hidden]
    const float *bias;                   // [weights.rows] or NULL
    const float *query_gain, *key_gain;  // [head_size] or NULL: RMS norm of each head, before RoPE
    // [kv_heads][head_size] or NULL. After RoPE, keys are divided by it and their queries multiplied by it.
    const float *key_equalizer;
    uint32_t window;  // OP_ATTENTION: a token sees this many positions, its own included; 0 for all
} op;

// What a page pool holds. A block is one layer and KV head of one page: K, V and their scales.
typedef struct {
    uint32_t layers, kv_heads, head_size;  // head_size is 64 or 128
    kv_format format;
} kv_shape;

typedef struct {
    uint32_t hidden, ffn, query_heads, vocabulary;  // ffn is the widest of any layer or expert
    uint32_t experts, active_experts;               // 0 for a dense model
    bool normalize_routes;
    uint32_t rank, ranks;  // ranks is 0 or 1 for a whole model
    kv_shape kv;
    float norm_epsilon;
    // RoPE turns the pair (i, i + head_size / 2) by the FP32 angle position * rope_frequencies[i], and
    // multiplies it by rope_magnitude.
    const float *rope_frequencies;
    float rope_magnitude;
    const op *ops;
    uint32_t op_count;
} program;

// How many rows of the output head each rank has. The last may have fewer, but not none.
static inline uint32_t rank_vocabulary(const program *code) {
    return code->ranks > 1 ? (code->vocabulary + code->ranks - 1) / code->ranks : code->vocabulary;
}

// Some dense rows of a part that is not random. `scratch` has room for them, and may be left unused.
static inline const void *matrix_part_rows(const matrix_part *part, uint32_t columns, uint32_t first_row,
                                           uint32_t row_count, void *scratch) {
    if (!part->read) return (const uint8_t *)part->data + first_row * element_row_bytes(part->type, columns);
    part->read(part->data, first_row, row_count, scratch);
    return scratch;
}
