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

DEVICE void prefetch_row(const matrix_product &product, size_t token) {
    bulk_prefetch(static_cast<const uint16_t *>(product.data) + token * product.width, 2 * product.width);
}

// A warp may hold heads of several kinds, and all its lanes must take part in the shuffles.
template <int QUARTERS, bool USUAL>
DEVICE void turn_head(float (&values)[QUARTERS][4], const heads_arguments &arguments, Kind kind,
                      const Turn<QUARTERS, USUAL> &turn) {
    constexpr uint32_t HEAD_SIZE = 32 * QUARTERS;
    if (!__any_sync(ALL_LANES, kind <= KEY)) return;
    float turned[QUARTERS][4], factor = 1;
    if (!USUAL && (arguments.query_gain || arguments.key_gain)) {
        float squares = lanes_sum<STRIP_LANES>(sum_of_squares(values));
        if (kind == QUERY ? arguments.query_gain : arguments.key_gain)
            factor = inverse_norm(squares, HEAD_SIZE, arguments.norm_epsilon);
    }
    turn.apply(turned, values);
    if (arguments.pool.shape.format == KV_INT8) {
        rotate_unscaled(turned, HEAD_SIZE);
        factor *= rsqrtf(HEAD_SIZE);
    }
    if (kind <= KEY) FOR_STRIP(QUARTERS) values[t][b] = turned[t][b] * factor;
}

__host__ __device__ constexpr uint32_t resident_ctas(bool usual) { return usual ? 6 : 5; }

// USUAL kernels take our own products, and have no bias, head norm or equaliser. LOOPS is for MANY_ROWS.
template <int QUARTERS, bool USUAL, bool LOOPS>
__global__ void __launch_bounds__(THREADS, resident_ctas(USUAL))
    heads_kernel(const __grid_constant__ heads_arguments arguments, uint64_t *stamp) {
    constexpr uint32_t HEAD_SIZE = 32 * QUARTERS, SPLITS_AT_ONCE = LOOPS ? 1 : USUAL ? 4 : 3;
    release_next_kernel();
    uint32_t kv_heads = arguments.pool.shape.kv_heads, query_heads = arguments.query_heads;
    uint32_t token = blockIdx.x, count = min(arguments.step->token_count, arguments.tokens);
    if (token >= count) return await_previous_kernel(stamp);
    uint32_t head = blockIdx.y * HEADS_PER_CTA + threadIdx.x / STRIP_LANES;
    Kind kind = head < query_heads ? QUERY : Kind(min(KEY + (head - query_heads) / kv_heads, uint32_t(NONE)));
    uint32_t kv_head = kind == QUERY ? head * kv_heads / query_heads : (head - query_heads) % kv_heads;
    uint32_t column = head * HEAD_SIZE + threadIdx.x % STRIP_LANES * 4;
    if constexpr (LOOPS) await_previous_kernel(stamp);
    do {
        step_token details = arguments.step->tokens[arguments.first_token + token];
        uint8_t *block = pool_block(&arguments.pool, arguments.layer, details.page, kv_head);
        float values[QUARTERS][4] = {};
        if (!USUAL && arguments.bias && kind != NONE)
            load_head_constant(values, arguments.bias + head * HEAD_SIZE);
        Turn<QUARTERS, USUAL> turn(arguments, kind, kv_head, details.position);
        if constexpr (!LOOPS) {
            have_ready(block, column, uint32_t(kind), turn.own[0][0], turn.own[QUARTERS / 2 - 1][0],
                       turn.other[QUARTERS / 2][0], turn.other[QUARTERS - 1][0], values[0][0]);
            await_previous_kernel(stamp);
        } else if (token + gridDim.x < count && !(threadIdx.x | blockIdx.y)) {
            prefetch_row(arguments.product, token + gridDim.x);
        }
        if (kind != NONE) add_product<USUAL, SPLITS_AT_ONCE>(values, arguments.product, token, column);
        turn_head(values, arguments, kind, turn);
        float largest = lanes_max<STRIP_LANES>(largest_magnitude(values));
        if (kind == QUERY)
            store_query(values, largest, arguments.queries, token * query_heads + head);
        else if (kind != NONE)
            store_kv(values, largest, block, arguments.pool.shape.format, kind == VALUE,
                     details.position % PAGE_TOKENS);
    } while (LOOPS && (token += gridDim.x) < count);
}

template <int QUARTERS, bool USUAL>
status launch_heads(const launch_site *site, const heads_arguments &arguments) {
    uint32_t parts = DIVIDE_UP(arguments.query_heads + 2 * arguments.pool.shape.kv_heads, HEADS_PER_CTA);
    if (arguments.tokens < MANY_ROWS)
        return launch<heads_kernel<QUARTERS, USUAL, false>>(site, {{arguments.tokens, parts}, THREADS},
                                                            arguments);
    uint32_t resident = MAX(resident_ctas(USUAL) * site->gpu.sm_count / parts, 1);
    return launch<heads_kernel<QUARTERS, USUAL, true>>(site, {{resident, parts}, THREADS}, arguments);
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
