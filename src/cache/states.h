/* Which state slots a sequence with recurrent layers takes, and where it leaves snapshots.
 *
 * A running sequence has one live slot, which it updates in place. A snapshot is another slot, with
 * the state after the last token of a page. It is published under that page's key, so a prefix is a
 * hit where it has both its KV and a snapshot. The kernels write a snapshot as they pass its
 * position, and read one in place of the live slot, so nothing is copied.
 *
 * A state can't be rolled back, so each drafted row writes its own to a slot that it borrows.
 *
 * One snapshot weighs as much as thousands of tokens of KV, so few pages get one. They are taken
 * only from slots that no other sequence holds, and any choice of them gives the same bits. */
#ifndef BERTH_CACHE_STATES_H
#define BERTH_CACHE_STATES_H

#include "cache/pages.h"

/* So many sequences may run on a pool of `slots`. With the prefix cache, each leaves room for one
 * snapshot: otherwise a full engine would compute every turn of a chat from its start. */
size_t states_seats(size_t slots, bool caches_prefixes);

/* The slots with which so many sequences lack nothing. */
size_t states_wanted(size_t sequences, bool caches_prefixes);

/* A snapshot, for as long as its slot has this serial number; 0 for none. */
typedef struct snapshot_handle {
    uint32_t slot;
    uint64_t serial;
} snapshot_handle;

/* What one sequence has. It is zero while the sequence waits. */
typedef struct sequence_state {
    bool is_live;
    uint32_t live;
    size_t junction;         /* the pages of its prefix that had their KV but no snapshot; or 0 */
    snapshot_handle start;   /* that it found in the prefix cache */
    snapshot_handle rolling; /* its latest, if that is not to last */
    uint32_t drafted[BERTH_MAX_DRAFT_TOKENS]; /* the slots for the state after each drafted row */
    size_t drafted_count;
} sequence_state;

/* Notes that a lookup found the KV of `matched` pages, but could use only `hit` of them. Requests
 * part ways there, as after a system prompt, so the next one should find a snapshot. */
void states_note_lookup(sequence_state *self, size_t prompt_length, size_t matched, size_t hit);

/* Notes that the sequence starts from the snapshot in `slot`. */
void states_note_hit(sequence_state *self, page_pool *pool, uint32_t slot);

/* A boundary between pages that a sequence passes in the coming step. */
typedef struct state_boundary {
    size_t pages, prompt_length; /* the first: before the boundary */
    bool ends_chunk;
    uint32_t source;  /* the snapshot that the chunk starts from, and so holds; or NO_PAGE */
    size_t sequences; /* that run or wait */
} state_boundary;

/* Takes a slot for a snapshot if that boundary is worth one; otherwise NO_PAGE. It may be the
 * chunk's source, which the kernels read before they write. */
uint32_t states_take_snapshot(sequence_state *self, page_pool *pool, state_boundary at);

/* Takes a slot for the state after one more drafted row, unless that would cost the prefix cache
 * too much. The step's drafts have `taken` so far, and so many `sequences` run or wait. */
bool states_take_drafted(sequence_state *self, page_pool *pool, size_t taken, size_t sequences);

/* Makes the state after the first drafted row the live one. */
void states_accept_drafted(sequence_state *self, page_pool *pool);
void states_drop_drafted(sequence_state *self, page_pool *pool);

/* Follows the publishing of the snapshot in `slot`, which comes after so many pages. */
void states_note_published(sequence_state *self, const page_pool *pool, size_t pages,
                           size_t prompt_length, uint32_t slot);

#endif
