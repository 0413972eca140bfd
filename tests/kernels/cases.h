// One table of cases for every backend. A case is a small program with random weights, and a way to check it.
#pragma once

#include "common/compute/backend.h"

// Each program starts with OP_EMBED and ends with OP_LOGITS and OP_SAMPLE. Unless the head itself is under
// test it is the identity in BF16, so that logit i shows column i of the residual.
typedef enum {
    BODY_HEAD,       // nothing between: `first` is the head's format
    BODY_MLP,        // OP_GATE_UP in `first`, OP_DOWN in `second`
    BODY_ATTENTION,  // OP_QKV in `first`, OP_ATTENTION, OP_ATTENTION_OUT in `second`
    BODY_LAYERS,     // two layers of both; one with taps, and else with experts three, the middle one dense
} program_body;

enum {
    WITH_BIAS = 1 << 0,
    WITH_HEAD_NORM = 1 << 1,
    WITH_EQUALIZER = 1 << 2,
    WITH_INPUT_SCALE = 1 << 3,
    WITH_KV_PROGRAM = 1 << 4,  // a second executor, which ends in OP_KV, computes the cached prefixes
    WITH_GENERATED_WEIGHTS = 1 << 5,
    WITH_TIED_LOGITS = 1 << 6,  // the head's rows come in equal pairs
    WITH_NAN_LOGITS = 1 << 7,
    WITH_MASKS = 1 << 8,
    WITH_STOP_TOKENS = 1 << 9,
    WITH_STOPS_ONLY_MASK = 1 << 10,
    WITH_LOGIT_BIASES = 1 << 11,
    WITH_FORCED_ROWS = 1 << 12,
    WITH_DRAFT_ROWS = 1 << 13,    // several output rows for each sequence
    WITH_GREEDY_SLOTS = 1 << 14,  // every other slot is greedy and has no logprobs
    WITH_HOST_STAGING = 1 << 15,
    WITH_LOCAL_HEAD =
        1 << 16,  // the first query head equals its key head, and so attends to its own position
    GPU_ONLY = 1 << 17,
    WITH_ONE_OPERAND = 1 << 18,  // multiply() gets the same array on both sides
    WITH_READER = 1 << 19,       // every part has a `read`
    WITH_MIXED_PARTS = 1 << 20,  // a matrix's parts differ in type
    WITH_COLUMN_ORDER = 1 << 21,
    WITH_LONG_STEPS = 1 << 22,
    WITH_TAPS = 1 << 23,         // the backend gets neither OP_EMBED nor the head
    WITH_RAW_ROUTES = 1 << 24,   // not normalised
    WITH_TIED_ROUTES = 1 << 25,  // the router's rows come in equal pairs
    WITH_FLAT_ROUTER = 1 << 26,  // they are all equal, so every token goes to the first experts
    WITH_ROUTER_ALONE = 1 << 27,
    WITH_ABSENT_EXPERTS = 1 << 28,
    WITH_SPREAD_EXPERTS = 1 << 29,  // a rank has some experts whole, instead of a part of each
    CPU_ONLY = 1 << 30,
    WITH_EMULATED_LONG_STEP = 1U << 31,  // an emulated GPU gets the longest step, and no other
};

typedef struct kernel_case kernel_case;
typedef struct report report;
typedef struct target target;

// What befalls the last rank, or rank 0, after a step.
typedef enum { FAULT_NONE, FAULT_LAST_KILLED, FAULT_FIRST_KILLED, FAULT_LAST_STALLS } rank_fault;

// One way to open a backend.
struct target {
    char name[48];
    const backend *compute;
    device_options options;
    uint32_t instruction_set;  // for the CPU backend
    bool emulated;             // a GPU so slow that it gets only a few small batches
    // In the process of one rank. `join` is called for each executor before it starts.
    uint32_t rank;
    status (*join)(const target *self, device *owner, executor *loaded);
    void *group;
};

struct kernel_case {
    const char *name;
    // Runs the case on each target, and tells `out` of each failure.
    void (*check)(const kernel_case *self, const target *targets, size_t target_count, report *out);
    program_body body;
    weight_format first, second;
    kv_format kv;
    uint32_t features;
    // A 0 gets a small default.
    uint32_t hidden, ffn, kv_heads, group, head_size, vocabulary, context;
    uint32_t window;
    uint32_t group_columns;                        // no more than a row is used
    uint32_t experts, active_experts, expert_ffn;  // these take the place of an MLP
    uint32_t ranks;
    rank_fault fault;
    element_type source_type;
    sampler settings;
    dense_product product;  // its sizes and factor; each stride says only how much wider than a row it is
};

extern const kernel_case kernel_cases[];
extern const size_t kernel_case_count;

// Logits or taps against the reference, in batches of many sizes.
void check_forward(const kernel_case *self, const target *targets, size_t target_count, report *out);
// Tokens and logprobs against the definition in sampling.h.
void check_sampling(const kernel_case *self, const target *targets, size_t target_count, report *out);
// Steps that follow unverified drafts or take a partner's tokens, against the reference.
void check_relay(const kernel_case *self, const target *targets, size_t target_count, report *out);
// gather(), scatter() and copy_page().
void check_copies(const kernel_case *self, const target *targets, size_t target_count, report *out);
// multiply() against sums in double precision.
void check_multiply(const kernel_case *self, const target *targets, size_t target_count, report *out);
// check_forward() or the case's fault, with a process for each rank. Each runs this program again, with
// RANK_FLAG and two more arguments, which it must pass to run_rank().
void check_ranks(const kernel_case *self, const target *targets, size_t target_count, report *out);
#define RANK_FLAG "--rank"
int run_rank(char *const arguments[2]);

struct report {
    uint32_t failures;
    uint64_t digest;  // of all that the latest check_forward() computed
    bool verbose;
    bool reported;  // the process is about to end for a failure that has been printed
};

// Prints one line, with the thread's status message, if `result` is a failure. STATUS_DATA_LOSS stands for
// wrong numbers, and STATUS_CANCELLED for a skipped case; any other failure is the device's, and ends the
// process.
void report_result(report *self, const kernel_case *test, const target *where, status result);
