// Real UCX between CPU pools, over shared memory and then over TCP on loopback. Peers that are stopped or
// killed are copies of this program.
#include "tests/support/unit.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/base/clock.h"
#include "common/base/memory.h"
#include "common/base/numbers.h"
#include "kernels/backends.h"
#include "kvtransfer/port.h"
#include "kvtransfer/station.h"
#include "tests/support/seeds.h"

// A transfer of every page is larger than a connection's staging, and one layer of it is larger than a piece.
enum { POOL_PAGES = 300, PATIENCE_US = 60000000, STATION_LIMIT = 3, ADDRESS_LIMIT_BYTES = 2048 };
static const kv_shape shape = {.layers = 4, .kv_heads = 4, .head_size = 64, .format = KV_BF16};

typedef struct {
    station stations[STATION_LIMIT];
    kv_shape shapes[STATION_LIMIT];
    size_t count;
    uint32_t forwards[POOL_PAGES], backwards[POOL_PAGES];
    kv_transfer_result results[POOL_PAGES];  // by tag
    bool ended[POOL_PAGES];
} fixture;

typedef struct {
    kv_ticket ticket;
    size_t length;
    uint8_t address[ADDRESS_LIMIT_BYTES];
} invitation;

static const char *expected_transport(void) { return getenv("UCX_TLS") ? "tcp" : "sm"; }

static status try_station(fixture *self, pool_fill fill, kv_port_options port) {
    if (!port.shape.layers) port.shape = shape;
    if (!port.net_devices && getenv("UCX_TLS")) port.net_devices = "lo";
    if (!port.backend) assert_int_equal(backend_find(BACKEND_CPU, &port.backend, NULL), STATUS_OK);
    self->shapes[self->count] = port.shape;
    return station_open(&self->stations[self->count++],
                        &(station_options){.page_count = POOL_PAGES, .fill = fill, .port = port});
}

static kv_port *add_station(fixture *self, pool_fill fill, kv_port_options port) {
    assert_int_equal(try_station(self, fill, port), STATUS_OK);
    return self->stations[self->count - 1].port;
}

static int set_up(void **state) {
    fixture *self = *state = NEW(fixture);
    for (uint32_t i = 0; i < POOL_PAGES; i++) self->forwards[i] = self->backwards[POOL_PAGES - 1 - i] = i;
    return 0;
}

static int tear_down(void **state) {
    fixture *self = *state;
    for (size_t i = 0; i < self->count; i++) station_close(&self->stations[i]);
    free(self);
    return 0;
}

static void turn(fixture *self) {
    poll(NULL, 0, 1);
    for (size_t i = 0; i < self->count; i++) {
        for (bool ended = true; ended;) {
            kv_transfer_result result;
            assert_int_equal(ucx_transport.poll(self->stations[i].port, &ended, &result), STATUS_OK);
            if (!ended) break;
            assert_false(self->ended[result.tag]);
            self->ended[result.tag] = true;
            self->results[result.tag] = result;
        }
    }
}

static status await(fixture *self, uint64_t tag) {
    for (int64_t started_us = clock_now_us(); !self->ended[tag]; turn(self))
        assert_true(clock_now_us() - started_us < PATIENCE_US);
    self->ended[tag] = false;
    return self->results[tag].code;
}

static kv_transfer *send_all(kv_port *port, kv_send_options options) {
    kv_transfer *transfer = ucx_transport.send(port, &options);
    ucx_transport.offer(transfer, options.page_count, NULL);
    return transfer;
}

// A piece that holds the whole page, as the host tier would keep it.
static uint8_t *read_page(fixture *self, size_t station_index, uint32_t page) {
    const station *from = &self->stations[station_index];
    size_t bytes =
        PIECE_HEADER_BYTES + (size_t)shape.layers * shape.kv_heads * from->backend->block_bytes(&shape);
    uint8_t *copy = aligned_alloc(PIECE_HEADER_BYTES, bytes);
    ucx_transport.copy(from->port, KV_COPY_OUT, page, copy, 1, 0);
    assert_int_equal(await(self, 0), STATUS_OK);
    return copy;
}

