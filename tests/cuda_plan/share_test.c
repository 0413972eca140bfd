#include "tests/support/unit.h"

#include "kernels/cuda/plan/share.h"

enum { SECOND_US = 1000000, HEAVY_BLOCKS = 100000, FULL_STEP = 4096 };

static void a_role_that_is_alone_has_the_whole_gpu(void **state) {
    (void)state;
    share_policy policy = {};
    assert_int_equal(share_start_decode(&policy, 32, 4000), 0);
    share_end_decode(&policy);
    assert_int_equal(share_start_prefill(&policy, FULL_STEP, (prefill_load){}, SECOND_US), 0);
}

static void streams_that_pause_between_steps_keep_their_share(void **state) {
    (void)state;
    share_policy policy = {};
    share_start_decode(&policy, 32, 4000);
    share_end_decode(&policy);
    assert_int_equal(share_start_prefill(&policy, FULL_STEP, (prefill_load){.streams = 32}, SECOND_US), 2);
}

static void a_few_streams_leave_most_sms_to_prefill_and_get_them_back(void **state) {
    (void)state;
    share_policy policy = {};
    share_start_decode(&policy, 32, 4000);
    assert_int_equal(share_start_prefill(&policy, FULL_STEP, (prefill_load){}, SECOND_US), 2);
    assert_int_equal(share_start_decode(&policy, 32, 4000), 2);
    share_end_prefill(&policy, SECOND_US + 50000);
    assert_int_equal(share_start_decode(&policy, 32, 4000), 0);
    assert_int_equal(share_prefill_sms(132, 2), 96);
}

static void only_a_long_queue_of_prompts_takes_more_from_them(void **state) {
    (void)state;
    share_policy policy = {};
    assert_int_equal(
        share_start_prefill(&policy, FULL_STEP, (prefill_load){.waiting_tokens = 100000}, SECOND_US), 0);
    share_start_decode(&policy, 32, 4000);
    assert_int_equal(
        share_start_prefill(&policy, FULL_STEP, (prefill_load){.waiting_tokens = 4ULL * 8192}, SECOND_US), 2);
    assert_int_equal(
        share_start_prefill(&policy, FULL_STEP, (prefill_load){.waiting_tokens = 100000}, SECOND_US), 1);
    assert_int_equal(share_prefill_sms(132, 1), 104);
}

static void a_short_prompt_leaves_a_few_streams_half_the_sms(void **state) {
    (void)state;
    share_policy policy = {};
    share_start_decode(&policy, 32, 4000);
    assert_int_equal(share_start_prefill(&policy, 1000, (prefill_load){}, SECOND_US), 3);
    assert_int_equal(share_start_decode(&policy, 32, 4000), 3);
    assert_int_equal(share_prefill_sms(132, 3), 64);
}

// The level of the last of twenty prefill steps, each busy for `busy_us` of 100 ms.
static uint32_t level_after(share_policy *policy, int64_t *now_us, int64_t busy_us) {
    uint32_t level = 0;
    for (int i = 0; i < 20; i++, *now_us += SECOND_US / 10) {
        level = share_start_prefill(policy, FULL_STEP, (prefill_load){}, *now_us);
        share_end_prefill(policy, *now_us + busy_us);
    }
    return level;
}

static void prefill_takes_sms_from_a_heavy_batch_only_while_it_is_behind(void **state) {
    (void)state;
    share_policy policy = {};
    int64_t now_us = SECOND_US;
    share_start_decode(&policy, 400, HEAVY_BLOCKS);
    assert_int_equal(level_after(&policy, &now_us, 70000), SHARE_LEVELS - 1);
    assert_int_equal(level_after(&policy, &now_us, 100000), 2);
    assert_int_equal(level_after(&policy, &now_us, 20000), SHARE_LEVELS - 1);
}

static void a_crowd_of_short_sequences_takes_turns(void **state) {
    (void)state;
    share_policy policy = {};
    share_start_decode(&policy, 1000, 24000);
    assert_int_equal(share_start_prefill(&policy, FULL_STEP, (prefill_load){}, SECOND_US), 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_role_that_is_alone_has_the_whole_gpu),
        cmocka_unit_test(streams_that_pause_between_steps_keep_their_share),
        cmocka_unit_test(a_few_streams_leave_most_sms_to_prefill_and_get_them_back),
        cmocka_unit_test(only_a_long_queue_of_prompts_takes_more_from_them),
        cmocka_unit_test(a_short_prompt_leaves_a_few_streams_half_the_sms),
        cmocka_unit_test(prefill_takes_sms_from_a_heavy_batch_only_while_it_is_behind),
        cmocka_unit_test(a_crowd_of_short_sequences_takes_turns),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
