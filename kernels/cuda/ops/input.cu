// A CTA holds one token's row in registers, as strips. It gathers the row, scales and rotates it, finds its
// norm and its largest magnitude in one reduction, and rounds it. Rounding ignores scale, so the norm goes
// into the token's scale alone. A row with no norm takes one CTA for each split of the product, with a scale
// each. Bound by latency for few tokens and by memory for many. Rows are padded with zeros to whole strips.
#include "kernels/cuda/ops/input.h"

#include "kernels/cuda/device/gather.cuh"
#include "kernels/cuda/device/launch.cuh"
#include "kernels/cuda/device/rounding.cuh"

namespace {

__host__ __device__ constexpr bool has_norm(input_source source) {
    return source == INPUT_EMBEDDING || source == INPUT_RESIDUAL || source == INPUT_SETTLED;
}

// One thread's strip.
template <input_source SOURCE, bool USUAL, bool MANY_SPLITS>
struct Strip {
    uint32_t column, attention_splits[2];
    bool real;
    float values[4][4];

    DEVICE void locate(const input_arguments &arguments, uint32_t own_column, uint32_t end) {
        column = own_column;
        real = column < end && column < arguments.columns;
    }

    DEVICE void seek(const input_arguments &arguments, const Row &row) {
        if constexpr (SOURCE == INPUT_MIXED)
            for (int i = 0; i < 2; i++) attention_splits[i] = count_splits(arguments, row, column + 64 * i);
    }

    DEVICE void load_scales(float (&scales)[4][4], const input_arguments &arguments) const {
        FOR_STRIP(4) scales[t][b] = 1;
        if (!arguments.column_scales) return;
#pragma unroll
        for (int t = 0; t < 4; t++)
            load_four_constant(scales[t], arguments.column_scales + (real ? column : 0) + 32 * t);
    }

    DEVICE void gather(const input_arguments &arguments, const Row &row) {
        FOR_STRIP(4) values[t][b] = 0;
        if (!real) return;
        if constexpr (SOURCE == INPUT_GATE_UP) {
            gather_gate_up(values, arguments, row, column);
        } else if constexpr (SOURCE == INPUT_GATED) {
            const auto *gated = static_cast<const uint16_t *>(arguments.product.data);
#pragma unroll
            for (int t = 0; t < 4; t++)
                load_four(values[t], gated + size_t(row.token) * arguments.product.width + column + 32 * t);
        } else if constexpr (SOURCE != INPUT_MIXED) {
            gather_residual<SOURCE, USUAL, MANY_SPLITS>(values, arguments, row, column);
        } else {
            gather_mixed<MANY_SPLITS>(values, arguments, row, column, attention_splits);
        }
    }
};

// Where one strip of a tiled input goes.
struct Destination {
    uint8_t *lines;
    int32_t *sum;
    uint32_t line, split, block;

    template <bool NORM>
    DEVICE void locate(const matrix_input &target, uint32_t column, uint32_t blocks) {
        split = blockIdx.y;
        while (NORM && split + 1 < target.splits && column >= target.split_columns[split + 1]) split++;
        block = column / TILE_COLUMNS * blocks;
    }

    DEVICE void seek(const matrix_input &target, uint32_t index) {
        uint32_t token_tile = index < target.tile_tokens ? 0 : index / target.tile_tokens;
        lines = input_lines(&target, token_tile, block);
        line = index - token_tile * target.tile_tokens;
        sum = target.token_sums + split * target.padded_tokens + index;
    }

    // Each value on its own, to a column that may be in any tile. `lines` is for column 0.
    DEVICE void scatter(const input_arguments &arguments, uint32_t column, const float (&values)[4][4],
                        float factor) const {
        FOR_STRIP(4) {
            uint32_t target = __ldg(arguments.column_targets + column + 32 * t + b);
            uint32_t own_block = target / TILE_COLUMNS * 2 + target / 16 % 2,
                     chunk = target / 4 % 4 * 2 + target % 2;
            *reinterpret_cast<uint16_t *>(lines + own_block * arguments.target.tile_tokens * TILE_COLUMNS +
                                          line_chunk_offset(line, chunk) + target / 32 % 4 * 4 +
                                          (target & 2)) = uint16_t(pack_fp16(values[t][b] * factor, 0));
        }
    }

