#include "testing.h"

#include "backend/cpu/softmax.h"
#include "base/arithmetic.h"
#include "base/random.h"

/* Rounds to `digits` bits, with no step finer than 2^`finest`, by the C library's own rounding. */
static double round_to(double value, int digits, int finest, double largest) {
    int exponent;
    frexp(value, &exponent);
    int step = exponent - digits > finest ? exponent - digits : finest;
    double rounded = ldexp(nearbyint(ldexp(value, -step)), step);
    return fabs(rounded) > largest ? copysign(INFINITY, value) : rounded;
}

static void check_narrowing(float value) {
    float half = float16_widen(float16_narrow(value));
    float brain = bfloat16_widen(bfloat16_narrow(value));
    if (isnan(value)) {
        assert_true(isnan(half) && isnan(brain));
        return;
    }
    assert_int_equal(float_bits(half), float_bits((float)round_to(value, 11, -24, 65504)));
    assert_int_equal(float_bits(brain), float_bits((float)round_to(value, 8, -133, 0x1.fep127)));
}

static void narrowing_rounds_to_nearest_even(void **state) {
    (void)state;
    /* Every tie of both formats, and its neighbours. */
    for (uint32_t high = 0; high < 1U << 20; high++)
        for (uint32_t near = 0; near < 3; near++)
            check_narrowing(float_from_bits((high << 12) + near - 1));
}

static void every_float16_widens_to_its_value(void **state) {
    (void)state;
    for (uint32_t half = 0; half < 0x7c00; half++) {
        int exponent = (int)(half >> 10);
        double value = exponent ? ldexp(1024 + (half & 1023), exponent - 25) : ldexp(half, -24);
        assert_true(float16_widen((uint16_t)half) == value);
        assert_true(float16_widen((uint16_t)(half | 0x8000)) == -value);
    }
    assert_true(float16_widen(0x7c00) == INFINITY);
    assert_true(isnan(float16_widen(0x7c01)));
}

static void the_exponential_is_within_two_ulp(void **state) {
    (void)state;
    for (uint64_t i = 0; i < 1000000; i++) {
        float x = (float)(random_fraction(random_at(3, i)) * 175 - 87);
        float exact = (float)exp((double)x);
        assert_in_range(float_bits(exponential(x)), float_bits(exact) - 2, float_bits(exact) + 2);
        if (x <= 0)
            assert_in_range(float_bits(softmax_weight(x)), float_bits(exact) - 2,
                            float_bits(exact) + 2);
    }
    assert_true(softmax_weight(0) == 1 && isnan(softmax_weight(NAN)));
    assert_true(softmax_weight(-88) == 0 && softmax_weight(-INFINITY) == 0);
    assert_true(exponential(0) == 1);
    assert_true(exponential(-88) == 0 && exponential(-INFINITY) == 0);
    assert_true(isfinite(exponential(INFINITY)));
    assert_true(isnan(exponential(NAN)));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(narrowing_rounds_to_nearest_even),
        cmocka_unit_test(every_float16_widens_to_its_value),
        cmocka_unit_test(the_exponential_is_within_two_ulp),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
