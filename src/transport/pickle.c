#include "transport/pickle.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/sizes.h"

/* As Python's pickletools names them. */
enum {
    MARK = '(',
    STOP = '.',
    NONE = 'N',
    BININT = 'J',
    BININT1 = 'K',
    BININT2 = 'M',
    BINFLOAT = 'G',
    BINUNICODE = 'X',
    BINBYTES = 'B',
    SHORT_BINBYTES = 'C',
    EMPTY_TUPLE = ')',
    EMPTY_LIST = ']',
    EMPTY_DICT = '}',
    TUPLE = 't',
    APPEND = 'a',
    APPENDS = 'e',
    SETITEM = 's',
    SETITEMS = 'u',
    BINGET = 'h',
    LONG_BINGET = 'j',
    BINPUT = 'q',
    LONG_BINPUT = 'r',
    GLOBAL = 'c',
    REDUCE = 'R',
    BUILD = 'b',
    PROTO = 0x80,
    NEWOBJ = 0x81,
    TUPLE1 = 0x85,
    TUPLE2 = 0x86,
    TUPLE3 = 0x87,
    NEWTRUE = 0x88,
    NEWFALSE = 0x89,
    LONG1 = 0x8a,
    SHORT_BINUNICODE = 0x8c,
    STACK_GLOBAL = 0x93,
    MEMOIZE = 0x94,
    FRAME = 0x95
};

enum { MOST_SEARCHED_KEYS = 64 };

typedef struct value_list {
    pickle_value **items;
    size_t count, capacity;
} value_list;

/* The first failure is kept in `status`. Later steps do nothing harmful, and give NULL or 0. */
typedef struct unpickler {
    pickle *result;
    const char *start, *at, *end;
    value_list stack, memo;
    size_t marks[PICKLE_MAX_DEPTH], mark_count, pushes;
    berth_status status;
    berth_error *error;
} unpickler;

static void refuse(unpickler *self, const char *problem) {
    if (self->status == BERTH_OK)
        self->status = fail(self->error, BERTH_INVALID, "the pickle %s, at byte %zu", problem,
                            (size_t)(self->at - self->start));
}

static void run_out(unpickler *self) {
    if (self->status == BERTH_OK)
        self->status = fail_memory(self->error, "a pickle");
}

static void append(unpickler *self, value_list *list, pickle_value *value) {
    if (list->count == list->capacity) {
        size_t capacity = size_max(2 * list->count, 2);
        void *grown = realloc((void *)list->items, capacity * sizeof(pickle_value *));
        if (!grown) {
            run_out(self);
            return;
        }
        *list = (value_list){(pickle_value **)grown, list->count, capacity};
    }
    list->items[list->count++] = value;
}

/* ---- The input ----------------------------------------------------------------------------- */

static const char *take(unpickler *self, uint64_t bytes) {
    if (bytes > (size_t)(self->end - self->at)) {
        refuse(self, "is cut short");
        return NULL;
    }
    self->at += bytes;
    return self->at - bytes;
}

static uint64_t take_unsigned(unpickler *self, size_t bytes) {
    const char *digits = take(self, bytes);
    uint64_t number = 0;
    for (size_t i = 0; digits && i < bytes; i++)
        number |= (uint64_t)(uint8_t)digits[i] << 8 * i;
    return number;
}

static int64_t take_signed(unpickler *self, size_t bytes) {
    if (bytes > sizeof(int64_t))
        refuse(self, "has an integer of more than 64 bits");
    if (bytes == 0 || bytes > sizeof(int64_t))
        return 0;
    uint64_t sign = (uint64_t)1 << (8 * bytes - 1);
    return (int64_t)((take_unsigned(self, bytes) ^ sign) - sign);
}

/* ---- The stack ----------------------------------------------------------------------------- */

static void push(unpickler *self, pickle_value *value) {
    if (++self->pushes > PICKLE_MAX_VALUES)
        refuse(self, "has too many values");
    if (self->status == BERTH_OK)
        append(self, &self->stack, value);
}

static pickle_value *make(unpickler *self, pickle_value wanted) {
    pickle_value *made = malloc(sizeof *made);
    if (!made) {
        run_out(self);
        return NULL;
    }
    *made = wanted;
    made->earlier = self->result->latest;
    return self->result->latest = made;
}

static void push_integer(unpickler *self, int64_t integer) {
    push(self, make(self, (pickle_value){PICKLE_INTEGER, .integer = integer}));
}

static void push_string(unpickler *self, pickle_kind kind, uint64_t length) {
    const char *bytes = take(self, length);
    push(self, make(self, (pickle_value){kind, .count = length, .bytes = bytes}));
}