// Compares the target's page with the source's heads from `first_head` on.
static void assert_same_page(fixture *self, size_t source, uint32_t source_page, size_t target,
                             uint32_t target_page, uint32_t first_head) {
    uint8_t *sent = read_page(self, source, source_page), *received = read_page(self, target, target_page);
    size_t block_bytes = self->stations[0].backend->block_bytes(&shape),
           heads = self->shapes[target].kv_heads;
    for (size_t layer = 0; layer < shape.layers; layer++)
        assert_memory_equal(sent + PIECE_HEADER_BYTES + (layer * shape.kv_heads + first_head) * block_bytes,
                            received + PIECE_HEADER_BYTES + layer * heads * block_bytes, heads * block_bytes);
    free(sent);
    free(received);
}

// From station 0 to station 1, which it checks.
static void assert_link_works(fixture *self) {
    kv_port *sender = self->stations[0].port, *receiver = self->stations[1].port;
    kv_send_options options = {
        .peer = ucx_transport.address(receiver), .pages = self->forwards, .page_count = 2, .tag = 8};
    ucx_transport.receive(receiver, self->backwards, 2, 9, &options.ticket);
    send_all(sender, options);
    assert_int_equal(await(self, 8), STATUS_OK);
    assert_int_equal(await(self, 9), STATUS_OK);
    assert_same_page(self, 0, 1, 1, self->backwards[1], 0);
}

static kv_send_options open_pair(fixture *self, uint32_t page_count) {
    add_station(self, POOL_FILL_RANDOM, (kv_port_options){});
    kv_port *receiver = add_station(self, POOL_FILL_NAN, (kv_port_options){});
    kv_send_options options = {
        .peer = ucx_transport.address(receiver), .pages = self->forwards, .page_count = page_count, .tag = 1};
    ucx_transport.receive(receiver, self->backwards, page_count, 2, &options.ticket);
    return options;
}

static void pages_arrive_as_they_are_offered(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, POOL_PAGES);
    kv_transfer *transfer = ucx_transport.send(self->stations[0].port, &options);
    ucx_transport.offer(transfer, 3, NULL);
    for (int i = 0; i < 30; i++) turn(self);
    assert_false(self->ended[1] || self->ended[2]);
    ucx_transport.offer(transfer, POOL_PAGES, NULL);
    assert_int_equal(await(self, 1), STATUS_OK);
    assert_int_equal(await(self, 2), STATUS_OK);
    assert_string_equal(self->results[1].transport, expected_transport());
    assert_string_equal(self->results[2].transport, expected_transport());
    assert_int_equal(self->results[1].bytes, self->results[2].bytes);
    assert_true(self->results[1].duration_us > 0);
    for (uint32_t page = 0; page < POOL_PAGES; page += 23)
        assert_same_page(self, 0, page, 1, self->backwards[page], 0);
}

static void many_transfers_share_a_connection(void **state) {
    fixture *self = *state;
    kv_port *sender = add_station(self, POOL_FILL_RANDOM, (kv_port_options){});
    kv_port *receiver = add_station(self, POOL_FILL_NAN, (kv_port_options){});
    for (uint32_t i = 0; i < POOL_PAGES; i += 2) {
        kv_send_options options = {
            .peer = ucx_transport.address(receiver), .pages = self->forwards + i, .page_count = 2, .tag = i};
        ucx_transport.receive(receiver, self->backwards + i, 2, i + 1, &options.ticket);
        send_all(sender, options);
    }
    for (uint32_t tag = 0; tag < POOL_PAGES; tag++) assert_int_equal(await(self, tag), STATUS_OK);
    for (uint32_t page = 0; page < POOL_PAGES; page += 31)
        assert_same_page(self, 0, page, 1, self->backwards[page], 0);
}

static void heads_go_to_the_rank_that_holds_them(void **state) {
    fixture *self = *state;
    kv_port *sender = add_station(self, POOL_FILL_RANDOM, (kv_port_options){});
    kv_shape half = shape;
    half.kv_heads /= 2;
    for (uint32_t rank = 0; rank < 2; rank++) {
        uint32_t first_head = rank * half.kv_heads;
        kv_port *receiver =
            add_station(self, POOL_FILL_NAN, (kv_port_options){.shape = half, .first_head = first_head});
        kv_send_options options = {.peer = ucx_transport.address(receiver),
                                   .pages = self->forwards,
                                   .page_count = 3,
                                   .first_head = first_head,
                                   .head_count = half.kv_heads,
                                   .tag = 1};
        ucx_transport.receive(receiver, self->backwards, 3, 2, &options.ticket);
        send_all(sender, options);
        assert_int_equal(await(self, 1), STATUS_OK);
        assert_int_equal(await(self, 2), STATUS_OK);
        assert_same_page(self, 0, 2, 1 + rank, self->backwards[2], first_head);
    }
}

