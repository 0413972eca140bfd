// Eight lanes finish one head of one token, as a strip, in which RoPE's pairs fall in the same lane.
// Bound by latency for few tokens and by memory for many.
#include "kernels/cuda/ops/heads.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/rounding.cuh"

namespace {

constexpr uint32_t THREADS = 128, HEADS_PER_CTA = THREADS / STRIP_LANES;

enum Kind { QUERY, KEY, VALUE, NONE };

template <int QUARTERS>
DEVICE void load_head_constant(float (&out)[QUARTERS][4], const float *head) {
#pragma unroll
    for (int t = 0; t < QUARTERS; t++)
        load_four_constant(out[t], head + 32 * t + threadIdx.x % STRIP_LANES * 4);
}

// The head norm's gain, RoPE and the key equaliser, as one 2 x 2 matrix for each of a lane's pairs.
template <int QUARTERS, bool USUAL>
struct Turn {
    static constexpr int HALF = QUARTERS / 2;
    // What a value is multiplied by, and what the other value of its pair is.
    float own[QUARTERS][4], other[QUARTERS][4];

    DEVICE Turn(const heads_arguments &arguments, Kind kind, uint32_t kv_head, uint32_t position) {
        float factors[QUARTERS][4];
        load_head_constant(factors, arguments.rope + size_t(position) * 32 * QUARTERS);
        FOR_STRIP(HALF) {
            own[t][b] = own[t + HALF][b] = factors[t][b];
            other[t][b] = -(other[t + HALF][b] = factors[t + HALF][b]);
        }
        if (USUAL || kind > KEY) return;
        if (const float *gain = kind == QUERY ? arguments.query_gain : arguments.key_gain) {
            load_head_constant(factors, gain);
            FOR_STRIP(QUARTERS) own[t][b] *= factors[t][b], other[t][b] *= factors[t ^ HALF][b];
        }
        if (!arguments.key_equalizer) return;
        load_head_constant(factors, arguments.key_equalizer + kv_head * 32 * QUARTERS);
        FOR_STRIP(QUARTERS) {
            float factor = kind == QUERY ? factors[t][b] : fast_reciprocal(factors[t][b]);
            own[t][b] *= factor, other[t][b] *= factor;
        }
    }

    DEVICE void apply(float (&out)[QUARTERS][4], const float (&values)[QUARTERS][4]) const {
        FOR_STRIP(QUARTERS) out[t][b] = fmaf(values[t][b], own[t][b], values[t ^ HALF][b] * other[t][b]);
    }
};

template <int QUARTERS>
DEVICE void store_query(const float (&values)[QUARTERS][4], float largest, const attention_queries &queries,
                        size_t index) {
    constexpr float LEVELS = 127 * 256;
    uint32_t lane = threadIdx.x % STRIP_LANES;
    uint8_t *row = queries.rows + index * 64 * QUARTERS;
    if (!queries.scales) {
#pragma unroll
        for (int t = 0; t < QUARTERS; t++)
            reinterpret_cast<uint2 *>(row)[8 * t + lane] = four_to_bf16(values[t], 1);
        return;
    }
    struct alignas(4 * QUARTERS) Chunk {
        uint32_t words[QUARTERS];
    } high, low;
    float scale = fmaxf(largest, 1e-30F) * (1 / LEVELS);
#pragma unroll
    for (int t = 0; t < QUARTERS; t++) {
        split_bytes(values[t], fast_reciprocal(scale), 128, high.words[t], low.words[t]);
        low.words[t] ^= 0x80808080;  // takes the bias off again, which makes the low bytes signed
    }
    reinterpret_cast<Chunk *>(row)[lane] = high;
    if (!queries.coarse) reinterpret_cast<Chunk *>(row)[STRIP_LANES + lane] = low;
    if (lane == 0) queries.scales[index] = scale * LOG2_E * rsqrtf(32 * QUARTERS);
}

// The scale is rounded up to BF16 first, so that storing it in 16 bits costs nothing.
template <int QUARTERS>
DEVICE void store_kv(const float (&values)[QUARTERS][4], float largest, uint8_t *block, kv_format format,
                     bool is_value, uint32_t token) {
    uint32_t row_bytes = kv_row_bytes(32 * QUARTERS, format), lane = threadIdx.x % STRIP_LANES;
    uint8_t *rows = block + is_value * PAGE_TOKENS * row_bytes;
    if (format == KV_BF16) {
#pragma unroll
        for (int t = 0; t < QUARTERS; t++)
            *reinterpret_cast<uint2 *>(rows + kv_chunk_offset(row_bytes, token, 4 * t + lane / 2) +
                                       lane % 2 * 8) = four_to_bf16(values[t], 1);
        return;
    }
    uint32_t scale = (__float_as_uint(int8_scale(largest)) + 0xffff) >> 16;
    float factor = fast_reciprocal(low_bf16(scale));
#pragma unroll
    for (int t = 0; t < QUARTERS; t++)
        *reinterpret_cast<uint32_t *>(rows + kv_chunk_offset(row_bytes, token, 2 * t + lane / 4) +
                                      lane % 4 * 4) = four_to_int8(values[t], factor);
    auto *scales = reinterpret_cast<uint16_t *>(block + 2 * PAGE_TOKENS * row_bytes);
    if (lane == 0) scales[is_value * PAGE_TOKENS + token] = uint16_t(scale);
}

// The head that eight lanes work on. A warp may hold heads of several kinds, and all its lanes must take part
// in the shuffles.
template <int QUARTERS, bool USUAL>
struct Head {
    static constexpr uint32_t SIZE = 32 * QUARTERS;
    using Values = float[QUARTERS][4];

