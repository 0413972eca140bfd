#include "tests/kernels/cases.h"

#define BF16 WEIGHTS_BF16
#define FP8 WEIGHTS_FP8
#define INT8 WEIGHTS_INT8
#define INT4 WEIGHTS_INT4
#define GROUPED WEIGHTS_GROUPED
#define WHOLE_ROW UINT32_MAX

// Each of these is one case for each weight format. Only the operation that the name says takes that format.
#define EACH_FORMAT(make, name, ...)                                            \
    make(name "/bf16", BF16, __VA_ARGS__), make(name "/fp8", FP8, __VA_ARGS__), \
        make(name "/int8", INT8, __VA_ARGS__), make(name "/int4", INT4, __VA_ARGS__)
#define ALL_FIVE(make, name, ...) \
    EACH_FORMAT(make, name, __VA_ARGS__), make(name "/grouped", GROUPED, __VA_ARGS__)
#define HEAD(name, format, ...) {name, check_forward, BODY_HEAD, format, __VA_ARGS__}
#define GATE_UP(name, format, ...) {name, check_forward, BODY_MLP, format, BF16, __VA_ARGS__}
#define DOWN(name, format, ...) {name, check_forward, BODY_MLP, BF16, format, __VA_ARGS__}
#define QKV(name, format, ...) {name, check_forward, BODY_ATTENTION, format, BF16, KV_BF16, __VA_ARGS__}
#define OUT(name, format, ...) {name, check_forward, BODY_ATTENTION, BF16, format, KV_BF16, __VA_ARGS__}
#define LAYERS(name, format, ...) {name, check_forward, BODY_LAYERS, format, format, __VA_ARGS__}
#define MLP(name, format, ...) {name, check_forward, BODY_MLP, format, format, __VA_ARGS__}
#define TAPS(name, body, with, ...)         \
    {"taps/" name,                          \
     check_forward,                         \
     body,                                  \
     .kv = KV_BF16,                         \
     .features = WITH_TAPS | LONG | (with), \
     .source_type = ELEMENT_F32,            \
     __VA_ARGS__}
#define RANKS(name, body, format, count, ...) \
    {"ranks/" name, check_ranks, body, format, format, .ranks = (count), __VA_ARGS__}

#define OVER_KV(name, format, ...) {name, check_forward, BODY_ATTENTION, BF16, BF16, format, __VA_ARGS__}

// One case for each KV format.
#define ATTENTION(name, ...)                                     \
    OVER_KV("attention/" name "/kv-bf16", KV_BF16, __VA_ARGS__), \
        OVER_KV("attention/" name "/kv-int8", KV_INT8, __VA_ARGS__)

#define SAMPLE(name, ...) {"sample/" name, check_sampling, BODY_HEAD, __VA_ARGS__}
#define RELAY(name, format, ...) {"relay/" name, check_relay, BODY_ATTENTION, BF16, BF16, format, __VA_ARGS__}
#define COPIES(name, ...) {"copies/" name, check_copies, BODY_LAYERS, __VA_ARGS__}
#define MULTIPLY(name, with, ...)                                                        \
    {                                                                                    \
        "multiply/" name, check_multiply, .features = (with), .product = { __VA_ARGS__ } \
    }

#define WIDTHS_8B .hidden = 4096, .ffn = 14336, .kv_heads = 8, .group = 4, .head_size = 128, .context = 24
#define LARGE (GPU_ONLY | WITH_GENERATED_WEIGHTS)
#define LONG WITH_LONG_STEPS
#define LONGEST (WITH_LONG_STEPS | WITH_EMULATED_LONG_STEP)
#define EXPERTS(count, active, width) .experts = (count), .active_experts = (active), .expert_ffn = (width)
#define WIDTHS_30B .hidden = 2048, EXPERTS(128, 8, 768), .context = 48
#define PENALTIES .repetition_penalty = 1.3F, .presence_penalty = 0.7F, .frequency_penalty = 0.4F

