#include "common/engine/role.h"
#include "tests/engine/bench.h"

typedef struct {
    int64_t duration_us;
    role_counters counters;
} outcome;

static outcome generate(bench_options options, uint32_t streams) {
    options.batch = streams;
    options.decode_pages = streams * 10;
    bench *cluster = bench_create(options);
    for (uint64_t text = 0; text < streams; text++) bench_call(cluster, text, 100, streams > 8 ? 100 : 480);
    bench_finish(cluster);
    for (size_t i = 0; i < streams; i++) assert_exact(cluster, cluster->calls.items[i]);
    outcome result = {cluster->now_us, *bench_counters(cluster, ROLE_DECODE)};
    bench_destroy(cluster);
    return result;
}

// In virtual time.
static double speed_up(bench_options options, uint32_t streams) {
    double plain_us = (double)generate(options, streams).duration_us;
    options.max_drafts = 7;
    return plain_us / (double)generate(options, streams).duration_us;
}

static void lookup_speeds_up_text_that_repeats(void **state) {
    (void)state;
    assert_true(speed_up((bench_options){.predictability = 0.97}, 1) > 2);
}

static void a_draft_model_speeds_up_text_that_it_can_predict(void **state) {
    (void)state;
    assert_true(speed_up((bench_options){.predictability = 0.95, .draft_model = true}, 1) > 2);
    assert_true(speed_up((bench_options){.predictability = 0.95, .draft_model = true}, 3) > 1.5);
    bench_options ranks = {.predictability = 0.95, .draft_model = true, .drafts_pass_the_host = true};
    assert_true(speed_up(ranks, 1) > 2);
}

static int64_t first_token_us(bench_options options) {
    bench *cluster = bench_create(options);
    const call *stream = bench_call(cluster, 0, 400, 50);
    while (stream->output[0].count == 0) bench_step(cluster);
    int64_t now_us = cluster->now_us;
    bench_finish(cluster);
    bench_destroy(cluster);
    return now_us;
}

static void a_draft_model_does_not_delay_the_first_token(void **state) {
    (void)state;
    assert_int_equal(first_token_us((bench_options){.draft_model = true, .max_drafts = 7}),
                     first_token_us((bench_options){}));
}

static void drafting_stops_where_drafts_are_wrong(void **state) {
    (void)state;
    assert_true(speed_up((bench_options){.predictability = 0.2}, 1) > 0.97);
    for (uint32_t streams = 1; streams <= 8; streams *= 2) {
        assert_true(speed_up((bench_options){.draft_model = true}, streams) > 0.97);
        assert_true(speed_up((bench_options){.predictability = 0.2, .draft_model = true}, streams) > 0.97);
    }
}

static void drafting_stops_where_wider_steps_cost_too_much(void **state) {
    (void)state;
    bench_options options = {.predictability = 0.9, .decode_costs = {.step_us = 10, .token_us = 1000}};
    assert_true(speed_up(options, 1) > 0.95);
    assert_true(speed_up(options, 8) > 0.97);
}

// The first steps are slow, as they are while a draft model reads the prompt on the same GPU.
static double duration_after_slow_start_us(bench_options options) {
    bench *cluster = bench_create(options);
    const call *stream = bench_call(cluster, 0, 100, 200);
    simulated_device_slow_down(cluster->decoder->device, 2);
    while (stream->output[0].count < 3) bench_step(cluster);
    simulated_device_slow_down(cluster->decoder->device, 1);
    bench_finish(cluster);
    double duration_us = (double)cluster->now_us;
    bench_destroy(cluster);
    return duration_us;
}

static void drafting_stops_where_the_draft_model_is_no_faster(void **state) {
    (void)state;
    bench_options options = {.predictability = 0.9, .draft_model = true, .draft_step_us = 1100};
    double plain_us = duration_after_slow_start_us(options);
    options.max_drafts = 7;
    assert_float_equal(duration_after_slow_start_us(options) / plain_us, 1, 0.05);
}

// It would take the GPU from the target, which the simulated devices do not show.
static void a_draft_model_that_does_not_pay_stops_reading_along(void **state) {
    (void)state;
    bench *cluster =
        bench_create((bench_options){.draft_model = true, .max_drafts = 7, .draft_step_us = 500});
    const call *stream = bench_call(cluster, 0, 100, 300);
    while (stream->output[0].count < 100) bench_step(cluster);
    uint32_t draft_steps = 0;
    for (int64_t idle_us = 0; stream->output[0].count < 300; bench_step(cluster)) {
        int64_t before_us = idle_us;
        idle_us = simulated_executor_idle_us(cluster->decoder->draft.executor);
        draft_steps += idle_us != before_us && idle_us > cluster->now_us;
    }
    assert_uint_in_range(draft_steps, 0, 7);  // it tries again now and then
    bench_finish(cluster);
    bench_destroy(cluster);
}

static void a_large_batch_has_no_drafts(void **state) {
    (void)state;
    role_counters counters = generate((bench_options){.predictability = 0.97, .max_drafts = 7}, 128).counters;
    assert_true(counters.drafted_tokens < counters.generated_tokens / 5);
}

// The share of one stream's rounds that were in the device's queue before the one before them had ended.
static double share_launched_ahead(bench_options options) {
    options.max_drafts = 7;
    bench *cluster = bench_create(options);
    const call *stream = bench_call(cluster, 0, 20, 500);
    const step_meter *meter = &cluster->decoder->engine->roles[ROLE_DECODE]->meter;
    uint32_t rounds = 0, ahead = 0;
    while (stream->output[0].count < 500) {
        uint64_t launched = meter->launched;
        bench_step(cluster);
        for (; launched < meter->launched; launched++) {
            bool has_drafts = meter->sizes[launched % STEPS_IN_FLIGHT].tokens > 1;
            rounds += has_drafts;
            ahead += has_drafts && launched > meter->ended;
        }
    }
    bench_finish(cluster);
    assert_exact(cluster, stream);
    const role_counters *counters = bench_counters(cluster, ROLE_DECODE);
    assert_true(counters->accepted_tokens > 250 && counters->drafted_tokens > counters->accepted_tokens);
    bench_destroy(cluster);
    return (double)ahead / rounds;
}

static void rounds_do_not_wait_for_the_host(void **state) {
    (void)state;
    assert_true(share_launched_ahead((bench_options){.predictability = 0.9, .draft_model = true}) > 0.95);
    step_costs fast = {.step_us = 400, .token_us = 2};
    assert_true(share_launched_ahead((bench_options){.predictability = 0.97, .decode_costs = fast}) > 0.95);
}

static void lookup_on_a_slow_device_waits_instead_of_guessing(void **state) {
    (void)state;
    step_costs slow = {.step_us = 20000, .token_us = 2000};
    assert_true(share_launched_ahead((bench_options){.predictability = 0.97, .decode_costs = slow}) < 0.2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(lookup_speeds_up_text_that_repeats),
        cmocka_unit_test(a_draft_model_speeds_up_text_that_it_can_predict),
        cmocka_unit_test(a_draft_model_does_not_delay_the_first_token),
        cmocka_unit_test(drafting_stops_where_drafts_are_wrong),
        cmocka_unit_test(drafting_stops_where_wider_steps_cost_too_much),
        cmocka_unit_test(drafting_stops_where_the_draft_model_is_no_faster),
        cmocka_unit_test(a_draft_model_that_does_not_pay_stops_reading_along),
        cmocka_unit_test(rounds_do_not_wait_for_the_host),
        cmocka_unit_test(lookup_on_a_slow_device_waits_instead_of_guessing),
        cmocka_unit_test(a_large_batch_has_no_drafts),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
