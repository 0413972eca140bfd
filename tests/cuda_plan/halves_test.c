#include "tests/support/unit.h"

#include "kernels/cuda/plan/halves.h"

static const gpu_traits H100 = {.hopper = true, .sm_count = 132, .bytes_per_ns = 3352},
                        H200 = {.hopper = true, .sm_count = 132, .bytes_per_ns = 4814};

// Of Llama-3.1-8B in INT4.
static bool is_halved(const gpu_traits *gpu, uint32_t batch, uint32_t context) {
    double kv_bytes = 2080.0 * context * batch / 2;
    halves_load load = {218e6, 116e6, {batch / 2, batch / 2}, {kv_bytes, kv_bytes}};
    return halves_choose(gpu, &load) < HALVES_DIVISIONS;
}

static void a_step_is_halved_where_attention_has_products_to_hide(void **state) {
    (void)state;
    assert_true(is_halved(&H100, 480, 1500));
    assert_true(is_halved(&H100, 256, 2100));
}

static void a_step_stays_whole_where_either_part_is_small(void **state) {
    (void)state;
    assert_false(is_halved(&H100, 128, 1024));
    assert_false(is_halved(&H100, 1024, 192));
    assert_false(is_halved(&H100, 128, 30000));
}

static void faster_memory_needs_more_sms_than_a_side_has(void **state) {
    (void)state;
    assert_false(is_halved(&H200, 256, 1024));
    assert_false(is_halved(&H200, 256, 2100));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_is_halved_where_attention_has_products_to_hide),
        cmocka_unit_test(a_step_stays_whole_where_either_part_is_small),
        cmocka_unit_test(faster_memory_needs_more_sms_than_a_side_has),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
