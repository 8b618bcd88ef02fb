#include "testing.h"

#include <math.h>
#include <pthread.h>

#include "backend/backend.h"
#include "executor/follower.h"
#include "executor/invitation.h"
#include "executor/thread_transport.h"

static void *follow(void *link) {
    return follower_run(link, NULL) == BERTH_OK ? link : NULL;
}

/* A rank on a processor whose default is another set than any that is asked about. */
static void *dissent(void *link) {
    invitation poll;
    uint8_t no = 0;
    berth_status status =
        link_exchange(link, NULL, 0, &(berth_transfer){0, &poll, sizeof poll}, 1, NULL);
    if (status == BERTH_OK)
        status = link_exchange(link, &(berth_transfer){0, &no, 1}, 1, NULL, 0, NULL);
    return status == BERTH_OK ? follow(link) : NULL;
}

static bool poll_finds_agreement(const char *kernels, size_t dissenter) {
    enum { RANKS = 3 };
    thread_transport *transport = thread_transport_create(RANKS, false);
    assert_non_null(transport);
    rank_link links[RANKS];
    pthread_t threads[RANKS];
    for (size_t rank = 0; rank < RANKS; rank++) {
        links[rank] =
            (rank_link){.table = *thread_transport_table(transport, rank), .seconds = INFINITY};
        if (rank > 0)
            assert_int_equal(pthread_create(&threads[rank], NULL,
                                            rank == dissenter ? dissent : follow, &links[rank]),
                             0);
    }
    bool all_agree = false;
    assert_int_equal(invitation_poll(links, kernels, &all_agree, NULL), BERTH_OK);
    /* The others must still be waiting for an invitation. */
    berth_transfer room[RANKS];
    assert_int_equal(invitation_send(&(invitation){.dismissed = true}, links, room, NULL),
                     BERTH_OK);
    for (size_t rank = 1; rank < RANKS; rank++) {
        void *ended_well = NULL;
        pthread_join(threads[rank], &ended_well);
        assert_non_null(ended_well);
    }
    thread_transport_destroy(transport);
    return all_agree;
}

static void a_set_is_agreed_only_if_it_is_the_default_of_every_rank(void **state) {
    (void)state;
    backend own;
    assert_int_equal(cpu_backend(NULL, &own, NULL), BERTH_OK);
    assert_true(poll_finds_agreement(own.kernels, 0));
    assert_false(poll_finds_agreement("abacus", 0));
    assert_false(poll_finds_agreement(own.kernels, 1));
    assert_false(poll_finds_agreement(own.kernels, 2));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_set_is_agreed_only_if_it_is_the_default_of_every_rank)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