static void only_a_live_ticket_is_accepted(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, 1), forged = options;
    forged.ticket.bytes[KV_TICKET_BYTES - 1] ^= 1;
    send_all(self->stations[0].port, forged);
    assert_int_equal(await(self, 1), STATUS_PERMISSION_DENIED);
    assert_false(self->ended[2]);

    send_all(self->stations[0].port, options);
    assert_int_equal(await(self, 1), STATUS_OK);
    assert_int_equal(await(self, 2), STATUS_OK);
    send_all(self->stations[0].port, options);
    assert_int_equal(await(self, 1), STATUS_PERMISSION_DENIED);
}

static void pieces_that_do_not_fit_fail_the_receiver(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, 2);
    options.page_count = 3;
    send_all(self->stations[0].port, options);
    assert_int_equal(await(self, 2), STATUS_DATA_LOSS);
    await(self, 1);

    ucx_transport.receive(self->stations[1].port, self->backwards, 2, 2, &options.ticket);
    options.page_count = 1;
    for (int repeat = 0; repeat < 2; repeat++) {
        send_all(self->stations[0].port, options);
        await(self, 1);
    }
    assert_int_equal(await(self, 2), STATUS_DATA_LOSS);
    assert_link_works(self);
}

static status gather_with_wrong_seed(device *owner, const kv_piece *copy, executor *writer) {
    const backend *cpu;
    TRY(backend_find(BACKEND_CPU, &cpu, NULL));
    kv_piece wrong = *copy;
    wrong.checksum_seed++;
    return cpu->gather(owner, &wrong, writer);
}

static void a_bad_checksum_fails_the_receiver(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, 2);
    static backend faulty;
    faulty = *self->stations[0].backend;
    faulty.gather = gather_with_wrong_seed;
    send_all(add_station(self, POOL_FILL_RANDOM, (kv_port_options){.backend = &faulty}), options);
    assert_int_equal(await(self, 2), STATUS_DATA_LOSS);
}

static uint64_t damage_random;

// A piece's header leaves after its gather, which has the piece as its tag.
static status gather_and_damage_header(device *owner, const kv_piece *copy, executor *writer) {
    const backend *cpu;
    TRY(backend_find(BACKEND_CPU, &cpu, NULL));
    piece_header *header = &((piece *)(uintptr_t)copy->tag)->header;  // NOLINT(performance-no-int-to-ptr)
    uint32_t *fields[] = {&header->transport,  &header->first_layer, &header->layer_count,
                          &header->first_head, &header->head_count,  &header->first_page,
                          &header->page_count, &header->is_first};
    size_t first = random_next(&damage_random) % COUNT_OF(fields),
           count = 1 + random_next(&damage_random) % 2;
    for (size_t i = first; i < first + count; i++) {
        uint32_t *field = fields[i % COUNT_OF(fields)];
        const uint32_t wrong[] = {*field + 1, *field - 1, ~*field,
                                  *field ^ 1U << random_next(&damage_random) % 32};
        *field = wrong[random_next(&damage_random) % COUNT_OF(wrong)];
    }
    return cpu->gather(owner, copy, writer);
}

static void a_damaged_header_fails_the_receiver(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, 2);
    static backend faulty;
    faulty = *self->stations[0].backend;
    faulty.gather = gather_and_damage_header;
    kv_port *sender = add_station(self, POOL_FILL_RANDOM, (kv_port_options){.backend = &faulty});
    seed_range seeds = seeds_to_run(40);
    for (uint64_t seed = seeds.first; seed < seeds.end; seed++) {
        damage_random = mix64(seed);
        kv_transfer *outgoing = send_all(sender, options);
        assert_int_equal(await(self, 2), STATUS_DATA_LOSS);
        if (!self->ended[1]) ucx_transport.cancel(outgoing);
        await(self, 1);
        ucx_transport.receive(self->stations[1].port, self->backwards, 2, 2, &options.ticket);
    }
    assert_link_works(self);
}

static status gather_only_after_a_writer(device *owner, const kv_piece *copy, executor *writer) {
    const backend *cpu;
    TRY(backend_find(BACKEND_CPU, &cpu, NULL));
    assert_non_null(writer);
    return cpu->gather(owner, copy, NULL);
}