static void push_line(unpickler *self) {
    const char *end = memchr(self->at, '\n', (size_t)(self->end - self->at));
    push_string(self, PICKLE_TEXT, end ? (uint64_t)(end - self->at) : UINT64_MAX);
    take(self, 1);
}

/* Whether so many values lie above the latest mark. */
static bool has(unpickler *self, size_t count) {
    size_t floor = self->mark_count > 0 ? self->marks[self->mark_count - 1] : 0;
    if (self->stack.count - floor < count)
        refuse(self, "uses a value that it has not given");
    return self->status == BERTH_OK;
}

/* Removes the latest mark, and gives the number of values above it. */
static size_t pop_mark(unpickler *self) {
    if (self->mark_count == 0) {
        refuse(self, "uses a mark that it has not set");
        return 0;
    }
    return self->stack.count - self->marks[--self->mark_count];
}

/* Moves the top `count` values into `container`. */
static void move_into(unpickler *self, pickle_value *container, size_t count) {
    value_list held = {container->items, container->count, container->capacity};
    self->stack.count -= count;
    for (size_t i = 0; i < count && self->status == BERTH_OK; i++) {
        pickle_value *item = self->stack.items[self->stack.count + i];
        if (item->depth >= PICKLE_MAX_DEPTH)
            refuse(self, "is nested too deeply");
        if (item->depth >= container->depth)
            container->depth = item->depth + 1;
        append(self, &held, item);
    }
    container->items = held.items;
    container->count = held.count;
    container->capacity = held.capacity;
}

/* Replaces the top `count` values by one that holds them. */
static void gather(unpickler *self, pickle_kind kind, size_t count) {
    pickle_value *made = has(self, count) ? make(self, (pickle_value){.kind = kind}) : NULL;
    if (!made)
        return;
    move_into(self, made, count);
    bool is_named = pickle_is(pickle_item(made, 0), PICKLE_TEXT) &&
                    pickle_is(pickle_item(made, 1), PICKLE_TEXT);
    if (kind == PICKLE_NAME && !is_named)
        refuse(self, "has a name that is not text");
    push(self, made);
}

/* Adds the top `count` values to the one beneath them. */
static void extend(unpickler *self, pickle_kind kind, size_t count) {
    if (!has(self, count + 1))
        return;
    pickle_value *container = self->stack.items[self->stack.count - count - 1];
    if (container->kind != kind || (kind == PICKLE_DICT && count % 2 != 0))
        refuse(self, "adds to a value that can't take it");
    else
        move_into(self, container, count);
}

/* Python numbers the entries of its memo in order. */
static void remember(unpickler *self, uint64_t index) {
    if (index != self->memo.count)
        refuse(self, "fills its memo out of order");
    if (index >= PICKLE_MAX_MEMO)
        refuse(self, "has too large a memo");
    if (has(self, 1))
        append(self, &self->memo, self->stack.items[self->stack.count - 1]);
}

static void recall(unpickler *self, uint64_t index) {
    if (self->memo.items && index < self->memo.count)
        push(self, self->memo.items[index]);
    else
        refuse(self, "uses a value that is not in its memo");
}

/* ---- Opcodes ------------------------------------------------------------------------------- */

static bool read_scalar(unpickler *self, unsigned opcode) {
    switch (opcode) {
    case NONE:
        push(self, make(self, (pickle_value){.kind = PICKLE_NONE}));
        return true;
    case NEWTRUE:
    case NEWFALSE:
        push_integer(self, opcode == NEWTRUE);
        return true;
    case BININT1:
    case BININT2:
        push_integer(self, (int64_t)take_unsigned(self, opcode == BININT1 ? 1 : 2));
        return true;
    case BININT:
    case LONG1:
        push_integer(self, take_signed(self, opcode == BININT ? 4 : take_unsigned(self, 1)));
        return true;
    case BINFLOAT:
        take(self, sizeof(double));
        push(self, make(self, (pickle_value){.kind = PICKLE_REAL}));
        return true;
    case SHORT_BINUNICODE:
    case BINUNICODE:
        push_string(self, PICKLE_TEXT, take_unsigned(self, opcode == BINUNICODE ? 4 : 1));
        return true;
    case SHORT_BINBYTES:
    case BINBYTES:
        push_string(self, PICKLE_BYTES, take_unsigned(self, opcode == BINBYTES ? 4 : 1));
        return true;
    default:
        return false;
    }
}

