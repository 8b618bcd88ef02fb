/* Reads a Python pickle as data. Nothing in it is imported or called: a class or a function is only
 * its name, and a call is a value that holds the name, the arguments and the state.
 *
 * Values may be shared, and may even hold themselves. So walk them to a fixed depth, and count what
 * you visit. Every getter takes NULL, and any kind of value. */
#ifndef BERTH_TRANSPORT_PICKLE_H
#define BERTH_TRANSPORT_PICKLE_H

#include "berth.h"

enum {
    PICKLE_MAX_BYTES = 64 << 20,
    PICKLE_MAX_VALUES = 4 << 20, /* counting each use of one */
    PICKLE_MAX_MEMO = 2 << 20,
    PICKLE_MAX_DEPTH = 32
};

typedef enum pickle_kind {
    PICKLE_NONE,
    PICKLE_INTEGER, /* or a bool */
    PICKLE_REAL,    /* whose value is not kept */
    PICKLE_TEXT,
    PICKLE_BYTES,
    PICKLE_TUPLE, /* from here on, they have items */
    PICKLE_LIST,
    PICKLE_DICT, /* key, value, key, value... */
    PICKLE_NAME, /* two texts: the module, and the name in it */
    PICKLE_CALL  /* what is called, a tuple of arguments, and any state */
} pickle_kind;

typedef struct pickle_value pickle_value;

struct pickle_value {
    pickle_kind kind;
    unsigned depth;
    size_t count, capacity; /* of its bytes or items */
    union {
        int64_t integer;
        const char *bytes; /* in the pickle itself, with no NUL after them */
        pickle_value **items;
    };
    pickle_value *earlier; /* in the list of all values */
};

typedef struct pickle {
    const pickle_value *root;
    pickle_value *latest;
} pickle;

/* Takes protocols 2 to 5. The values point into `data`. Free the pickle even if this fails. */
berth_status pickle_read(pickle *self, const void *data, size_t bytes, berth_error *error);
void pickle_free(pickle *self);

static inline bool pickle_is(const pickle_value *value, pickle_kind kind) {
    return value && value->kind == kind;
}

static inline bool pickle_is_sequence(const pickle_value *value) {
    return pickle_is(value, PICKLE_TUPLE) || pickle_is(value, PICKLE_LIST);
}

/* NULL if there is no such item. */
const pickle_value *pickle_item(const pickle_value *value, size_t index);

bool pickle_is_text(const pickle_value *value, const char *text);

/* Whether it is a call of something with this name, in whatever module. */
bool pickle_calls(const pickle_value *value, const char *name);

/* A member of a dict of a few keys, or an attribute of an object; otherwise NULL. */
const pickle_value *pickle_member(const pickle_value *value, const char *key);

/* True for an integer that is not negative. */
bool pickle_size(const pickle_value *value, size_t *size);

#endif
