// Lowers the operations that multiply by a matrix. Each takes two kernels: one that finishes the operation
// before and readies the input, and the product itself.
#include "kernels/cuda/host/lowering.h"
#include "kernels/cuda/ops/input.h"
#include "kernels/cuda/ops/route.h"
#include "kernels/cuda/ops/score.h"

enum {
    PREFETCH_BYTES = 32 << 20,  // what L2 holds beside the activations
    // What memory can give from the choice of a few tokens' experts to the start of their product.
    CHOSEN_PREFETCH_BYTES = 14 << 20,
    MOST_GUESSED_TOKENS = 48,  // for the average expert
    SCORE_TOKENS = 8,  // beyond this, reading the router's weights for each token costs more than a kernel
};

static uint32_t row_count(const lowering *self, const device_op *operation) {
    return operation->kind == OP_LOGITS ? self->shape.outputs : self->shape.tokens;
}

static matmul_output output_of(const device_op *operation) {
    if (operation->kind == OP_LOGITS || operation->kind == OP_ROUTE) return MATMUL_TO_FLOAT;
    return operation->kind == OP_GATE_UP || operation->kind == OP_EXPERT_GATE_UP ? MATMUL_TO_GATED
                                                                                 : MATMUL_TO_BF16;
}

static uint32_t most_splits(const lowering *self, const device_op *operation) {
    size_t elements = (size_t)self->shape.tokens * operation->weights.rows;
    if (operation->kind == OP_ROUTE)
        return (uint32_t)(self->model->experts.gated_bytes / sizeof(float) / elements);
    return output_of(operation) == MATMUL_TO_BF16
               ? (uint32_t)(self->model->product_bytes / sizeof(uint16_t) / elements)
               : 1;
}

static bool plans_alike(const device_matrix *a, const device_matrix *b) {
    return a->format == b->format && a->rows == b->rows && a->columns == b->columns &&
           a->tile_groups == b->tile_groups;
}

static planned_matrix plan_matrix(lowering *self, const device_op *operation) {
    planned_matrix *latest = &self->plans[operation->kind];
    const device_matrix *weights = &operation->weights;
    uint32_t tokens = row_count(self, operation);
    if (!weights->tiled || tokens == 0) return (planned_matrix){};
    if (!plans_alike(&latest->weights, weights))
        latest->plan = matmul_choose_plan(&self->site.gpu, weights, tokens, most_splits(self, operation));
    latest->weights = *weights;
    return *latest;
}

static bool precedes(const lowering *self, const device_op *operation, op_kind kind) {
    return operation + 1 < self->model->ops + self->model->shape.op_count && operation[1].kind == kind;
}

static void pace_prefetch(const lowering *self, uint32_t ctas, uint32_t bytes, matmul_arguments *arguments) {
    uint32_t round_bytes = ctas * tile_bytes(&arguments->next.weights);
    arguments->prefetch_tiles = bytes / round_bytes;
    arguments->prefetch_tile_ns = round_bytes / self->site.gpu.bytes_per_ns;
}

// With few tokens, most experts are not needed. With many, memory is not what bounds them.
static bool guesses_experts(const lowering *self) {
    const program *code = &self->model->shape;
    uint32_t routes = self->shape.tokens * code->active_experts;
    return routes >= code->experts && routes <= MOST_GUESSED_TOKENS * code->experts;
}

static void guess_experts(lowering *self, const device_op *gate_up, matmul_arguments *arguments) {
    uint32_t rows = gate_up->held_experts * gate_up->weights.rows / TILE_ROWS,
             ctas = arguments->own.plan.ctas;
    uint32_t left = rows * column_tile_count(gate_up->weights.columns) - self->guessed_tiles;
    arguments->next.weights = gate_up->weights;
    arguments->guessed_row_tiles = rows;
    arguments->first_guess = self->guessed_tiles;
    pace_prefetch(self, ctas, PREFETCH_BYTES / 2, arguments);
    arguments->prefetch_tiles = MIN(arguments->prefetch_tiles, left / ctas);
    self->guessed_tiles += arguments->prefetch_tiles * ctas;
}