    const heads_arguments &arguments;
    uint32_t number = blockIdx.y * HEADS_PER_CTA + threadIdx.x / STRIP_LANES,
             column = number * SIZE + threadIdx.x % STRIP_LANES * 4, kv_head;
    Kind kind;

    DEVICE explicit Head(const heads_arguments &given) : arguments(given) {
        uint32_t kv_heads = arguments.pool.shape.kv_heads, query_heads = arguments.query_heads;
        kind =
            number < query_heads ? QUERY : Kind(min(KEY + (number - query_heads) / kv_heads, uint32_t(NONE)));
        kv_head = kind == QUERY ? number * kv_heads / query_heads : (number - query_heads) % kv_heads;
    }

    DEVICE step_token details(uint32_t token) const {
        return arguments.step->tokens[arguments.first_token + token];
    }
    DEVICE uint8_t *block(uint32_t page) const {
        return pool_block(&arguments.pool, arguments.layer, page, kv_head);
    }
    DEVICE Turn<QUARTERS, USUAL> turn_for(uint32_t position) const {
        return {arguments, kind, kv_head, position};
    }

    DEVICE void load_bias(Values &values) const {
        if (!USUAL && arguments.bias && kind != NONE)
            load_head_constant(values, arguments.bias + number * SIZE);
    }

    DEVICE void turn(Values &values, const Turn<QUARTERS, USUAL> &by) const {
        if (!__any_sync(ALL_LANES, kind <= KEY)) return;
        float turned[QUARTERS][4], factor = 1;
        if (!USUAL && (arguments.query_gain || arguments.key_gain)) {
            float squares = lanes_sum<STRIP_LANES>(sum_of_squares(values));
            if (kind == QUERY ? arguments.query_gain : arguments.key_gain)
                factor = inverse_norm(squares, SIZE, arguments.norm_epsilon);
        }
        by.apply(turned, values);
        if (arguments.pool.shape.format == KV_INT8) {
            rotate_unscaled(turned, SIZE);
            factor *= rsqrtf(SIZE);
        }
        if (kind <= KEY) FOR_STRIP(QUARTERS) values[t][b] = turned[t][b] * factor;
    }

