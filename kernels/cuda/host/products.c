// Lowers the operations that multiply by a matrix. Each takes two kernels: one that finishes the operation
// before and readies the input, and the product itself.
#include "kernels/cuda/host/products.h"

#include "kernels/cuda/host/prefetch.h"
#include "kernels/cuda/ops/collect.h"
#include "kernels/cuda/ops/input.h"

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

planned_matrix plan_matrix(lowering *self, const device_op *operation) {
    planned_matrix *latest = &self->plans[operation->kind];
    const device_matrix *weights = &operation->weights;
    uint32_t tokens = row_count(self, operation);
    if (!weights->tiled || tokens == 0) return (planned_matrix){};
    if (!plans_alike(&latest->weights, weights))
        latest->plan = matmul_choose_plan(&self->site.gpu, weights, tokens, most_splits(self, operation));
    latest->weights = *weights;
    return *latest;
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

status make_input(lowering *self, const device_op *operation, const device_op *like,
                  const matmul_arguments *product) {
    const device_model *model = self->model;
    input_arguments arguments = {
        .source = source_of(self, like),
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
        .by_kv_head_columns = make_divisor(model_group(model) * model->shape.kv.head_size),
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

status flatten_product(lowering *self, launch_site site, const uint32_t *places) {
    sum_arguments arguments = {
        self->product, places, {self->summed, .width = self->product.width}, .adds = false};
    self->product = (matrix_product){.data = self->summed, .width = self->product.width, .splits = 1};
    return product_sum_launch(&site, &arguments, self->shape.tokens);
}

static status tap_input(lowering *self, const device_op *operation) {
    self->site.chained = false;
    return taps_read_input(self->options.taps, self->model, self->site.stream, operation, self->shape.tokens);
}

status tap_norm(lowering *self, const device_op *operation) {
    TRY(make_plain_input(self, operation, operation->column_scales));
    return tap_input(self, operation);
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

matmul_arguments describe_matmul(lowering *self, const device_op *operation, planned_matrix planned,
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

status launch_matmul(lowering *self, const device_op *operation, const matmul_arguments *arguments) {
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
        prefetch_feed_forward(self, operation, &arguments);
        return launch_matmul(self, operation, &arguments);
    }
    if (self->options.taps) TRY(tap_input(self, operation));
    self->product = arguments.product;
    self->site.chained = false;
    return blas_multiply(&self->model->blas, &self->site, weights, &arguments.input, arguments.tokens,
                         &self->product);
}