// Memory has little to do from the end of attention to the feed-forward product, so the attention output's
// product fetches the start of that one.
static void plan_prefetch(lowering *self, const device_op *operation, matmul_arguments *arguments) {
    if (operation->kind != OP_ATTENTION_OUT) return;
    if (precedes(self, operation, OP_GATE_UP)) {
        arguments->next = plan_matrix(self, operation + 1);
        if (arguments->next.plan.token_items == 1)
            pace_prefetch(self, arguments->next.plan.ctas, PREFETCH_BYTES, arguments);
    } else if (precedes(self, operation, OP_ROUTE) && precedes(self, operation + 1, OP_EXPERT_GATE_UP) &&
               guesses_experts(self)) {
        guess_experts(self, operation + 2, arguments);
    }
}

// A few tokens' experts are fetched as soon as they are chosen.
static void prefetch_chosen(const lowering *self, route_arguments *routing) {
    const device_matrix *weights = &routing->weights;
    uint32_t tokens = self->shape.tokens, items = routing->routes.active * weights->rows / TILE_ROWS;
    if (!self->site.gpu.hopper || tokens * routing->routes.active >= routing->experts) return;
    routing->prefetch_tiles = MIN(column_tile_count(weights->columns),
                                  CHOSEN_PREFETCH_BYTES / (tokens * items) / tile_bytes(weights));
    if (routing->prefetch_tiles) routing->prefetch_ctas = MIN(items, self->site.gpu.sm_count / tokens);
}

static input_source source_of(const lowering *self, const device_op *operation) {
    if (operation->kind == OP_ATTENTION_OUT) return INPUT_MIXED;
    if (operation->kind == OP_DOWN || operation->kind == OP_EXPERT_DOWN)
        return self->product.plain ? INPUT_GATE_UP : INPUT_GATED;
    if (self->embedding) return INPUT_EMBEDDING;
    return self->product.splits ? INPUT_RESIDUAL : INPUT_SETTLED;
}

// The buffers for the next product's input. A plain one has an empty plan.
static matrix_input next_input(lowering *self, const device_matrix *weights, const matmul_plan *plan) {
    const device_model *model = self->model;
    matrix_input input = {.data = model->input,
                          .token_scales = model->token_scales[self->inputs_made++ % 2],
                          .token_sums = model->token_sums,
                          .splits = MAX(plan->splits, 1),
                          .padded_tokens = plan->token_items * plan->tile_tokens,
                          .tile_tokens = plan->tile_tokens,
                          .blocks = column_tile_count(weights->columns) * INPUT_BLOCKS(weights->format)};
    for (uint32_t i = 0; i <= input.splits; i++)
        input.split_columns[i] =
            (uint16_t)(split_first_tile(weights->columns, input.splits, i) * TILE_COLUMNS);
    return input;
}

// `like` describes the input, and `operation` is what its time counts towards.
static status make_input(lowering *self, const device_op *operation, const device_op *like,
                         const matmul_arguments *product) {
    const device_model *model = self->model;
    input_arguments arguments = {.source = source_of(self, like),
                                 .step = model->step,
                                 .first_token = self->first_token,
                                 .rows = row_count(self, like) * MAX(product->routes.active, 1),
                                 .outputs_only = like->kind == OP_LOGITS,
                                 .routes = product->routes,
                                 .columns = like->weights.columns,
                                 .column_scales = like->column_scales,
                                 .column_targets = like->column_targets,
                                 .residual = self->residual,
                                 .norm_epsilon = model->shape.norm_epsilon,
                                 .product = self->product,
                                 .embedding = self->embedding,
                                 .slots = model->slots,
                                 .partials = self->partials,
                                 .plan = model_find_window(model, self->window),
                                 .head_size = model->shape.kv.head_size,
                                 .kv_heads = model->shape.kv.kv_heads,
                                 .group = model_group(model),
                                 .format = like->weights.format,
                                 .tiled = like->weights.tiled,
                                 .target = product->input};
    launch_site site = next_site(self, operation, PREPARE);
    self->embedding = NULL;
    self->product = (matrix_product){};
    return input_launch(&site, &arguments);
}

