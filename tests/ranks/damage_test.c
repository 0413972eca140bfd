// Messages between ranks with wrong words in them, given to the real backend and transport. Each is carried
// out or refused.
#include "tests/support/unit.h"

#include <sys/socket.h>
#include <unistd.h>

#include "common/base/log.h"
#include "common/ranks/transfers.h"
#include "common/worker/rig.h"
#include "kernels/backends.h"
#include "kvtransfer/transfer.h"
#include "tests/support/seeds.h"

enum { VOCABULARY = 64, PAGES = 4, HOST_STRIDE_BYTES = 64 << 10, HOST_PAGES = 2 };

static const char config[] =
    "{\"model_type\": \"llama\", \"num_hidden_layers\": 1, \"hidden_size\": 64, \"intermediate_size\": 64, "
    "\"num_attention_heads\": 1, \"vocab_size\": 64}";
static const step_limits limits[ROLE_COUNT] = {{2, 8, 0, 3 * PAGE_TOKENS}, {2, 8, 4, 3 * PAGE_TOKENS}};

// One process plays both ends. Its group has one rank, so what is posted goes nowhere and stays in
// `composed`.
typedef struct {
    model source;
    rig rig;
    rank_group *group;
    const buffer *composed;
    step_mirror leaders[ROLE_COUNT], followers[ROLE_COUNT];
    rank_parts parts;
    uint64_t random, refusals;
} fixture;

static uint32_t draw(fixture *self, size_t count) { return (uint32_t)(random_next(&self->random) % count); }

static void ignore_slot(executor *, uint32_t, const sampler *, const int32_t *, uint32_t) {}
static void ignore_copy(executor *, uint32_t, uint32_t) {}
static void ignore_wake(void *) {}
static status ignore_launch(executor *, const step *) { return STATUS_OK; }

static status end_step(executor *, bool, bool *ended, step_result *result) {
    *ended = true;
    *result = (step_result){};
    return STATUS_OK;
}

static const backend idle_backend = {
    .set_slot = ignore_slot, .copy_page = ignore_copy, .launch = ignore_launch, .poll = end_step};

static void open_port(fixture *self) {
    self->parts = (rank_parts){.group = self->group,
                               .transport = &ucx_transport,
                               .pool_pages = PAGES,
                               .heads = {0, 1},
                               .host_stride_bytes = HOST_STRIDE_BYTES,
                               .host_pages = HOST_PAGES};
    void *memory;
    assert_int_equal(self->rig.backend->staging_create(self->rig.device,
                                                       (size_t)HOST_PAGES * HOST_STRIDE_BYTES, true, &memory),
                     STATUS_OK);
    self->parts.host_memory = memory;
    kv_port_options wanted = {.backend = self->rig.backend,
                              .device = self->rig.device,
                              .shape = self->rig.shape,
                              .wake = ignore_wake};
    assert_int_equal(ucx_transport.open(&wanted, &self->parts.port), STATUS_OK);
}

static int set_up(void **state) {
    fixture *self = *state = NEW(fixture);
    self->source = (model){.name = "tiny", .random_weights = true};
    assert_int_equal(model_config_parse(config, NULL, &self->source.config, &self->source.generation),
                     STATUS_OK);
    rig_options wanted = {.model = &self->source,
                          .device.threads = 1,
                          .limits = {limits[ROLE_PREFILL], limits[ROLE_DECODE]},
                          .min_pages = PAGES,
                          .max_pages = PAGES};
    assert_int_equal(backend_find(BACKEND_CPU, &wanted.backend, NULL), STATUS_OK);
    assert_int_equal(rig_open(&wanted, &self->rig), STATUS_OK);
    meeting alone = {.options = &(rank_options){}, .seat = &(rank_seat){.ranks = 1}};
    assert_int_equal(group_form(&alone, &self->group), STATUS_OK);
    self->composed = group_compose(self->group, MESSAGE_HEARTBEAT);
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        self->leaders[role] = self->followers[role] = (step_mirror){.group = self->group,
                                                                    .backend = wanted.backend,
                                                                    .executor = self->rig.executors[role],
                                                                    .role = role,
                                                                    .vocabulary = VOCABULARY,
                                                                    .pool_pages = PAGES,
                                                                    .limits = limits[role]};
        self->leaders[role].backend = &idle_backend;
    }
    open_port(self);
    return 0;
}

static int tear_down(void **state) {
    fixture *self = *state;
    ucx_transport.close(self->parts.port);
    parts_free(&self->parts);
    self->rig.backend->staging_destroy(self->rig.device, self->parts.host_memory, true);
    rig_close(&self->rig);
    for (model_role role = 0; role < ROLE_COUNT; role++) {
        mirror_free(&self->leaders[role]);
        mirror_free(&self->followers[role]);
    }
    group_close(self->group);
    free(self);
    return 0;
}

// Sends the message that was composed last through a channel, half of the time with a wrong word.
static void deliver(fixture *self, message_handler handle, void *context) {
    buffer text = {};
    buffer_append(&text, self->composed->bytes, self->composed->length);
    uint32_t *word = (uint32_t *)text.bytes + draw(self, text.length / sizeof *word);
    const uint32_t wrong[] = {0,
                              *word + 1,
                              *word - 1,
                              *word - MESSAGE_ALIGNMENT,
                              draw(self, 16),
                              draw(self, 300),
                              UINT32_MAX,
                              1U << draw(self, 32),
                              (uint32_t)random_next(&self->random)};
    if (draw(self, 2)) *word = wrong[draw(self, COUNT_OF(wrong))];

    int ends[2];
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    assert_int_equal(write(ends[0], text.bytes, text.length), text.length);
    close(ends[0]);
    channel *wire = channel_create(ends[1]);
    rank_message message;
    status result = channel_await(wire, INT64_MAX, &message);
    if (result == STATUS_OK) result = handle(context, 0, &message);
    assert_true(result == STATUS_OK || result == STATUS_DATA_LOSS || result == STATUS_UNAVAILABLE);
    self->refusals += result != STATUS_OK;
    channel_destroy(wire);
    buffer_free(&text);
}