    DEVICE void store(uint4 chunk, weight_format format, bool wanted) const {
        if (wanted) store_line(lines, line, chunk);
        if (format != WEIGHTS_INT4) return;
        int32_t own = wanted ? sum_of_bytes(chunk) : 0;
        // Half a warp holds one COLUMN_UNIT, which is all in one split.
        int32_t low = __reduce_add_sync(ALL_LANES, lane_index() < 16 ? own : 0);
        int32_t high = __reduce_add_sync(ALL_LANES, lane_index() < 16 ? 0 : own);
        if (wanted && lane_index() % 16 == 0) atomicAdd(sum, INT4_ZERO * (lane_index() ? high : low));
    }
};

// Each thread holds STRIPS strips. A USUAL CTA has only our own products before and after it, and makes
// an 8-bit input for a dense matrix. MANY_SPLITS spends threads or registers on loading more of them at once.
template <input_source SOURCE, bool USUAL, int STRIPS, bool MANY_SPLITS>
struct RowCta {
    static constexpr bool NORM = has_norm(SOURCE), SPREAD = MANY_SPLITS && SOURCE == INPUT_MIXED;

    const input_arguments &arguments;
    Row row;
    Strip<SOURCE, USUAL, MANY_SPLITS> strips[STRIPS];
    Destination destinations[STRIPS];
    uint32_t end, own_split;
    float scales[4][4], squares, largest, weight = 1;

    DEVICE bool tiled() const { return USUAL || arguments.tiled; }
    DEVICE bool wide() const { return !USUAL && INPUT_BLOCKS(arguments.format) == 2; }
    DEVICE bool reordered() const { return !USUAL && arguments.column_targets; }
    DEVICE bool routed() const { return SOURCE == INPUT_GATED && !USUAL && arguments.routes.places; }
    DEVICE bool has_split() const { return threadIdx.x < (NORM ? arguments.target.splits : 1); }

    DEVICE explicit RowCta(const input_arguments &given) : arguments(given) {
        const matrix_input &target = arguments.target;
        end = target.split_columns[NORM ? target.splits : blockIdx.y + 1];
        uint32_t own = SPREAD ? threadIdx.x / 32 * STRIP_LANES + threadIdx.x % STRIP_LANES : threadIdx.x;
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            uint32_t column = target.split_columns[blockIdx.y] + strip_column(own + i * blockDim.x);
            strips[i].locate(arguments, column, end);
            destinations[i].template locate<NORM>(target, reordered() ? 0 : column, wide() ? 2 : 1);
        }
    }

    DEVICE uint32_t row_count() const {
        uint32_t rows = arguments.outputs_only ? arguments.step->output_count : arguments.step->token_count;
        return min(routed() ? rows * arguments.routes.active : rows, arguments.rows);
    }

    // A row's index in the input, or NO_PLACE. Routes were written before the previous kernel's wait ended.
    DEVICE uint32_t find_index(uint32_t number) const {
        return routed() ? __ldcg(arguments.routes.places + number) : number;
    }