// Leaves the normalised residual, times `gain` if there is one, in the input buffer as plain BF16.
static status make_plain_input(lowering *self, const device_op *operation, float *gain) {
    device_op like = {.kind = OP_QKV,
                      .weights = {.format = WEIGHTS_BF16, .columns = self->model->shape.hidden},
                      .column_scales = gain};
    matmul_arguments none = {.input = next_input(self, &like.weights, &(matmul_plan){})};
    return make_input(self, operation, &like, &none);
}

status lower_residual(lowering *self, const device_op *operation) {
    return make_plain_input(self, operation, NULL);
}

static status tap_input(lowering *self, const device_op *operation) {
    self->site.chained = false;
    return taps_read_input(self->options.taps, self->model, self->site.stream, operation, self->shape.tokens);
}

static matrix_product describe_product(const lowering *self, const device_op *operation,
                                       const matmul_arguments *arguments) {
    const device_model *model = self->model;
    const device_matrix *weights = &operation->weights;
    bool routing = operation->kind == OP_ROUTE || operation->kind == OP_EXPERT_GATE_UP;
    matrix_product product = {
        .data = operation->kind == OP_LOGITS ? model->logits
                : routing                    ? model->experts.gated
                                             : model->product,
        .plain = !weights->tiled,
        .is_float = arguments->output == MATMUL_TO_FLOAT,
        .width = weights->rows,
        .splits = operation->kind == OP_EXPERT_DOWN ? arguments->routes.active : arguments->input.splits};
    if (product.plain) {
        product.is_float |= weights->format == WEIGHTS_BF16;
        product.row_scales = weights->row_scales;
        product.token_scales = arguments->input.token_scales;
    } else if (arguments->output == MATMUL_TO_GATED) {
        product.width /= 2;
    }
    product.split_elements = (size_t)arguments->tokens * product.width;
    return product;
}

// A whole product that adds to the residual can go straight to where it is wanted.
static void skip_a_copy(const lowering *self, const device_op *operation, matmul_arguments *arguments) {
    if (precedes(self, operation, OP_ALL_REDUCE)) {
        arguments->product.data = self->summed;
    } else if (!self->residual.is_float && operation->weights.format == WEIGHTS_FP8) {
        arguments->product.data = self->residual.data;
        arguments->output = MATMUL_ADD_BF16;
    }
}

static matmul_arguments describe_matmul(lowering *self, const device_op *operation, planned_matrix planned,
                                        device_routes routes) {
    matmul_arguments arguments = {.own = planned,
                                  .input = next_input(self, &operation->weights, &planned.plan),
                                  .tokens = row_count(self, operation),
                                  .output = output_of(operation),
                                  .routes = routes};
    arguments.product = describe_product(self, operation, &arguments);
    if (planned.plan.splits == 1 && (operation->kind == OP_ATTENTION_OUT || operation->kind == OP_DOWN))
        skip_a_copy(self, operation, &arguments);
    return arguments;
}

static status launch_matmul(lowering *self, const device_op *operation, const matmul_arguments *arguments) {
    if (arguments->output != MATMUL_ADD_BF16) self->product = arguments->product;
    launch_site site = next_site(self, operation, MAIN);
    return (arguments->own.plan.routed ? matmul_launch_experts : matmul_launch)(&site, arguments);
}

status lower_product(lowering *self, const device_op *operation) {
    const device_matrix *weights = &operation->weights;
    matmul_arguments arguments =
        describe_matmul(self, operation, plan_matrix(self, operation), (device_routes){});
    TRY(make_input(self, operation, operation, &arguments));
    if (weights->tiled) {
        plan_prefetch(self, operation, &arguments);
        return launch_matmul(self, operation, &arguments);
    }
    if (self->options.taps) TRY(tap_input(self, operation));
    self->product = arguments.product;
    self->site.chained = false;
    return blas_multiply(&self->model->blas, &self->site, weights, &arguments.input, arguments.tokens,
                         &self->product);
}