static void the_end_of_one_step_does_not_release_the_pages_of_the_next(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, 2);
    static backend watchful;
    watchful = *self->stations[0].backend;
    watchful.gather = gather_only_after_a_writer;
    kv_port *sender = add_station(self, POOL_FILL_RANDOM, (kv_port_options){.backend = &watchful});
    kv_transfer *transfer = ucx_transport.send(sender, &options);
    executor *writer = (executor *)self;  // never followed
    ucx_transport.offer(transfer, 1, writer);
    ucx_transport.offer(transfer, 2, writer);
    ucx_transport.offer(transfer, 1, NULL);
    assert_int_equal(await(self, 2), STATUS_OK);
}

static void a_cancel_at_any_moment_leaves_the_link_working(void **state) {
    fixture *self = *state;
    kv_port *sender = add_station(self, POOL_FILL_RANDOM, (kv_port_options){});
    kv_port *receiver = add_station(self, POOL_FILL_NAN, (kv_port_options){});
    for (int turns = 0; turns < 12; turns++) {
        kv_send_options options = {.peer = ucx_transport.address(receiver),
                                   .pages = self->forwards,
                                   .page_count = POOL_PAGES,
                                   .tag = 1};
        kv_transfer *incoming =
            ucx_transport.receive(receiver, self->backwards, POOL_PAGES, 2, &options.ticket);
        kv_transfer *outgoing = ucx_transport.send(sender, &options);
        ucx_transport.offer(outgoing, POOL_PAGES - 1, NULL);
        for (int i = 0; i < turns; i++) turn(self);
        ucx_transport.cancel(turns % 2 ? incoming : outgoing);
        assert_int_equal(await(self, turns % 2 ? 2 : 1), STATUS_CANCELLED);
        if (!self->ended[turns % 2 ? 1 : 2]) ucx_transport.cancel(turns % 2 ? outgoing : incoming);
        assert_int_not_equal(await(self, turns % 2 ? 1 : 2), STATUS_OK);
    }
    assert_link_works(self);
}

static void bad_settings_are_refused(void **state) {
    fixture *self = *state;
    assert_int_equal(
        try_station(self, POOL_FILL_NAN, (kv_port_options){.required_transports = "cuda_ipc,rc"}),
        STATUS_FAILED_PRECONDITION);
    assert_int_equal(try_station(self, POOL_FILL_NAN, (kv_port_options){.required_transports = "s"}),
                     STATUS_INVALID_ARGUMENT);
    assert_int_not_equal(try_station(self, POOL_FILL_NAN, (kv_port_options){.net_devices = "nothing0"}),
                         STATUS_OK);
}

static void a_damaged_address_is_refused(void **state) {
    fixture *self = *state;
    kv_send_options options = open_pair(self, 1);
    options.peer.length--;
    send_all(self->stations[0].port, options);
    assert_int_equal(await(self, 1), STATUS_UNAVAILABLE);
    assert_link_works(self);
}

// Peers in other processes ----------------------------------------------------------------------------------

static kv_transfer *invite(fixture *self, kv_port *port, int socket, uint64_t tag) {
    kv_address address = ucx_transport.address(port);
    invitation offer = {.length = address.length};
    memcpy(offer.address, address.bytes, address.length);
    kv_transfer *transfer = ucx_transport.receive(port, self->backwards, POOL_PAGES, tag, &offer.ticket);
    assert_int_equal(write(socket, &offer, sizeof offer), sizeof offer);
    return transfer;
}

static kv_transfer *accept_invitation(fixture *self, kv_port *port, int socket, uint64_t tag) {
    invitation offer;
    assert_int_equal(recv(socket, &offer, sizeof offer, MSG_WAITALL), sizeof offer);
    return send_all(port, (kv_send_options){.peer = {offer.address, offer.length},
                                            .ticket = offer.ticket,
                                            .pages = self->forwards,
                                            .page_count = POOL_PAGES,
                                            .tag = tag});
}

static int stall_signal,
    copies_before_stall = 9;  // by then the connection is up, and staging has been reused
static const backend *honest_backend;

static status poll_until_stall(device *owner, bool *ended, copy_result *result) {
    TRY(honest_backend->poll_copy(owner, ended, result));
    if (*ended && --copies_before_stall == 0) raise(stall_signal);
    return STATUS_OK;
}

