/* Private to the rewriting of schemas. Its unit is a conjunction: the schemas that one value must
 * fit, gathered through allOf and $ref, and from the branch taken of each anyOf and oneOf. */
#ifndef BERTH_GRAMMAR_SCHEMA_PARTS_H
#define BERTH_GRAMMAR_SCHEMA_PARTS_H

#include "base/buffer.h"
#include "grammar/schema.h"

enum {
    IS_NULL = 1,
    IS_BOOLEAN = 2,
    IS_INTEGER = 4,
    IS_FRACTION = 8,
    IS_STRING = 16,
    IS_ARRAY = 32,
    IS_OBJECT = 64,
    IS_NUMBER = IS_INTEGER | IS_FRACTION,
    IS_ANYTHING = 127
};

enum { TOOK_ANY_OF = 1, TOOK_ONE_OF = 2, MOST_PARTS = 32 };

/* A step is about one comparison, so the limit is a fraction of a second. */
enum { MOST_STEPS = 20000000, MOST_DEPTH = 100 };

typedef struct conjunction {
    json_object *parts[MOST_PARTS];
    uint8_t taken[MOST_PARTS]; /* the part's unions of which a branch is among the parts */
    size_t count;
    bool is_false, has_reference;
} conjunction;

typedef struct rewriter {
    json_reader reader; /* keeps the first failure */
    schema_work *work;
    json_object *root;
    bool old_draft;           /* before 2019-09 */
    bool is_checking;         /* a value, instead of rewriting */
    json_object *definitions; /* the result's $defs */
    json_object *names;       /* in those, by conjunction; false if nothing fits it */
    buffer rivalries;         /* what oneOf leaves to prove at the end */
    size_t depth;
    const char *property; /* the nearest, for messages */

    /* NULL if no value fits, or after a failure. The caller releases the result. */
    json_object *(*rewrite)(struct rewriter *self, const conjunction *all);
} rewriter;

/* json-c's own loop needs statement expressions. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EACH_MEMBER(entry, object)                                                                 \
    for (struct lh_entry *entry = first_member(object); entry; entry = entry->next)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline struct lh_entry *first_member(json_object *object) {
    return json_object_is_type(object, json_type_object) ? json_object_get_object(object)->head
                                                         : NULL;
}

/* ---- schema_parts.c ---- */

/* One with no `rewrite`, `definitions` or `names` yet. */
rewriter rewriter_begin(json_object *schema, schema_work *work, berth_error *error);

/* False once the work is past its limit, or has failed. */
bool rewriter_spend(rewriter *self, size_t steps);

void rewriter_refuse(rewriter *self, const char *keyword, const char *condition);

/* These build the result, and take over `value`. Running out of memory is a failure in `self`. */
json_object *rewriter_new(rewriter *self, const char *key, json_object *value);
void rewriter_put(rewriter *self, json_object *object, const char *key, json_object *value);
void rewriter_append(rewriter *self, json_object *list, json_object *value);

/* `schema` may be NULL, for one that is absent. */
void conjunction_add(rewriter *self, conjunction *all, json_object *schema);

/* Without the parts that have nothing more to say. */
conjunction conjunction_pruned(const conjunction *all);

/* By a schema's `type`. */
unsigned types_allowed(rewriter *self, json_object *schema);

/* The types that a schema has keywords for. */
unsigned types_described(json_object *schema);

/* The first keyword that a schema has for just those `types`, or NULL. */
const char *keyword_for(json_object *schema, unsigned types);

void refuse_unenforced(rewriter *self, json_object *schema, unsigned types);

/* ---- schema_scalars.c ---- */

bool pattern_finds(rewriter *self, const char *pattern, const char *text);

/* True if a schema's own keywords rule the value out. It looks into no object or array. */
bool value_is_ruled_out(rewriter *self, json_object *schema, json_object *value);

json_object *rewrite_number(rewriter *self, const conjunction *all, bool is_whole);
json_object *rewrite_string(rewriter *self, const conjunction *all);

/* ---- schema_containers.c ---- */

typedef struct count_range {
    size_t least, most;
} count_range;

/* Of items or members, by the parts' two keywords. */
count_range range_of(rewriter *self, const conjunction *all, const char *least_key,
                     const char *most_key);

/* These add what `schema` asks of an item, and of a member. */
void conjunction_add_item(rewriter *self, conjunction *all, json_object *schema, size_t index);
void conjunction_add_member(rewriter *self, conjunction *all, json_object *schema,
                            const char *name);

json_object *rewrite_array(rewriter *self, const conjunction *all);
json_object *rewrite_object(rewriter *self, const conjunction *all);

/* ---- schema_one_of.c ---- */

/* Notes that no value of `made` may fit `rival`, another branch of its oneOf. */
void rivalry_add(rewriter *self, json_object *made, json_object *rival);

/* Proves them all, or refuses oneOf. Call it even after a failure, to release them. */
void rivalries_settle(rewriter *self);

#endif