// Ranks are left out, as their routing clears rows of the product that it would still be reading.
static bool scores_directly(const lowering *self, const device_op *router) {
    return self->shape.tokens <= SCORE_TOKENS && router->weights.columns <= SCORE_MAX_COLUMNS &&
           self->model->shape.ranks <= 1 && !self->embedding && !self->product.plain && !self->options.taps;
}

status lower_router(lowering *self, const device_op *operation) {
    const device_model *model = self->model;
    if (self->options.taps) {
        TRY(make_plain_input(self, operation, operation->column_scales));
        TRY(tap_input(self, operation));
    }
    if (!scores_directly(self, operation)) return lower_product(self, operation);
    score_arguments arguments = {
        .residual = self->residual,
        .product = self->product,
        .gain = operation->column_scales,
        .norm_epsilon = model->shape.norm_epsilon,
        .router = operation->weights,
        .experts = model->shape.experts,
        .scores = {
            .data = model->experts.gated, .is_float = true, .width = operation->weights.rows, .splits = 1}};
    self->before_scores = self->product;
    self->product = arguments.scores;
    launch_site site = next_site(self, operation, MAIN);
    return score_launch(&site, &arguments, self->shape.tokens);
}

static matmul_arguments describe_expert_matmul(lowering *self, const device_op *gate_up,
                                               const device_op *operation) {
    const device_model *model = self->model;
    const expert_buffers *buffers = &model->experts;
    uint32_t tokens = self->shape.tokens;
    expert_load load = {.tokens = tokens,
                        .active = model->shape.active_experts,
                        .experts = model->shape.experts,
                        .held = gate_up->held_experts,
                        .formats = {gate_up[0].weights.format, gate_up[1].weights.format}};
    device_routes routes = {
        .tally = (route_tally *)(buffers->tallies + gate_up->layer * model_tally_bytes(model, tokens)),
        .places = buffers->places,
        .weights = buffers->weights,
        .targets = buffers->targets,
        .active = load.active,
        .more_tiles = model_more_tiles(tokens)};
    planned_matrix planned = {operation->weights,
                              matmul_choose_expert_plan(&self->site.gpu, &operation->weights, &load)};
    return describe_matmul(self, operation, planned, routes);
}

status lower_experts(lowering *self, const device_op *gate_up) {
    const device_model *model = self->model;
    const device_op *down = gate_up + 1;
    matmul_arguments first = describe_expert_matmul(self, gate_up, gate_up),
                     second = describe_expert_matmul(self, gate_up, down);
    // The first cannot start on its weights before the routes are known, so it has no early loads to
    // throttle.
    first.own.plan.early_stages_in_flight = first.own.plan.stages_in_flight;
    route_arguments routing = {
        .step = model->step,
        .residual = self->residual,
        .added = self->before_scores,
        .column_scales = gate_up->column_scales,
        .norm_epsilon = model->shape.norm_epsilon,
        .weights = gate_up->weights,
        .target = first.input,
        .scores = self->product,
        .experts = model->shape.experts,
        .held = gate_up->held_experts,
        .normalize = model->shape.normalize_routes,
        .slots = gate_up->expert_slots,
        .totals = model->experts.totals + (size_t)gate_up->layer * model->shape.experts,
        .routes = first.routes,
        .product = second.product};
    prefetch_chosen(self, &routing);
    if (guesses_experts(self)) guess_experts(self, gate_up, &first);
    self->guessed_tiles = 0;
    self->before_scores = (matrix_product){};
    launch_site site = next_site(self, gate_up, PREPARE);
    TRY(route_launch(&site, &routing, self->shape.tokens));
    TRY(launch_matmul(self, gate_up, &first));
    TRY(make_input(self, down, down, &second));
    return launch_matmul(self, down, &second);
}
