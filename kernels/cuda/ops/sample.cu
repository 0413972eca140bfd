// One CTA draws one row's token in a few passes over its logits, with no sort. Top-p needs no exact
// threshold: a histogram brackets it, and a winner of the noisy race that falls within the bracket is checked
// against the nucleus. If it is outside, the race is run again above it. Bound by what one SM can read for
// few rows, and by memory for many.
#include "kernels/cuda/ops/sample.h"

#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/row_scan.cuh"

namespace {

// A quiet NaN whose payload counts a token's uses, in the place of its edited logit.
constexpr uint32_t COUNTER = 0x7fc00000;

// A logit this many temperatures below the largest can neither win nor add to a sum.
constexpr float DEPTH = SAMPLER_NOISE_MAX - SAMPLER_NOISE_MIN + 6;

struct Draw {
    const slot_sampler &slot;
    const int32_t *history;
    uint32_t position;  // of the token being drawn
    const uint32_t *mask;
    LogitRow raw;
    float *edited;

    DEVICE float masked(float logit, uint32_t id) const {
        return logit != logit || (mask && !(__ldg(mask + id / 32) >> id % 32 & 1)) ? -INFINITY : logit;
    }

    // Threads that meet the same token compute the same penalty, so it does not matter which writes first.
    DEVICE void penalize() const {
        auto *words = reinterpret_cast<uint32_t *>(edited);
        for (uint32_t i = threadIdx.x; i < position; i += SCAN_THREADS) words[__ldcg(history + i)] = COUNTER;
        __syncthreads();
        for (uint32_t i = slot.settings.prompt_length + threadIdx.x; i < position; i += SCAN_THREADS)
            atomicAdd(words + __ldcg(history + i), 1);
        __syncthreads();
        for (uint32_t i = threadIdx.x; i < position; i += SCAN_THREADS) {
            uint32_t id = __ldcg(history + i), word = __ldcg(words + id);
            if ((word & 0xffc00000) == COUNTER)
                edited[id] =
                    sampler_penalize(&slot.settings, masked(__ldcg(raw.logits + id), id), word - COUNTER);
        }
        __syncthreads();
    }

    DEVICE LogitRow edit(bool ban_stops) const {
        const sampler &settings = slot.settings;
        if (!mask && !ban_stops && !settings.bias_count && !sampler_has_penalties(&settings)) return raw;
        raw.scan_fours([&](float (&four)[4], uint32_t id) {
            *reinterpret_cast<float4 *>(edited + id) = {masked(four[0], id), masked(four[1], id + 1),
                                                        masked(four[2], id + 2), masked(four[3], id + 3)};
        });
        __syncthreads();
        if (sampler_has_penalties(&settings)) penalize();
        for (uint32_t i = threadIdx.x; i < settings.bias_count; i += SCAN_THREADS)
            edited[slot.biases[i].token] = __ldcg(edited + slot.biases[i].token) + slot.biases[i].bias;
        __syncthreads();
        if (ban_stops && threadIdx.x < settings.stop_token_count)
            edited[slot.stop_tokens[threadIdx.x]] = -INFINITY;
        __syncthreads();
        return {edited, raw.vocabulary};
    }

    // The winner among logits of at least `floor`. Noise is costly, so a token gets it only if a cheap bound
    // on its noise, from the leading zeros of its random bits, would let it pass the best so far.
    DEVICE uint32_t race(const LogitRow &row, Best top, float floor) const {
        uint64_t key = sampler_noise_key(&slot.settings, position);
        float coldness = 1 / slot.settings.temperature, bar = sampler_noise(key, top.token);
        Best best;
        row.scan_fours([&](float (&four)[4], uint32_t id) {
            FOR_STRIP(1) {
                float score = (four[b] - top.value) * coldness;
                if (!(four[b] >= floor && score + SAMPLER_NOISE_MAX >= bar)) continue;
                uint32_t bits = sampler_noise_bits(key, id + b);
                if (score + 0.6932F * float(__clz(bits) + 1) < bar) continue;
                best.offer(score + sampler_noise_from_bits(bits), id + b);
            }
            bar = fmaxf(bar, from_ordered_bits(__reduce_max_sync(__activemask(), ordered_bits(best.value))));
        });
        return cta_best(best).token;
    }

    // Whether the tokens likelier than one with this logit hold less than top_p of all at or above `floor`.
    DEVICE bool in_nucleus(const LogitRow &row, Best top, float floor, float logit) const {
        float unit = LOG2_E / slot.settings.temperature, all = 0, above = 0;
        row.scan([&](float other, uint32_t) {
            float weight = other >= floor ? fast_exp2((other - top.value) * unit) : 0;
            all += weight;
            above += other > logit ? weight : 0;
        });
        return cta_sum(above) < slot.settings.top_p * cta_sum(all);
    }

