# -ffp-contract=off: the compiler may not fuse a multiply and an add, so every build rounds alike.
set(BERTH_FLAGS -std=c11 -D_GNU_SOURCE -ffp-contract=off -fno-math-errno
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wvla -Wformat=2 -Wundef
    -Wstrict-prototypes -Wmissing-prototypes)
if(BERTH_WERROR)
  list(APPEND BERTH_FLAGS -Werror)
endif()