    // May come before the wait.
    DEVICE void seek(uint32_t number, uint32_t index) {
        const step_data &step = *arguments.step;
        row = {arguments.outputs_only ? step.outputs[index].token : index, step.token_count};
        if constexpr (SOURCE == INPUT_EMBEDDING) row.details = step.tokens[arguments.first_token + index];
        if constexpr (SOURCE == INPUT_MIXED) row.split_counts = find_split_counts(arguments, index);
        if (routed()) weight = __ldcg(arguments.routes.weights + number);
        own_split = (blockIdx.y + threadIdx.x) * arguments.target.padded_tokens + index;
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            strips[i].seek(arguments, row);
            if (tiled()) destinations[i].seek(arguments.target, index);
        }
    }

    DEVICE void finish_before_wait() const {
        have_ready(scales[0][0], scales[1][0], scales[2][0], scales[3][0], row.token, row.step_tokens,
                   own_split, end);
        if constexpr (USUAL) have_ready(destinations[0].lines, destinations[0].line, destinations[0].sum);
        if constexpr (SOURCE == INPUT_MIXED)
            have_ready(strips[0].attention_splits[0], strips[0].attention_splits[1]);
    }

    DEVICE void gather_and_measure() {
        squares = largest = 0;
        if (has_split()) arguments.target.token_sums[own_split] = 0;
#pragma unroll
        for (int i = 0; i < STRIPS; i++) strips[i].gather(arguments, row);
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            float (&values)[4][4] = strips[i].values;
            if (i > 0) strips[i].load_scales(scales, arguments);
            if constexpr (NORM) squares += sum_of_squares(values);
            largest = fmaxf(largest, ready_strip(values, scales, arguments.format, arguments.columns));
        }
        cta_max_and_sum<NORM>(largest, squares);
    }

    DEVICE void round_and_store() const {
        const weight_format format = arguments.format;
        // Splits that trade columns cannot each have a scale.
        Rounding rounding(format, arguments.columns, largest,
                          NORM ? inverse_norm(squares, arguments.columns, arguments.norm_epsilon) : 1,
                          USUAL || (format != WEIGHTS_BF16 && !reordered()));
#pragma unroll
        for (int i = 0; i < STRIPS; i++) {
            const Destination &to = destinations[i];
            const float (&values)[4][4] = strips[i].values;
            bool wanted = strips[i].column < end && (!SPREAD || lane_index() < STRIP_LANES);
            if (!tiled())
                store_plain(arguments.target.data, format, blockIdx.x, arguments.columns, strips[i].column,
                            values, rounding.factor);
            else if (!wide())
                to.store(round_strip(values, format, rounding.factor), format, wanted);
            else if (wanted && reordered())
                to.scatter(arguments, strips[i].column, values, rounding.factor);
            else if (wanted)
                store_wide_line(to.lines, arguments.target.tile_tokens, to.line, format, values,
                                rounding.factor);
        }
        if (has_split()) arguments.target.token_scales[own_split] = rounding.scale * weight;
    }
};

template <input_source SOURCE, bool USUAL, int STRIPS, int THREADS, bool MANY_SPLITS = false>
__global__ void __launch_bounds__(THREADS)
    input_kernel(const __grid_constant__ input_arguments arguments, uint64_t *stamp) {
    release_next_kernel();
    RowCta<SOURCE, USUAL, STRIPS, MANY_SPLITS> cta(arguments);
    uint32_t index = blockIdx.x < cta.row_count() ? cta.find_index(blockIdx.x) : NO_PLACE;
    if (index == NO_PLACE) return await_previous_kernel(stamp);
    cta.seek(blockIdx.x, index);
    cta.strips[0].load_scales(cta.scales, arguments);
    cta.finish_before_wait();
    await_previous_kernel(stamp);
    cta.gather_and_measure();
    cta.round_and_store();
    if (!cta.tiled() && stamp) write_stamp(stamp + 1);  // cuBLASLt comes next, and cannot stamp its own start
}

// For MANY_ROWS of a tiled input.
template <input_source SOURCE, bool USUAL, int STRIPS, int THREADS>
__global__ void __launch_bounds__(THREADS)
    input_loop_kernel(const __grid_constant__ input_arguments arguments, uint64_t *stamp) {
    release_next_kernel();
    RowCta<SOURCE, USUAL, STRIPS, false> cta(arguments);
    uint32_t count = cta.row_count();
    auto find = [&](uint32_t number) { return number < count ? cta.find_index(number) : NO_PLACE; };
    uint32_t index = find(blockIdx.x), next = find(blockIdx.x + gridDim.x);
    if constexpr (STRIPS == 1) cta.strips[0].load_scales(cta.scales, arguments);
    await_previous_kernel(stamp);
    for (uint32_t number = blockIdx.x; number < count; number += gridDim.x) {
        uint32_t after_next = find(number + 2 * gridDim.x);
        if (next != NO_PLACE && !(threadIdx.x | blockIdx.y)) prefetch_row<SOURCE>(arguments, next);
        if (index != NO_PLACE) {
            cta.seek(number, index);
            if constexpr (STRIPS > 1) cta.strips[0].load_scales(cta.scales, arguments);
            cta.gather_and_measure();
            cta.round_and_store();
            __syncthreads();
        }
        index = next, next = after_next;
    }
}