static status follow(void *context, uint32_t, rank_message *order) {
    fixture *self = context;
    return order->kind == MESSAGE_PORT_ORDER ? parts_obey(&self->parts, order)
                                             : mirror_obey(self->followers, order);
}

static void order_a_step(fixture *self, model_role role) {
    static const int32_t tokens[] = {1, 2, 3}, forced[] = {-1, 7};
    static const uint32_t pages[][2] = {{0, 1}, {2, 3}}, masks[] = {0, 1, 6, 0};
    executor *leader = mirror_as_executor(&self->leaders[role]);
    sampler settings = {.temperature = 1,
                        .top_k = 5,
                        .top_p = 0.9F,
                        .repetition_penalty = 2,
                        .want_logprobs = true,
                        .top_logprobs = 2,
                        .stop_token_count = 2,
                        .stop_tokens = tokens,
                        .bias_count = 1,
                        .biases = &(logit_bias){4, 1}};
    mirror_backend.set_slot(leader, draw(self, 2), &settings, tokens, COUNT_OF(tokens));
    deliver(self, follow, self);
    mirror_backend.copy_page(leader, 0, 2);
    deliver(self, follow, self);
    uint32_t outputs = role == ROLE_DECODE ? 2 : 0;
    step_sequence sequences[] = {
        {0, draw(self, 100), 3, outputs, tokens, pages[draw(self, 2)], forced, .masks = masks},
        {1, 3, 2, outputs, tokens, pages[1], .unverified = outputs}};
    assert_int_equal(mirror_backend.launch(leader, &(step){.sequences = sequences, .sequence_count = 2}),
                     STATUS_OK);
    deliver(self, follow, self);
    assert_int_equal(mirror_backend.poll(leader, true, &(bool){false}, &(step_result){}), STATUS_OK);
    deliver(self, follow, self);
}

static void damaged_steps_run_or_are_refused(void **state) {
    fixture *self = *state;
    seed_range seeds = seeds_to_run(2000);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        self->random = mix64(seed);
        order_a_step(self, draw(self, ROLE_COUNT));
    }
    assert_true(self->refusals > 0);
}

static void order_the_port(fixture *self, port_order order) {
    static const uint32_t pages[] = {1, 3};
    order.peer = (kv_address){.length = order.call == PORT_SEND ? sizeof pages : 0};  // which is no address
    buffer *text = group_compose(self->group, MESSAGE_PORT_ORDER);
    message_put(text, &order, sizeof order);
    message_put(text, pages, order.call == PORT_OFFER ? 0 : order.page_count * sizeof *pages);
    message_put(text, pages, order.peer.length);
    deliver(self, follow, self);
}

static void damaged_transfers_run_or_are_refused(void **state) {
    fixture *self = *state;
    seed_range seeds = seeds_to_run(2000);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        self->random = mix64(seed);
        port_call call = draw(self, PORT_COPY + 1);
        order_the_port(self, (port_order){.call = call,
                                          .transfer = draw(self, 4),
                                          .head_count = 1,
                                          .page_count = call == PORT_CANCEL ? 0 : 1 + draw(self, 2),
                                          .writer = ROLE_COUNT,
                                          .direction = draw(self, 2)});
        for (bool ended = draw(self, 4) == 0; ended;)
            assert_int_equal(parts_poll(&self->parts, &ended, &(kv_transfer_result){}), STATUS_OK);
    }
    assert_true(self->refusals > 0);
}

static status hear(void *port, uint32_t rank, rank_message *report) {
    return group_port_hear(port, rank, report);
}

static void damaged_reports_are_taken_or_refused(void **state) {
    fixture *self = *state;
    seed_range seeds = seeds_to_run(2000);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        self->random = mix64(seed);
        kv_port *port;
        assert_int_equal(group_port_open(&self->parts, 1, &port), STATUS_OK);
        kv_transfer *awaited = group_transport.receive(port, &(uint32_t){0}, 1, 0, &(kv_ticket){});
        for (int i = 0; i < 2; i++) {
            bool is_address = draw(self, 2);
            buffer *text = group_compose(self->group, is_address ? MESSAGE_ADDRESS : MESSAGE_PART_ENDED);
            if (is_address)
                message_put(text, &(size_t){3}, sizeof(size_t));
            else
                message_put(text, &(kv_transfer_result){.transport = "sm"}, sizeof(kv_transfer_result));
            message_put_text(text, "words");
            deliver(self, hear, port);
        }
        group_transport.cancel(awaited);
        group_port_close(port);
        for (bool ended = true; ended;)
            assert_int_equal(parts_poll(&self->parts, &ended, &(kv_transfer_result){}), STATUS_OK);
    }
    assert_true(self->refusals > 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void) {
    log_configure("ranks", LOG_ERROR);
    const struct CMUnitTest tests[] = {
        TEST(damaged_steps_run_or_are_refused),
        TEST(damaged_transfers_run_or_are_refused),
        TEST(damaged_reports_are_taken_or_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