    DEVICE void store(const Values &values, uint32_t token, uint8_t *block, uint32_t position) const {
        float largest = lanes_max<STRIP_LANES>(largest_magnitude(values));
        if (kind == QUERY)
            store_query(values, largest, arguments.queries, token * arguments.query_heads + number);
        else if (kind != NONE)
            store_kv(values, largest, block, arguments.pool.shape.format, kind == VALUE,
                     position % PAGE_TOKENS);
    }
};

// USUAL kernels take our own products, and have no bias, head norm or equaliser.
template <int QUARTERS, bool USUAL>
__global__ void __launch_bounds__(THREADS, USUAL ? 6 : 5)
    heads_kernel(const __grid_constant__ heads_arguments arguments, uint64_t *stamp) {
    release_next_kernel();
    if (blockIdx.x >= arguments.step->token_count) return await_previous_kernel(stamp);
    Head<QUARTERS, USUAL> head(arguments);
    step_token details = head.details(blockIdx.x);
    uint8_t *block = head.block(details.page);
    float values[QUARTERS][4] = {};
    head.load_bias(values);
    Turn turn = head.turn_for(details.position);
    have_ready(block, head.column, uint32_t(head.kind), turn.own[0][0], turn.own[QUARTERS / 2 - 1][0],
               turn.other[QUARTERS / 2][0], turn.other[QUARTERS - 1][0], values[0][0]);
    await_previous_kernel(stamp);
    if (head.kind != NONE)
        add_product<USUAL, USUAL ? 4 : 3>(values, arguments.product, blockIdx.x, head.column);
    head.turn(values, turn);
    head.store(values, blockIdx.x, block, details.position);
}

constexpr uint32_t LOOP_CTAS_PER_SM = 5;

// For MANY_ROWS of our own product in one split. A token is loaded while the one before it is worked on.
template <int QUARTERS, bool USUAL>
__global__ void __launch_bounds__(THREADS, LOOP_CTAS_PER_SM)
    heads_loop_kernel(const __grid_constant__ heads_arguments arguments, uint64_t *stamp) {
    release_next_kernel();
    Head<QUARTERS, USUAL> head(arguments);
    uint32_t count = min(arguments.step->token_count, arguments.tokens);
    const auto *product = static_cast<const uint16_t *>(arguments.product.data) + head.column;
    uint2 upcoming[QUARTERS] = {};
    step_token next = {};
    auto load = [&](size_t token) {
        if (token >= count || head.kind == NONE) return;
        next = head.details(token);
#pragma unroll
        for (int t = 0; t < QUARTERS; t++)
            upcoming[t] =
                __ldcg(reinterpret_cast<const uint2 *>(product + token * arguments.product.width + 32 * t));
    };
    await_previous_kernel(stamp);
    load(blockIdx.x);
    for (uint32_t token = blockIdx.x; token < count; token += gridDim.x) {
        step_token details = next;
        Turn turn = head.turn_for(details.position);
        float values[QUARTERS][4], bias[QUARTERS][4] = {};
        head.load_bias(bias);
#pragma unroll
        for (int t = 0; t < QUARTERS; t++) unpack(values[t], upcoming[t]);
        load(token + gridDim.x);
        if constexpr (!USUAL) FOR_STRIP(QUARTERS) values[t][b] += bias[t][b];
        head.turn(values, turn);
        head.store(values, token, head.block(details.page), details.position);
    }
}

template <int QUARTERS, bool USUAL>
status launch_heads(const launch_site *site, const heads_arguments &arguments) {
    uint32_t parts = DIVIDE_UP(arguments.query_heads + 2 * arguments.pool.shape.kv_heads, HEADS_PER_CTA);
    if (arguments.tokens < MANY_ROWS || arguments.product.plain || arguments.product.splits > 1)
        return launch<heads_kernel<QUARTERS, USUAL>>(site, {{arguments.tokens, parts}, THREADS}, arguments);
    uint32_t resident = MAX(LOOP_CTAS_PER_SM * site->gpu.sm_count / parts, 1);
    return launch<heads_loop_kernel<QUARTERS, USUAL>>(site, {{resident, parts}, THREADS}, arguments);
}

struct RopeTable {
    float *rope;
    const float *frequencies;
    float magnitude;
};

__global__ void rope_table_kernel(RopeTable table, uint64_t *) {
    float sine, cosine, *row = table.rope + size_t(blockIdx.x) * 2 * blockDim.x;
    sincosf(float(blockIdx.x) * table.frequencies[threadIdx.x], &sine, &cosine);
    row[threadIdx.x] = cosine * table.magnitude;
    row[blockDim.x + threadIdx.x] = sine * table.magnitude;
}

}  // namespace

status heads_launch(const launch_site *site, const heads_arguments *arguments) {
    bool usual = !arguments->product.plain && !arguments->bias && !arguments->query_gain &&
                 !arguments->key_gain && !arguments->key_equalizer;
    if (arguments->pool.shape.head_size == 64)
        return usual ? launch_heads<2, true>(site, *arguments) : launch_heads<2, false>(site, *arguments);
    return usual ? launch_heads<4, true>(site, *arguments) : launch_heads<4, false>(site, *arguments);
}

status rope_table_launch(const launch_site *site, float *rope, const float *frequencies, float magnitude,
                         uint32_t head_size, uint32_t positions) {
    return launch<rope_table_kernel>(site, {positions, head_size / 2},
                                     RopeTable{rope, frequencies, magnitude});
}
