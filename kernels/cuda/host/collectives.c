#include "kernels/cuda/host/collectives.h"

#include "kernels/cuda/ops/collect.h"

// A shorter step is bound by the latency of its collectives, and two all-reduces are fewest.
enum { LEAST_HOMED_TOKENS = 512 };

bool routes_at_home(const lowering *self, const device_op *router) {
    const device_op *ops = self->model->ops;
    bool long_enough =
        self->shape.tokens >= LEAST_HOMED_TOKENS || self->collective_ended;  // halves must agree
    return long_enough && !self->options.rehearsal && router > ops &&
           router + 1 < ops + self->model->shape.op_count && router->kind == OP_ROUTE &&
           router[-1].kind == OP_ALL_REDUCE && router[1].expert_slots;
}

static uint32_t home_start(const lowering *self, uint32_t rank) {
    return self->shape.tokens * rank / self->model->shape.ranks;
}

lowering home_part(const lowering *self) {
    uint32_t rank = self->model->shape.rank;
    return lowering_part(self, home_start(self, rank), home_start(self, rank + 1));
}

// Of an array with a row for each token.
static nccl_block home_rows(const lowering *self, uint32_t rank, void *rows, size_t row_bytes) {
    uint32_t first = home_start(self, rank);
    return (nccl_block){(uint8_t *)rows + first * row_bytes,
                        (home_start(self, rank + 1) - first) * row_bytes};
}

// Gives the site for a collective that follows all that is queued so far.
static status begin_collective(lowering *self, launch_site *site) {
    self->site.chained = false;
    *site = self->site;
    if (!self->collective_ended) return STATUS_OK;
    self->collective_pending = true;
    return nccl_group_step_aside(&self->model->group, &site->stream);
}

static status end_collective(const lowering *self, const launch_site *site) {
    if (!self->collective_ended) return STATUS_OK;
    return cuda_status(cudaEventRecord(self->collective_ended, site->stream), "marking a collective");
}

// Leaves the product of this rank's tokens, with a split from each rank.
static status send_product_home(lowering *self, const launch_site *site) {
    const program *code = &self->model->shape;
    size_t row_bytes = self->product.width * sizeof(uint16_t),
           own_bytes = home_rows(self, code->rank, self->summed, row_bytes).bytes;
    nccl_block sent[MAX_RANKS], taken[MAX_RANKS];
    for (uint32_t rank = 0; rank < code->ranks; rank++) {
        sent[rank] = home_rows(self, rank, self->summed, row_bytes);
        taken[rank] = (nccl_block){(uint8_t *)self->received + rank * own_bytes, own_bytes};
    }
    self->product.data = self->received;
    self->product.splits = code->ranks;
    self->product.split_elements = own_bytes / sizeof(uint16_t);
    return nccl_group_exchange(&self->model->group, site->stream, sent, taken);
}

static status share_home_rows(const lowering *self, const launch_site *site, void *rows, size_t row_bytes) {
    const program *code = &self->model->shape;
    nccl_block sent[MAX_RANKS] = {}, taken[MAX_RANKS] = {};
    for (uint32_t rank = 0; rank < code->ranks; rank++) {
        if (rank == code->rank) continue;
        sent[rank] = home_rows(self, code->rank, rows, row_bytes);
        taken[rank] = home_rows(self, rank, rows, row_bytes);
    }
    return nccl_group_exchange(&self->model->group, site->stream, sent, taken);
}

// No token may be dropped and no size may wait for the host, so each rank has room for every token.
status dispatch_parcels(lowering *self) {
    launch_site site;
    TRY(begin_collective(self, &site));
    TRY(share_home_rows(self, &site, self->parcels, self->model->experts.parcel_bytes));
    return end_collective(self, &site);
}

static status combine_experts(lowering *self, const launch_site *site) {
    TRY(send_product_home(self, site));
    lowering home = home_part(self);
    TRY(product_sum_launch(site, &(sum_arguments){self->product, .target = home.residual, .adds = true},
                           home.shape.tokens));
    self->product = (matrix_product){};
    return share_home_rows(self, site, self->residual.data, residual_row_bytes(&self->residual));
}

status lower_all_reduce(lowering *self, const device_op *operation) {
    if (self->product.data != self->summed)
        TRY(flatten_product(self, next_site(self, operation, MAIN), NULL));
    launch_site site;
    TRY(begin_collective(self, &site));
    if (routes_at_home(self, operation + 1))
        TRY(send_product_home(self, &site));
    else if (operation[-1].kind == OP_EXPERT_DOWN && routes_at_home(self, operation - 3))
        TRY(combine_experts(self, &site));
    else
        TRY(nccl_group_sum(&self->model->group, site.stream, self->summed,
                           (size_t)self->shape.tokens * self->product.width));
    return end_collective(self, &site);
}

status lower_all_gather(lowering *self, const device_op *operation) {
    const device_model *model = self->model;
    join_arguments arguments = {.parts = model->edited_logits,
                                .ranks = model->shape.ranks,
                                .rank_width = self->product.width,
                                .rank_columns = rank_vocabulary(&model->shape),
                                .whole = model->logits,
                                .width = model->logit_width};
    TRY(nccl_group_gather(&model->group, self->site.stream, self->product.data, model->edited_logits,
                          sizeof(float) * self->shape.outputs * arguments.rank_width));
    self->product.width = model->logit_width;
    self->site.chained = false;
    launch_site site = next_site(self, operation, MAIN);
    return logits_join_launch(&site, &arguments, self->shape.outputs);
}