static bool read_container(unpickler *self, unsigned opcode) {
    switch (opcode) {
    case EMPTY_TUPLE:
    case TUPLE:
        gather(self, PICKLE_TUPLE, opcode == TUPLE ? pop_mark(self) : 0);
        return true;
    case TUPLE1:
    case TUPLE2:
    case TUPLE3:
        gather(self, PICKLE_TUPLE, opcode - TUPLE1 + 1);
        return true;
    case EMPTY_LIST:
    case EMPTY_DICT:
        gather(self, opcode == EMPTY_LIST ? PICKLE_LIST : PICKLE_DICT, 0);
        return true;
    case APPEND:
    case APPENDS:
        extend(self, PICKLE_LIST, opcode == APPEND ? 1 : pop_mark(self));
        return true;
    case SETITEM:
    case SETITEMS:
        extend(self, PICKLE_DICT, opcode == SETITEM ? 2 : pop_mark(self));
        return true;
    case GLOBAL:
        push_line(self);
        push_line(self);
        gather(self, PICKLE_NAME, 2);
        return true;
    case STACK_GLOBAL:
        gather(self, PICKLE_NAME, 2);
        return true;
    case REDUCE:
    case NEWOBJ:
        gather(self, PICKLE_CALL, 2);
        return true;
    case BUILD:
        extend(self, PICKLE_CALL, 1);
        return true;
    default:
        return false;
    }
}

static bool read_bookkeeping(unpickler *self, unsigned opcode) {
    switch (opcode) {
    case PROTO:
    case FRAME: /* only a hint for reading ahead */
        take(self, opcode == FRAME ? 8 : 1);
        return true;
    case MARK:
        if (self->mark_count == PICKLE_MAX_DEPTH)
            refuse(self, "is nested too deeply");
        else
            self->marks[self->mark_count++] = self->stack.count;
        return true;
    case MEMOIZE:
        remember(self, self->memo.count);
        return true;
    case BINPUT:
    case LONG_BINPUT:
        remember(self, take_unsigned(self, opcode == BINPUT ? 1 : 4));
        return true;
    case BINGET:
    case LONG_BINGET:
        recall(self, take_unsigned(self, opcode == BINGET ? 1 : 4));
        return true;
    default:
        return false;
    }
}

berth_status pickle_read(pickle *self, const void *data, size_t bytes, berth_error *error) {
    *self = (pickle){0};
    if (bytes > PICKLE_MAX_BYTES)
        return fail(error, BERTH_INVALID, "a pickle has %zu bytes, but may have at most %d", bytes,
                    PICKLE_MAX_BYTES);
    if (bytes == 0)
        return fail(error, BERTH_INVALID, "a pickle is empty");
    unpickler reader = {self, data, data, (const char *)data + bytes, .error = error};
    for (;;) {
        unsigned opcode = (unsigned)take_unsigned(&reader, 1);
        if (reader.status != BERTH_OK || opcode == STOP)
            break;
        if (!read_scalar(&reader, opcode) && !read_container(&reader, opcode) &&
            !read_bookkeeping(&reader, opcode))
            refuse(&reader, "has an opcode that a description of tensors does not need");
    }
    if (reader.stack.count != 1 || reader.mark_count > 0 || reader.at != reader.end)
        refuse(&reader, "does not end with its one value");
    else if (reader.status == BERTH_OK)
        self->root = reader.stack.items[0];
    free((void *)reader.stack.items);
    free((void *)reader.memo.items);
    return reader.status;
}

void pickle_free(pickle *self) {
    for (pickle_value *value = self->latest, *earlier; value; value = earlier) {
        earlier = value->earlier;
        if (value->kind >= PICKLE_TUPLE)
            free((void *)value->items);
        free(value);
    }
    *self = (pickle){0};
}

/* ---- Getters ------------------------------------------------------------------------------- */

const pickle_value *pickle_item(const pickle_value *value, size_t index) {
    return value && value->kind >= PICKLE_TUPLE && index < value->count ? value->items[index]
                                                                        : NULL;
}

bool pickle_is_text(const pickle_value *value, const char *text) {
    return pickle_is(value, PICKLE_TEXT) && value->count == strlen(text) &&
           memcmp(value->bytes, text, value->count) == 0;
}

bool pickle_calls(const pickle_value *value, const char *name) {
    const pickle_value *called = pickle_item(value, 0);
    return pickle_is(value, PICKLE_CALL) && pickle_is(called, PICKLE_NAME) &&
           pickle_is_text(pickle_item(called, 1), name);
}

const pickle_value *pickle_member(const pickle_value *value, const char *key) {
    const pickle_value *dict = pickle_is(value, PICKLE_CALL) ? pickle_item(value, 2) : value;
    if (!pickle_is(dict, PICKLE_DICT) || dict->count / 2 > MOST_SEARCHED_KEYS)
        return NULL;
    for (size_t i = 0; i < dict->count; i += 2)
        if (pickle_is_text(dict->items[i], key))
            return pickle_item(dict, i + 1);
    return NULL;
}

bool pickle_size(const pickle_value *value, size_t *size) {
    if (!pickle_is(value, PICKLE_INTEGER) || value->integer < 0)
        return false;
    *size = (size_t)value->integer;
    return true;
}
