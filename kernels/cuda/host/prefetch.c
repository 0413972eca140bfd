#include "kernels/cuda/host/prefetch.h"

#include "kernels/cuda/host/products.h"

enum {
    PREFETCH_BYTES = 32 << 20,  // what L2 holds beside the activations
    // More would queue in front of what the routing itself has to load and store.
    CHOSEN_PREFETCH_BYTES = 6 << 20,
    MOST_GUESSED_TOKENS = 48,  // for the average expert
};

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
void prefetch_feed_forward(lowering *self, const device_op *operation, matmul_arguments *arguments) {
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
    if (!self->site.gpu.hopper || tokens * routing->routes.active >= routing->choice.experts) return;
    routing->prefetch_tiles = MIN(column_tile_count(weights->columns),
                                  CHOSEN_PREFETCH_BYTES / (tokens * items) / tile_bytes(weights));
    if (routing->prefetch_tiles) routing->prefetch_ctas = MIN(items, self->site.gpu.sm_count / tokens);
}

void prefetch_experts(lowering *self, const device_op *gate_up, route_arguments *routing,
                      matmul_arguments *product) {
    prefetch_chosen(self, routing);
    if (guesses_experts(self)) guess_experts(self, gate_up, product);
    self->guessed_tiles = 0;
}