const kernel_case kernel_cases[] = {
    EACH_FORMAT(HEAD, "head/576", .hidden = 576, .vocabulary = 1009),
    EACH_FORMAT(HEAD, "head/64", .hidden = 64, .vocabulary = 37, .source_type = ELEMENT_F16),
    EACH_FORMAT(HEAD, "head/1024", .hidden = 1024, .vocabulary = 263, .features = WITH_INPUT_SCALE,
                .source_type = ELEMENT_F32),
    EACH_FORMAT(HEAD, "head/wide", .hidden = 256, .vocabulary = 50021, .context = 24, .features = LARGE),
    EACH_FORMAT(GATE_UP, "gate-up", .hidden = 192, .ffn = 576, .features = WITH_INPUT_SCALE),
    EACH_FORMAT(DOWN, "down", .hidden = 192, .ffn = 1152, .features = WITH_INPUT_SCALE),
    EACH_FORMAT(QKV, "qkv", .features = WITH_BIAS | WITH_INPUT_SCALE, .hidden = 320, .kv_heads = 2,
                .group = 2),
    EACH_FORMAT(OUT, "out", .features = WITH_INPUT_SCALE, .kv_heads = 3, .group = 3),

    ATTENTION("group-1", .kv_heads = 3, .group = 1),
    ATTENTION("group-1/head-128", .kv_heads = 2, .group = 1, .head_size = 128),
    ATTENTION("group-3", .kv_heads = 2, .group = 3),
    ATTENTION("group-4/head-128", .kv_heads = 2, .group = 4, .head_size = 128),
    ATTENTION("group-7", .group = 7),
    ATTENTION("group-8/head-128", .group = 8, .head_size = 128),
    ATTENTION("group-12/head-128", .features = GPU_ONLY, .group = 12, .head_size = 128),
    ATTENTION("bias-equalizer", .features = WITH_BIAS | WITH_EQUALIZER, .kv_heads = 2, .group = 2),
    ATTENTION("head-norm", .features = WITH_HEAD_NORM, .kv_heads = 2, .group = 2, .head_size = 128),
    ATTENTION("kv-program", .features = WITH_KV_PROGRAM | WITH_BIAS | WITH_HEAD_NORM | WITH_EQUALIZER,
              .kv_heads = 2),
    ATTENTION("window-5", .group = 3, .window = 5),
    ATTENTION("window-64", .group = 4, .window = 64),
    ATTENTION("window-100/head-128", .group = 2, .head_size = 128, .window = 100),
    ATTENTION("context-2500", .features = WITH_LOCAL_HEAD, .group = 3, .context = 2500),
    // A token that came a page or two before far outscores all of the first page.
    ATTENTION("late-peak/head-128", .features = WITH_LOCAL_HEAD, .group = 2, .head_size = 128,
              .context = 900),
    ATTENTION("context-2500/window-1000", .group = 2, .context = 2500, .window = 1000),
    ATTENTION("context-20000/head-128", .features = GPU_ONLY, .group = 4, .head_size = 128, .context = 20000),
    OVER_KV("attention/context-131072/kv-int8", KV_INT8, .features = GPU_ONLY, .hidden = 64, .group = 2,
            .head_size = 128, .context = 131072),

    LAYERS("long-step/fp8", FP8, .features = LONGEST, .hidden = 192, .ffn = 576, .group = 3, .context = 700),
    LAYERS("long-step/head-128/fp8", FP8, .features = LONGEST | WITH_BIAS | WITH_HEAD_NORM, .group = 2,
           .head_size = 128, .context = 700),
    EACH_FORMAT(LAYERS, "layers", .features = WITH_KV_PROGRAM | WITH_GENERATED_WEIGHTS, .hidden = 192,
                .group = 3),
    GATE_UP("8b/gate-up/int4", INT4, .features = LARGE, WIDTHS_8B),
    GATE_UP("8b/gate-up/fp8", FP8, .features = LARGE, WIDTHS_8B),
    DOWN("8b/down/int4", INT4, .features = LARGE, WIDTHS_8B),
    DOWN("8b/down/int8", INT8, .features = LARGE, WIDTHS_8B),
    DOWN("8b/down/fp8", FP8, .features = LARGE, WIDTHS_8B),
    {"8b/attention/int4", check_forward, BODY_ATTENTION, INT4, INT4, KV_INT8, LARGE, WIDTHS_8B},
    {"8b/attention/fp8", check_forward, BODY_ATTENTION, FP8, FP8, KV_INT8, LARGE, WIDTHS_8B},

    EACH_FORMAT(MLP, "reader/int4-source", .features = WITH_READER | WITH_INPUT_SCALE, .hidden = 192,
                .source_type = ELEMENT_INT4),
    EACH_FORMAT(QKV, "reader/mixed-parts", .kv_heads = 2, .features = WITH_READER | WITH_MIXED_PARTS,
                .hidden = 256, .group = 2, .source_type = ELEMENT_F16, .context = 100),
    HEAD("reader/f32-source/int8", INT8, .features = WITH_READER, .vocabulary = 1009,
         .source_type = ELEMENT_F32),
    HEAD("reader/fp8-source/fp8", FP8, .features = WITH_READER, .hidden = 192, .source_type = ELEMENT_FP8),
    HEAD("reader/none/int4-source/fp8", FP8, .source_type = ELEMENT_INT4),
    HEAD("reader/wide/int4", INT4, .features = WITH_READER | GPU_ONLY, .hidden = 1024, .vocabulary = 40009,
         .context = 24),

    HEAD("grouped/head/32", GROUPED, .features = LONG, .hidden = 576, .vocabulary = 1009),
    HEAD("grouped/head/64", GROUPED, .hidden = 576, .group_columns = 64),
    HEAD("grouped/head/128", GROUPED, .features = LONG, .hidden = 1024, .vocabulary = 263,
         .group_columns = 128),
    HEAD("grouped/head/96", GROUPED, .hidden = 576, .group_columns = 96),
    HEAD("grouped/head/whole-row", GROUPED, .hidden = 576, .group_columns = WHOLE_ROW),
    HEAD("grouped/head/64-wide", GROUPED, .hidden = 64, .vocabulary = 37, .group_columns = 64),
    HEAD("grouped/head/order", GROUPED, .features = WITH_COLUMN_ORDER, .hidden = 384, .group_columns = 128),
    GATE_UP("grouped/gate-up", GROUPED, .features = LONG, .hidden = 192, .ffn = 576, .group_columns = 64),
    GATE_UP("grouped/gate-up/order", GROUPED, .features = WITH_COLUMN_ORDER, .hidden = 256,
            .group_columns = 128),
    DOWN("grouped/down", GROUPED, .features = LONG, .hidden = 192, .ffn = 1152, .group_columns = 128),
    DOWN("grouped/down/order", GROUPED, .features = WITH_COLUMN_ORDER, .ffn = 576),
    QKV("grouped/qkv/order", GROUPED, .features = WITH_BIAS | WITH_COLUMN_ORDER | WITH_KV_PROGRAM,
        .hidden = 320, .kv_heads = 2, .group = 2, .group_columns = 64),
    OUT("grouped/out", GROUPED, .kv_heads = 3, .group = 3, .group_columns = WHOLE_ROW, .context = 100),
    OUT("grouped/out/order", GROUPED, .features = WITH_COLUMN_ORDER, .group = 4, .group_columns = 128),
    LAYERS("grouped/layers/reader", GROUPED, .kv = KV_BF16, .features = LONG | WITH_READER | WITH_KV_PROGRAM,
           .hidden = 192, .group = 3, .group_columns = 64),
    MLP("8b/grouped/mlp", GROUPED, .features = LARGE | LONG, WIDTHS_8B, .group_columns = 128),
    {"8b/grouped/attention", check_forward, BODY_ATTENTION, GROUPED, GROUPED, KV_INT8,
     LARGE | WITH_COLUMN_ORDER, WIDTHS_8B, .group_columns = 128},

    ALL_FIVE(MLP, "experts/2-of-8", .features = LONG | WITH_INPUT_SCALE, .hidden = 192, EXPERTS(8, 2, 768),
             .group_columns = 64, .context = 150),
    ALL_FIVE(MLP, "experts/8-of-128", .features = LONG | WITH_GENERATED_WEIGHTS, EXPERTS(128, 8, 192),
             .context = 150),
    ALL_FIVE(MLP, "experts/all-on-one", .features = LONG | WITH_FLAT_ROUTER, EXPERTS(8, 1, 192),
             .group_columns = WHOLE_ROW),
    ALL_FIVE(MLP, "experts/absent", .features = LONG | WITH_ABSENT_EXPERTS, EXPERTS(8, 2, 192)),
    ALL_FIVE(LAYERS, "experts/mixed-layers", .kv = KV_BF16, .features = WITH_KV_PROGRAM, .ffn = 320,
             EXPERTS(8, 2, 192), .group = 2, .context = 100),
    LAYERS("experts/mixed-layers/narrow-dense/int8", INT8, .kv = KV_BF16, .features = LONG, .ffn = 64,
           EXPERTS(8, 2, 192), .context = 100),
    LAYERS("experts/mixed-layers/4-of-8/int4", INT4, .kv = KV_BF16,
           .features = WITH_GENERATED_WEIGHTS | WITH_RAW_ROUTES, EXPERTS(8, 4, 192), .context = 24),
    MLP("experts/raw-routes/2-of-8/bf16", BF16, .features = WITH_RAW_ROUTES, EXPERTS(8, 2, 192)),
    MLP("experts/raw-routes/4-of-60/int8", INT8, .features = WITH_RAW_ROUTES | WITH_ABSENT_EXPERTS,
        EXPERTS(60, 4, 64)),
    MLP("experts/tied-routes/bf16", BF16, .features = WITH_TIED_ROUTES, EXPERTS(80, 3, 64)),
    MLP("experts/all-on-eight/int4", INT4, .features = LONG | WITH_FLAT_ROUTER, EXPERTS(128, 8, 64)),
    MLP("experts/16-of-256/int8", INT8, .features = LONG, EXPERTS(256, 16, 64)),
    MLP("experts/4-of-4/fp8", FP8, EXPERTS(4, 4, 128)),
    MLP("experts/reader/int4", INT4, .features = WITH_READER, EXPERTS(8, 2, 192),
        .source_type = ELEMENT_INT4),
    MLP("experts/reader/fp8", FP8, .features = WITH_READER, .hidden = 256, EXPERTS(8, 2, 192),
        .source_type = ELEMENT_FP8),
    MLP("experts/reader/grouped", GROUPED, .features = WITH_READER, .hidden = 256, EXPERTS(4, 2, 768),
        .group_columns = 128),
    {"experts/int4-then-int8", check_forward, BODY_MLP, INT4, INT8, .hidden = 576, EXPERTS(4, 2, 192)},
    MLP("experts/30b/int4", INT4, .features = LARGE | LONG, WIDTHS_30B),
    MLP("experts/30b/fp8", FP8, .features = LARGE | LONG, WIDTHS_30B),

    TAPS("attention", BODY_ATTENTION, WITH_BIAS | WITH_HEAD_NORM, .kv_heads = 2, .group = 2),
    TAPS("mlp", BODY_MLP, 0, .hidden = 192, .ffn = 576),
    TAPS("layer", BODY_LAYERS, 0, .hidden = 192, .group = 2, .head_size = 128),
    TAPS("router", BODY_MLP, WITH_ROUTER_ALONE, EXPERTS(8, 2, 192)),
    TAPS("experts", BODY_MLP, 0, EXPERTS(8, 2, 192)),

    RANKS("head/bf16", BODY_HEAD, BF16, 2, .features = LONG, .vocabulary = 1009),
    RANKS("layers/int4", BODY_LAYERS, INT4, 2, .features = LONG | WITH_INPUT_SCALE, .hidden = 192, .ffn = 384,
          .kv_heads = 2, .group = 2),
    RANKS("layers/one-kv-head/fp8", BODY_LAYERS, FP8, 2, .hidden = 256, .features = WITH_KV_PROGRAM,
          .group = 4),
    RANKS("layers/bf16", BODY_LAYERS, BF16, 2, .kv = KV_BF16, .features = WITH_HEAD_NORM, .kv_heads = 2),
    RANKS("layers/grouped", BODY_LAYERS, GROUPED, 2, .kv = KV_BF16, .kv_heads = 2, .group_columns = 64),
    RANKS("experts/spread/int4", BODY_LAYERS, INT4, 2, .kv = KV_BF16, .features = WITH_SPREAD_EXPERTS,
          .kv_heads = 2, EXPERTS(8, 2, 192), .context = 100),
    RANKS("experts/cut/fp8", BODY_MLP, FP8, 2, .features = LONG, EXPERTS(8, 2, 384)),
    RANKS("experts/halves/cut/int4", BODY_LAYERS, INT4, 2, .kv = KV_BF16, .features = LONGEST, .kv_heads = 2,
          EXPERTS(8, 2, 128), .context = 100),
    RANKS("experts/halves/spread/fp8", BODY_LAYERS, FP8, 2, .kv = KV_BF16,
          .features = LONGEST | WITH_SPREAD_EXPERTS | WITH_KV_PROGRAM, .kv_heads = 2, EXPERTS(8, 2, 64),
          .context = 100),
    RANKS("experts/halves/spread/three/bf16", BODY_LAYERS, BF16, 3, .kv = KV_BF16,
          .features = LONGEST | WITH_SPREAD_EXPERTS, .ffn = 192, .kv_heads = 3, EXPERTS(6, 2, 64),
          .context = 100),
    // So many experts keep the step whole.
    RANKS("experts/whole/spread/int4", BODY_LAYERS, INT4, 2, .kv = KV_BF16,
          .features = LONGEST | WITH_SPREAD_EXPERTS, .kv_heads = 2, EXPERTS(32, 2, 64), .context = 100),
    RANKS("three/int8", BODY_LAYERS, INT8, 3, .features = CPU_ONLY, .ffn = 192, .kv_heads = 3),
    RANKS("four/bf16", BODY_LAYERS, BF16, 4, .kv = KV_BF16, .features = CPU_ONLY | WITH_KV_PROGRAM,
          .kv_heads = 2, .group = 2),
    RANKS("fault/killed", BODY_MLP, INT8, 2, .fault = FAULT_LAST_KILLED),
    RANKS("fault/first-killed", BODY_MLP, INT8, 2, .fault = FAULT_FIRST_KILLED),
    RANKS("fault/stalled", BODY_MLP, INT8, 2, .fault = FAULT_LAST_STALLS),
    RANKS("fault/killed-of-four", BODY_MLP, INT8, 4, .features = CPU_ONLY, .fault = FAULT_LAST_KILLED),

    SAMPLE("greedy", .vocabulary = 1009),
    SAMPLE("greedy/ties", .features = WITH_TIED_LOGITS),
    SAMPLE("greedy/nan", .features = WITH_NAN_LOGITS),
    SAMPLE("greedy/penalties", .vocabulary = 37, .settings = {PENALTIES}),
    SAMPLE("greedy/biases", .features = WITH_LOGIT_BIASES),
    SAMPLE("temperature", .settings = {.temperature = 1.5F}),
    SAMPLE("temperature/tiny", .settings = {.temperature = 1e-6F}),
    SAMPLE("temperature/nan", .features = WITH_NAN_LOGITS, .settings = {.temperature = 1, .top_p = 0.8F}),
    SAMPLE("top-k/1", .settings = {.temperature = 3, .top_k = 1}),
    SAMPLE("top-k/3", .settings = {.temperature = 3, .top_k = 3}),
    SAMPLE("top-k/ties", .features = WITH_TIED_LOGITS, .settings = {.temperature = 3, .top_k = 3}),
    SAMPLE("top-k/past-vocabulary", .vocabulary = 37, .settings = {.temperature = 3, .top_k = 100}),
    SAMPLE("top-p/tiny", .settings = {.temperature = 2, .top_p = 1e-6F}),
    SAMPLE("top-p/half", .settings = {.temperature = 1, .top_p = 0.5F}),
    SAMPLE("top-p/ties", .features = WITH_TIED_LOGITS, .settings = {.temperature = 1, .top_p = 0.4F}),
    SAMPLE("top-p/after-top-k", .settings = {.temperature = 3, .top_k = 10, .top_p = 0.5F}),
    SAMPLE("min-p", .settings = {.temperature = 2, .min_p = 0.4F}),
    SAMPLE("penalties", .vocabulary = 37, .settings = {.temperature = 1, .top_p = 0.9F, PENALTIES}),
    SAMPLE("penalties/drafts", .features = WITH_DRAFT_ROWS, .vocabulary = 37, .settings = {PENALTIES}),
    SAMPLE("masks", .features = WITH_MASKS | WITH_DRAFT_ROWS, .settings = {.temperature = 1, .top_k = 4}),
    SAMPLE("stop-tokens", .features = WITH_STOP_TOKENS, .vocabulary = 37),
    SAMPLE("stop-tokens/all-that-the-mask-allows",
           .features = WITH_STOP_TOKENS | WITH_MASKS | WITH_STOPS_ONLY_MASK, .vocabulary = 37),
    SAMPLE("logprobs", .settings = {.want_logprobs = true}),
    SAMPLE("logprobs/ties", .features = WITH_TIED_LOGITS,
           .settings = {.want_logprobs = true, .top_logprobs = 5}),
    SAMPLE("logprobs/forced", .features = WITH_FORCED_ROWS | WITH_DRAFT_ROWS,
           .settings = {.want_logprobs = true, .top_logprobs = 1}),
    SAMPLE("everything", .vocabulary = 5003,
           .features = WITH_MASKS | WITH_STOP_TOKENS | WITH_LOGIT_BIASES | WITH_GREEDY_SLOTS,
           .settings = {.temperature = 1.2F,
                        .top_k = 2000,
                        .top_p = 0.9F,
                        .min_p = 0.001F,
                        PENALTIES,
                        .want_logprobs = true,
                        .top_logprobs = MAX_TOP_LOGPROBS}),
    SAMPLE("top-p/128k", .features = LARGE, .vocabulary = 128257,
           .settings = {.temperature = 1, .top_p = 0.9F}),

    RELAY("kv-int8", KV_INT8, .kv_heads = 2, .group = 4, .head_size = 128),
    RELAY("kv-bf16", KV_BF16, .group = 3),
    RELAY("window-5/kv-int8", KV_INT8, .group = 3, .window = 5),
    RELAY("window-64/kv-bf16", KV_BF16, .group = 4, .window = 64),
    // So many heads in a group make every step's attention wide.
    RELAY("group-9/kv-int8", KV_INT8, .group = 9),
    RELAY("group-9/window-5/kv-int8", KV_INT8, .group = 9, .window = 5),

    COPIES("kv-int8", .kv = KV_INT8, .kv_heads = 3),
    COPIES("kv-int8/host", .kv = KV_INT8, .features = WITH_HOST_STAGING, .kv_heads = 3, .head_size = 128),
    COPIES("kv-bf16/host", .kv = KV_BF16, .features = WITH_HOST_STAGING, .kv_heads = 2),

    MULTIPLY("1x1x1", 0, 1, 1, 1, .factor = 1),
    MULTIPLY("1x300x77", 0, 1, 300, 77, .factor = -1, .right_stride = 3),
    MULTIPLY("131x1x500", 0, 131, 1, 500, .factor = 2, .out_stride = 4),
    MULTIPLY("64x128x256", 0, 64, 128, 256, .factor = 1),
    MULTIPLY("101x531x803", 0, 101, 531, 803, .factor = -0.37F, .left_stride = 5, .right_stride = 18,
             .out_stride = 7),
    MULTIPLY("one-operand", WITH_ONE_OPERAND, 192, 192, 1000, .factor = 0.5F),
    MULTIPLY("large", GPU_ONLY, 4500, 5000, 1100, .factor = -1, .left_stride = 64, .out_stride = 128),
};

const size_t kernel_case_count = COUNT_OF(kernel_cases);
