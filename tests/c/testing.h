/* cmocka, after the headers that it needs. */
#ifndef BERTH_TESTS_TESTING_H
#define BERTH_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#undef fail /* base/error.h has its own */

#endif