// A kernel's bound on its threads is also how many fit on an SM, as far as it promises.
template <input_source SOURCE, bool USUAL, int STRIPS, int THREADS>
status launch_rows(const launch_site *site, const input_arguments &arguments, Grid grid) {
    constexpr int LOOP_THREADS = SOURCE == INPUT_RESIDUAL ? THREADS : 1024;
    if constexpr (USUAL || (STRIPS == 1 && (SOURCE == INPUT_GATED || SOURCE == INPUT_SETTLED))) {
        uint32_t resident = LOOP_THREADS / grid.threads * site->gpu.sm_count / grid.ctas.y;
        // A row of many splits keeps memory busy by itself.
        if (arguments.rows >= MANY_ROWS && arguments.tiled && arguments.product.splits <= 2) {
            grid.ctas.x = MIN(MAX(resident, 1), arguments.rows);
            return launch<input_loop_kernel<SOURCE, USUAL, STRIPS, LOOP_THREADS>>(site, grid, arguments);
        }
    }
    return launch<input_kernel<SOURCE, USUAL, STRIPS, THREADS>>(site, grid, arguments);
}

template <input_source SOURCE, bool USUAL>
status launch_width(const launch_site *site, const input_arguments &arguments) {
    uint32_t parts = has_norm(SOURCE) ? 1 : arguments.target.splits, rows = arguments.rows;
    uint32_t strips = longest_split(arguments.columns, parts) * STRIP_LANES;
    Grid grid = {{rows, parts}, ROUND_UP(strips, 32)};
    // A long sequence in a small batch is cut in many splits, and more threads can load them at once.
    if constexpr (SOURCE == INPUT_MIXED && USUAL)
        if (strips <= 128 && rows <= 32)
            return launch<input_kernel<SOURCE, USUAL, 1, 512, true>>(site, {grid.ctas, 4 * strips},
                                                                     arguments);
    if constexpr (SOURCE == INPUT_RESIDUAL && USUAL)
        if (strips <= 256 && rows <= 128 && arguments.product.splits > 4)
            return launch<input_kernel<SOURCE, USUAL, 1, 256, true>>(site, grid, arguments);
    if (strips <= 640) return launch_rows<SOURCE, USUAL, 1, 640>(site, arguments, grid);
    return launch_rows<SOURCE, USUAL, 2, 1024>(site, arguments, {grid.ctas, ROUND_UP(strips / 2, 32)});
}

template <input_source SOURCE>
status launch_source(const launch_site *site, const input_arguments &arguments) {
    if constexpr (SOURCE != INPUT_EMBEDDING && SOURCE != INPUT_GATE_UP)
        if (arguments.tiled && !arguments.product.plain && INPUT_BLOCKS(arguments.format) == 1 &&
            !arguments.routes.places)
            return launch_width<SOURCE, true>(site, arguments);
    return launch_width<SOURCE, false>(site, arguments);
}

}  // namespace

status input_launch(const launch_site *site, const input_arguments *arguments) {
    if (site->gpu.hopper && input_fp8_suits(arguments)) return input_fp8_launch(site, arguments);
    switch (arguments->source) {
        case INPUT_EMBEDDING: return launch_source<INPUT_EMBEDDING>(site, *arguments);
        case INPUT_RESIDUAL: return launch_source<INPUT_RESIDUAL>(site, *arguments);
        case INPUT_SETTLED: return launch_source<INPUT_SETTLED>(site, *arguments);
        case INPUT_MIXED: return launch_source<INPUT_MIXED>(site, *arguments);
        case INPUT_GATED: return launch_source<INPUT_GATED>(site, *arguments);
        default: return launch_source<INPUT_GATE_UP>(site, *arguments);
    }
}
