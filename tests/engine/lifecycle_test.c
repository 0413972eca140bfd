#include <string.h>

#include "tests/engine/bench.h"

static const load_message *decode_load(const bench *cluster) {
    return &cluster->decoder->links[ROLE_DECODE].load;
}

static void a_cancel_at_any_moment_frees_everything(void **state) {
    (void)state;
    for (int i = 0; i < 2 * 40; i++) {
        bench *cluster =
            bench_create((bench_options){.one_engine = i % 2, .decode_pages = 12, .prefill_pages = 8});
        call *cancelled = bench_call(cluster, 1, 450, 12);
        cancelled->choices = 2;
        for (int steps = 0; steps <= i / 2; steps++) bench_step(cluster);
        bench_cancel(cluster, cancelled);
        // It takes the same pages at once, and would be hurt by any late write to them.
        call *next = bench_call(cluster, 2, 450, 12);
        bench_finish(cluster);
        assert_exact(cluster, next);
        bench_destroy(cluster);
    }
}

static void a_drain_finishes_what_runs_and_refuses_the_rest(void **state) {
    (void)state;
    bench *cluster = bench_create((bench_options){});
    call *quick = bench_call(cluster, 1, 300, 20), *slow = bench_call(cluster, 2, 300, 2000);
    bench_step(cluster);
    engine_drain(cluster->decoder->engine, cluster->now_us + 100000);
    call *late = bench_call(cluster, 3, 10, 1);
    bench_finish(cluster);
    assert_int_equal(decode_load(cluster)->state, WIRE_STATE(DRAINING));
    assert_exact(cluster, quick);
    assert_int_equal(late->outcome, WIRE_OUTCOME(DRAINING));
    assert_int_equal(slow->outcome, WIRE_OUTCOME(DRAINING));
    assert_int_in_range(slow->last_token_us, 95000, 101000);
    bench_destroy(cluster);
}

static void a_step_that_hangs_is_reported_within_five_seconds(void **state) {
    (void)state;
    bench *cluster = bench_create((bench_options){});
    call *stream = bench_call(cluster, 1, 10, 100);
    while (stream->output[0].count < 10) bench_step(cluster);
    simulated_device_slow_down(cluster->decoder->device, 20000);
    bench_run_for(cluster, 3000000);
    assert_int_equal(decode_load(cluster)->state, WIRE_STATE(READY));
    simulated_device_slow_down(cluster->decoder->device, 1);
    while (decode_load(cluster)->state != WIRE_STATE(STALLED)) bench_step(cluster);
    assert_true(cluster->now_us - stream->last_token_us < 5000000);
    bench_finish(cluster);
    assert_int_equal(decode_load(cluster)->state, WIRE_STATE(READY));
    bench_destroy(cluster);
}

static void a_silent_routers_attempts_are_dropped(void **state) {
    (void)state;
    bench *cluster = bench_create((bench_options){});
    cluster->fate = PIECE_VANISHES;
    cluster->faults = 1;
    call *stuck = bench_call(cluster, 1, 300, 20);
    bench_run_for(cluster, 2LL * SESSION_SILENCE_US);
    assert_true(decode_load(cluster)->pages_in_use > 0);
    cluster->silent = true;
    stuck->stage = CALL_OVER;
    bench_finish(cluster);
    assert_true(cluster->decoder->links[ROLE_DECODE].hung_up &&
                cluster->prefiller->links[ROLE_PREFILL].hung_up);
    bench_destroy(cluster);
}

static void a_session_for_the_wrong_role_or_version_is_refused(void **state) {
    (void)state;
    bench *cluster = bench_create((bench_options){});
    open_message open = WIRE_INIT(OPEN);
    open.protocol_version = WORKER_PROTOCOL_VERSION;
    open.role = WIRE_ROLE(PREFILL);
    orders_message first = WIRE_INIT(ORDERS);
    first.open = &open;
    engine_session *session;
    assert_int_equal(engine_open_session(cluster->decoder->engine, &first, NULL, 0, &session),
                     STATUS_FAILED_PRECONDITION);
    assert_non_null(strstr(status_message(), "--decode"));
    open.protocol_version++;
    assert_int_equal(engine_open_session(cluster->prefiller->engine, &first, NULL, 0, &session),
                     STATUS_FAILED_PRECONDITION);
    assert_non_null(strstr(status_message(), "version"));
    bench_destroy(cluster);
}

static uint32_t below(uint64_t *random, uint32_t limit) { return (uint32_t)(random_next(random) % limit); }

static void add_random_call(bench *cluster, uint64_t *random) {
    static const int32_t stop_tokens[] = {3, 4, 5, 6};
    call *made = bench_call(cluster, below(random, 3), 1 + below(random, 260), 1 + below(random, 120));
    made->start_us += below(random, 60000);
    made->choices = 1 + (below(random, 4) == 0 ? below(random, 3) : 0);
    made->priority = (int32_t)below(random, 3) - 1;
    made->min_tokens = below(random, 2) * below(random, made->max_tokens);
    made->logprobs = below(random, 2);
    made->settings.temperature = (float)below(random, 2);
    made->settings.repetition_penalty = below(random, 3) == 0 ? 1.2F : 1;
    made->settings.stop_tokens = stop_tokens;
    made->settings.stop_token_count = below(random, COUNT_OF(stop_tokens) + 1);
    if (below(random, 8) == 0) {
        made->boundary = 0;
        made->choices = 1;
        made->score_prompt = true;
    }
}

// Every feature at once, on pools that are far too small.
static void crowds_are_exact_under_preemption_and_speculation(void **state) {
    (void)state;
    uint64_t preemptions = 0, accepted = 0, rejected = 0;
    for (uint64_t seed = 0; seed < 150; seed++) {
        uint64_t random = seed;
        bench *cluster = bench_create((bench_options){.one_engine = seed % 2,
                                                      .draft_model = seed % 3 == 0,
                                                      .drafts_pass_the_host = seed % 9 == 0,
                                                      .decode_pages = 12 + below(&random, 10),
                                                      .prefill_pages = 5 + below(&random, 10),
                                                      .host_pages = below(&random, 2) * 8,
                                                      .batch = 3 + below(&random, 8),
                                                      .step_tokens = 20 + below(&random, 200),
                                                      .max_drafts = below(&random, MAX_DRAFTS + 1),
                                                      .predictability = 0.9});
        for (int i = 0; i < 12; i++) add_random_call(cluster, &random);
        bench_run_for(cluster, below(&random, 100000));
        bench_cancel(cluster, cluster->calls.items[0]);
        bench_finish(cluster);
        for (size_t i = 1; i < cluster->calls.count; i++) assert_exact(cluster, cluster->calls.items[i]);
        const role_counters *counters = bench_counters(cluster, ROLE_DECODE);
        preemptions += counters->attempts[WIRE_OUTCOME(PREEMPTED)];
        accepted += counters->accepted_tokens;
        rejected += counters->drafted_tokens - counters->accepted_tokens;
        bench_destroy(cluster);
    }
    assert_true(preemptions > 20 && accepted > 1000 && rejected > 1000);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_cancel_at_any_moment_frees_everything),
        cmocka_unit_test(a_drain_finishes_what_runs_and_refuses_the_rest),
        cmocka_unit_test(a_step_that_hangs_is_reported_within_five_seconds),
        cmocka_unit_test(a_silent_routers_attempts_are_dropped),
        cmocka_unit_test(a_session_for_the_wrong_role_or_version_is_refused),
        cmocka_unit_test(crowds_are_exact_under_preemption_and_speculation),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