    // Brackets the nucleus's edge from a histogram: logits above x are surely inside,
    // and those below y outside.
    DEVICE float2 bracket_nucleus(const LogitRow &row, Best top, float floor) const {
        constexpr float BIN_WIDTH = DEPTH / (SCAN_BINS - 1),
                        SLACK = 1 + 2 * BIN_WIDTH;  // a weight's doubt in its bin
        float top_p = slot.settings.top_p, width = slot.settings.temperature * BIN_WIDTH,
              per_logit = 1 / width, total;
        uint2 counts = row.histogram([&](float logit) {
            return logit >= floor ? uint32_t((top.value - logit) * per_logit) : SCAN_BINS;
        });
        float own = (float(counts.x) + float(counts.y) * __expf(-BIN_WIDTH)) *
                    __expf(-2 * BIN_WIDTH * float(threadIdx.x));
        float before = cta_sum_before(own, total), through = before + own;
        int inside = __syncthreads_count(through * SLACK * (1 - top_p) < (top_p - 1e-4F) * (total - through));
        int possible = __syncthreads_count(before * (1 - top_p - 1e-4F) <= top_p * SLACK * (total - before));
        return {top.value - width * (2 * float(inside) - 0.5F),
                top.value - width * (2 * float(possible) + 0.5F)};
    }

    DEVICE uint32_t sample(const LogitRow &row, Best top) const {
        const sampler &settings = slot.settings;
        float kept = top.value - settings.temperature * DEPTH;
        if (settings.top_k && settings.top_k < row.vocabulary) kept = row.select(settings.top_k, kept);
        float2 edge = settings.top_p < 1 ? bracket_nucleus(row, top, kept) : float2{-INFINITY, -INFINITY};
        float floor = fmaxf(fmaxf(kept, edge.y), top.value + settings.temperature * logf(settings.min_p));
        for (;;) {  // the floor rises every time, and the likeliest token is always accepted
            uint32_t winner = race(row, top, floor);
            if (winner == UINT32_MAX) return top.token;
            float logit = __ldcg(row.logits + winner);
            if (logit > edge.x || logit == top.value || in_nucleus(row, top, kept, logit)) return winner;
            floor = from_ordered_bits(ordered_bits(logit) + 1);
        }
    }

    DEVICE uint32_t token() const {
        const sampler &settings = slot.settings;
        for (bool ban_stops = position < settings.min_position && settings.stop_token_count;;
             ban_stops = false) {
            LogitRow row = edit(ban_stops);
            Best top = cta_best(row.own_best());
            if (top.token != UINT32_MAX) return settings.temperature > 0 ? sample(row, top) : top.token;
            if (!ban_stops) return 0;
        }
    }
};

DEVICE void report_logprobs(const LogitRow &row, uint32_t token, uint32_t top_count, row_logprobs *out) {
    Best own = row.own_best(), top = cta_best(own);
    float sum = 0;
    row.scan(
        [&](float logit, uint32_t) { sum += logit == logit ? fast_exp2((logit - top.value) * LOG2_E) : 0; });
    float log_total = top.value + logf(cta_sum(sum));
    if (threadIdx.x == 0) out->logprob = __ldcg(row.logits + token) - log_total;
    for (uint32_t rank = 0; rank < top_count; rank++, top = cta_best(own)) {
        if (threadIdx.x == 0) {
            out->top_tokens[rank] = top.token == UINT32_MAX ? 0 : int32_t(top.token);
            out->top_logprobs[rank] = top.value - log_total;
        }
        uint32_t owner = top.token / 4 % SCAN_THREADS;
        if (top.token == UINT32_MAX || owner / 32 != threadIdx.x / 32) continue;
        Best next = row.next_best(top);
        if (owner == threadIdx.x) own = next;
    }
}

DEVICE void apply_scales(const matrix_product &product, float *logits) {
    for (uint32_t id = 4 * threadIdx.x; id < product.width; id += 4 * SCAN_THREADS) {
        float four[1][4] = {};
        add_plain_product(four, product, blockIdx.x, id);
        *reinterpret_cast<float4 *>(logits + id) = {four[0][0], four[0][1], four[0][2], four[0][3]};
    }
    __syncthreads();
}

__global__ void __launch_bounds__(SCAN_THREADS)
    sample_kernel(const __grid_constant__ sample_arguments arguments, uint64_t *stamp) {
    const step_data &step = *arguments.step;
    if (blockIdx.x >= step.output_count) return await_previous_kernel(stamp);
    step_output output = step.outputs[blockIdx.x];
    step_token input = step.tokens[output.token];
    size_t first = size_t(blockIdx.x) * arguments.logits.width;
    float *logits = static_cast<float *>(arguments.logits.data) + first;
    const device_slots &slots = arguments.slots;
    Draw draw = {
        slots.samplers[input.slot],
        slots.history + size_t(input.slot) * slots.context,
        input.position + 1,
        output.mask < 0 ? nullptr : step.masks + size_t(output.mask) * DIVIDE_UP(arguments.vocabulary, 32),
        {logits, arguments.vocabulary},
        arguments.edited + first};
    const sampler &settings = draw.slot.settings;
    bool want_logprobs = settings.want_logprobs;
    await_previous_kernel(stamp);

    if (arguments.logits.row_scales) apply_scales(arguments.logits, logits);
    uint32_t token = output.forced >= 0 ? output.forced : draw.token();
    if (threadIdx.x == 0) {
        step.drawn[blockIdx.x] = int32_t(token);
        slot_draws_record(slots.draws + input.slot, draw.position, output.later_rows, int32_t(token));
    }
    if (want_logprobs) report_logprobs(draw.raw, token, settings.top_logprobs, step.logprobs + blockIdx.x);
    if (stamp) write_stamp(stamp + 1);
}

}  // namespace

status sample_launch(const launch_site *site, const sample_arguments *arguments, uint32_t rows) {
    return launch<sample_kernel>(site, {rows, SCAN_THREADS}, *arguments);
}
