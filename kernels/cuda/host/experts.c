// Lowers a layer of experts: the router's scores, the choice of routes, and the two products.
#include "kernels/cuda/host/collectives.h"
#include "kernels/cuda/host/prefetch.h"
#include "kernels/cuda/host/products.h"
#include "kernels/cuda/ops/score.h"

static bool scores_directly(const lowering *self, const device_op *router) {
    return self->shape.tokens <= SCORE_MAX_TOKENS && router->weights.columns <= SCORE_MAX_COLUMNS &&
           !self->embedding && !self->product.plain && !self->options.taps;
}

static route_arguments describe_routing(const lowering *self, const device_op *gate_up) {
    const device_model *model = self->model;
    const program *code = &model->shape;
    return (route_arguments){
        .step = model->step,
        .first_token = self->first_token,
        .residual = self->residual,
        .column_scales = gate_up->column_scales,
        .norm_epsilon = code->norm_epsilon,
        .settled = self->residual,
        .weights = gate_up->weights,
        .choice = {.scores = self->product,
                   .experts = code->experts,
                   .active = code->active_experts,
                   .normalize = code->normalize_routes,
                   .slots = gate_up->expert_slots,
                   .totals = model->experts.totals + (size_t)gate_up->layer * code->experts},
        .held = gate_up->held_experts,
        .parcels = self->parcels,
        .parcel_bytes = model->experts.parcel_bytes};
}

static status route_at_home(lowering *self, const device_op *router) {
    lowering home = home_part(self);
    TRY(lower_product(&home, router));
    route_arguments routing = describe_routing(&home, router + 1);
    TRY(route_pack_launch(&home.site, &routing, home.shape.tokens));
    return dispatch_parcels(self);
}

// A few tokens are left to lower_experts().
status lower_router(lowering *self, const device_op *operation) {
    if (self->options.taps) TRY(tap_norm(self, operation));
    if (routes_at_home(self, operation)) return route_at_home(self, operation);
    self->unscored = scores_directly(self, operation);
    return self->unscored ? STATUS_OK : lower_product(self, operation);
}

static status score(lowering *self, const device_op *router, route_arguments *routing, bool lone) {
    const device_model *model = self->model;
    routing->added = self->product;
    routing->choice.scores = (matrix_product){
        .data = model->experts.few_scores, .is_float = true, .width = router->weights.rows, .splits = 1};
    if (lone) {
        // The residual's first two rows take turns.
        bool in_first = self->residual.data == model->residual.data;
        self->residual.data =
            (uint8_t *)model->residual.data + in_first * residual_row_bytes(&self->residual);
        routing->settled = self->residual;
    }
    score_arguments arguments = {.residual = routing->residual,
                                 .product = self->product,
                                 .gain = router->column_scales,
                                 .norm_epsilon = routing->norm_epsilon,
                                 .experts = model->shape.experts,
                                 .router = router->weights,
                                 .scores = model->experts.few_scores,
                                 .lone = lone ? *routing : (route_arguments){}};
    launch_site site = next_site(self, router, MAIN);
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
        .tally = (route_tally *)(self->tallies + gate_up->layer * model_tally_bytes(model, tokens)),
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
    const device_op *down = gate_up + 1;
    matmul_arguments first = describe_expert_matmul(self, gate_up, gate_up),
                     second = describe_expert_matmul(self, gate_up, down);
    // The first cannot start on its weights before the routes are known, so it has no early loads to
    // throttle.
    first.own.plan.early_stages_in_flight = first.own.plan.stages_in_flight;
    route_arguments routing = describe_routing(self, gate_up);
    routing.target = first.input;
    routing.routes = first.routes;
    bool lone =
        self->unscored && self->shape.tokens == 1 && !gate_up->expert_slots && !self->options.rehearsal;
    if (self->unscored) TRY(score(self, gate_up - 1, &routing, lone));
    if (lone) {  // it needs no kernel to gather tokens by expert
        first.chooses = true;
        first.choice = routing.choice;
    } else {
        prefetch_experts(self, gate_up, &routing, &first);
        launch_site site = next_site(self, gate_up, PREPARE);
        TRY((routes_at_home(self, gate_up - 1) ? route_unpack_launch : route_launch)(&site, &routing,
                                                                                     self->shape.tokens));
    }
    TRY(launch_matmul(self, gate_up, &first));
    TRY(make_input(self, down, down, &second));
    TRY(launch_matmul(self, down, &second));
    return gate_up->expert_slots ? flatten_product(self, self->site, second.routes.places) : STATUS_OK;
}