// Takes part in one transfer on its standard input, and signals itself in the middle.
static int run_peer(bool sending, int signal_number) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    void *state;
    set_up(&state);
    fixture *self = state;
    stall_signal = signal_number;
    assert_int_equal(backend_find(BACKEND_CPU, &honest_backend, NULL), STATUS_OK);
    backend stalling = *honest_backend;
    stalling.poll_copy = poll_until_stall;
    kv_port *port = add_station(self, POOL_FILL_RANDOM, (kv_port_options){.backend = &stalling});
    (sending ? accept_invitation : invite)(self, port, STDIN_FILENO, 1);
    await(self, 1);
    return 1;
}

// A peer that stalls in the instant of writing to a queue blocks it. One transfer may then fail at the end
// that replaces its queue, and as in a cluster, the other end is cancelled.
static void let_queues_clear(fixture *self) {
    kv_port *sender = self->stations[0].port, *receiver = self->stations[1].port;
    kv_send_options options = {
        .peer = ucx_transport.address(receiver), .pages = self->forwards, .page_count = 2, .tag = 8};
    ucx_transport.receive(receiver, self->backwards, 2, 9, &options.ticket);
    kv_transfer *sending = send_all(sender, options);
    if (await(self, 9) != STATUS_OK && !self->ended[8]) ucx_transport.cancel(sending);
    await(self, 8);
}

static void survive_peer(fixture *self, bool peer_sends, int signal_number) {
    int sockets[2], outcome;
    assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets), 0);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, sockets[1], STDIN_FILENO);
    pid_t peer;
    char *arguments[] = {"peer", peer_sends ? "send" : "receive", signal_number == SIGKILL ? "die" : "stop",
                         NULL};
    assert_int_equal(posix_spawn(&peer, "/proc/self/exe", &actions, NULL, arguments, environ), 0);
    posix_spawn_file_actions_destroy(&actions);

    kv_transfer *transfer =
        (peer_sends ? invite : accept_invitation)(self, self->stations[peer_sends].port, sockets[0], 1);
    while (waitpid(peer, &outcome, WNOHANG | WUNTRACED) == 0) turn(self);
    assert_false(WIFEXITED(outcome));
    let_queues_clear(self);
    assert_link_works(self);
    if (!self->ended[1]) ucx_transport.cancel(transfer);
    assert_int_not_equal(await(self, 1), STATUS_OK);
    if (WIFSTOPPED(outcome)) {
        kill(peer, SIGKILL);
        waitpid(peer, NULL, 0);
    }
    assert_link_works(self);
    close(sockets[0]);
    close(sockets[1]);
}

static void each_side_survives_the_other_being_killed_or_stopped(void **state) {
    fixture *self = *state;
    add_station(self, POOL_FILL_RANDOM, (kv_port_options){});
    add_station(self, POOL_FILL_NAN, (kv_port_options){});
    for (int peer_sends = 0; peer_sends < 2; peer_sends++) {
        survive_peer(self, peer_sends, SIGKILL);
        survive_peer(self, peer_sends, SIGSTOP);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(int argc, char **argv) {
    if (argc == 3)
        return run_peer(strcmp(argv[1], "send") == 0, strcmp(argv[2], "die") == 0 ? SIGKILL : SIGSTOP);
    const struct CMUnitTest tests[] = {
        TEST(pages_arrive_as_they_are_offered),
        TEST(many_transfers_share_a_connection),
        TEST(heads_go_to_the_rank_that_holds_them),
        TEST(only_a_live_ticket_is_accepted),
        TEST(pieces_that_do_not_fit_fail_the_receiver),
        TEST(a_bad_checksum_fails_the_receiver),
        TEST(a_damaged_header_fails_the_receiver),
        TEST(the_end_of_one_step_does_not_release_the_pages_of_the_next),
        TEST(a_cancel_at_any_moment_leaves_the_link_working),
        TEST(bad_settings_are_refused),
        TEST(a_damaged_address_is_refused),
        TEST(each_side_survives_the_other_being_killed_or_stopped),
    };
    unsetenv("UCX_TLS");
    int failures = cmocka_run_group_tests_name("shared memory", tests, NULL, NULL);
    setenv("UCX_TLS", "tcp", 1);
    return failures + cmocka_run_group_tests_name("TCP", tests, NULL, NULL);
}
