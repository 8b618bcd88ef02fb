#include "text/tokenizer/bpe.h"

#include "base/error.h"
#include "base/sizes.h"

enum { NOWHERE = -1, NO_RANK = -1 };

/* A token in a doubly linked list. Merging keeps the left one, so places never move. */
typedef struct symbol {
    int32_t token;
    int32_t previous, next;
    int32_t rank, merged; /* of the pair that it now forms with `next` */
} symbol;

typedef struct merger {
    const bpe_model *model;
    symbol *symbols;
    int32_t count;
    uint64_t *queue; /* a min-heap of rank << 32 | place */
    size_t queued;
} merger;

static void queue_push(merger *self, uint64_t entry) {
    size_t at = self->queued++;
    for (; at > 0 && self->queue[(at - 1) / 2] > entry; at = (at - 1) / 2)
        self->queue[at] = self->queue[(at - 1) / 2];
    self->queue[at] = entry;
}

static uint64_t queue_pop(merger *self) {
    uint64_t top = self->queue[0], last = self->queue[--self->queued];
    size_t at = 0;
    for (size_t child = 1; child < self->queued; at = child, child = 2 * at + 1) {
        child += child + 1 < self->queued && self->queue[child + 1] < self->queue[child];
        if (last <= self->queue[child])
            break;
        self->queue[at] = self->queue[child];
    }
    self->queue[at] = last;
    return top;
}

static void add_symbol(merger *self, int32_t token) {
    int32_t place = self->count++;
    self->symbols[place] = (symbol){.token = token, .previous = place - 1, .next = NOWHERE};
    if (place > 0)
        self->symbols[place - 1].next = place;
}

static bool add_as_bytes(merger *self, span character) {
    const int32_t *byte_tokens = self->model->byte_tokens;
    for (size_t i = 0; i < character.length; i++)
        if (byte_tokens[(uint8_t)character.data[i]] == NO_TOKEN)
            return false;
    for (size_t i = 0; i < character.length; i++)
        add_symbol(self, byte_tokens[(uint8_t)character.data[i]]);
    return true;
}

/* As in the tokenizers library, an unknown character is dropped if there is no unk_token, and an
 * unknown token waits for the next known character, so byte tokens can overtake it. */
static berth_status add_characters(merger *self, span piece, berth_error *error) {
    const bpe_model *model = self->model;
    bool unknown_waits = false;
    for (size_t at = 0; at < piece.length;) {
        size_t start = at;
        int32_t code = unicode_next(piece, &at);
        span character = span_cut(piece, start, at);
        int32_t token = code < BPE_DIRECT_CHARACTERS ? model->character_tokens[code]
                                                     : bpe_find_token(model, character);
        if (token != NO_TOKEN) {
            if (unknown_waits)
                add_symbol(self, model->unknown_token);
            unknown_waits = false;
            add_symbol(self, token);
        } else if (!add_as_bytes(self, character) && model->names_unknown) {
            if (model->unknown_token == NO_TOKEN)
                return fail(error, BERTH_INVALID,
                            "tokenizer.json has no token for U+%04X, and its model.unk_token is "
                            "not in model.vocab",
                            (unsigned)code);
            if (unknown_waits && !model->fuse_unknown)
                add_symbol(self, model->unknown_token);
            unknown_waits = true;
        }
    }
    if (unknown_waits)
        add_symbol(self, model->unknown_token);
    return BERTH_OK;
}

static void consider_pair(merger *self, int32_t place) {
    symbol *left = &self->symbols[place];
    left->rank = NO_RANK;
    if (left->next == NOWHERE)
        return;
    const bpe_merge *merge =
        bpe_merge_slot(self->model, left->token, self->symbols[left->next].token);
    if (merge->left == NO_TOKEN)
        return;
    left->rank = merge->rank;
    left->merged = merge->merged;
    queue_push(self, (uint64_t)merge->rank << 32 | (uint32_t)place);
}

static void merge_all(merger *self) {
    for (int32_t place = 0; place < self->count; place++)
        consider_pair(self, place);
    while (self->queued > 0) {
        uint64_t entry = queue_pop(self);
        int32_t place = (int32_t)(entry & UINT32_MAX);
        symbol *left = &self->symbols[place];
        if (left->rank != (int32_t)(entry >> 32))
            continue; /* an earlier merge took one of the two */
        symbol *right = &self->symbols[left->next];
        right->rank = NO_RANK;
        left->token = left->merged;
        left->next = right->next;
        if (left->next != NOWHERE)
            self->symbols[left->next].previous = place;
        consider_pair(self, place);
        if (left->previous != NOWHERE)
            consider_pair(self, left->previous);
    }
}

berth_status bpe_encode(const bpe_model *self, span piece, bpe_scratch *scratch, buffer *ids,
                        berth_error *error) {
    int32_t whole = self->ignore_merges ? bpe_find_token(self, piece) : NO_TOKEN;
    if (whole != NO_TOKEN) {
        buffer_append(ids, &whole, sizeof whole);
        return BERTH_OK;
    }
    /* A byte gives at most one symbol. The queue starts with fewer entries than symbols, and each
     * merge takes one out and puts at most two in. */
    if (!buffer_reserve(&scratch->symbols, size_multiply(piece.length, sizeof(symbol))) ||
        !buffer_reserve(&scratch->queue, size_multiply(piece.length, 2 * sizeof(uint64_t))))
        return fail_memory(error, "merging tokens");
    merger state = {.model = self,
                    .symbols = (symbol *)scratch->symbols.data,
                    .queue = (uint64_t *)scratch->queue.data};
    TRY(add_characters(&state, piece, error));
    merge_all(&state);
    for (int32_t at = state.count > 0 ? 0 : NOWHERE; at != NOWHERE; at = state.symbols[at].next)
        buffer_append(ids, &state.symbols[at].token, sizeof(int32_t));
    return BERTH_OK;
}

void bpe_scratch_free(bpe_scratch *scratch) {
    buffer_free(&scratch->symbols);
    buffer_free(&scratch->queue);
}
