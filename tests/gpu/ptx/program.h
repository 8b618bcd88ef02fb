/* A module as the parser leaves it, ready to run. */
#ifndef BERTH_TESTS_GPU_PTX_PROGRAM_H
#define BERTH_TESTS_GPU_PTX_PROGRAM_H

#include "ptx.h"

enum { LANES = 32 };

/* 32 bits for each lane of a warp. A 64-bit register is two planes, the low half first, so that
 * reading it as a narrower type needs no case of its own. A predicate is the lowest bit. */
typedef struct plane {
    _Alignas(64) uint32_t lane[LANES];
} plane;

/* Every operand is a place in one of these arrays of planes. All kernels share one bank, since one
 * runs at a time. Other functions have planes and local memory of their own, so none may recurse.
 */
typedef enum bank { CONSTANTS, KERNEL_REGISTERS, OTHER_REGISTERS, BANK_COUNT } bank;

/* The first planes of OTHER_REGISTERS. */
enum { THREAD_ID, THREAD_COUNT, BLOCK_ID, BLOCK_COUNT, LANE_ID, SINK, SPECIAL_PLANES = SINK + 2 };

typedef struct operand {
    uint32_t plane;
    int32_t offset; /* of an address, from this base */
    uint8_t bank;
    bool is_wide; /* 64 bits, as every constant is */
} operand;

typedef enum space { GENERIC, GLOBAL, SHARED, LOCAL, PARAMETER } space;

/* The driver keeps the first KiB of a block's shared memory for itself. */
enum { SHARED_START = 1024, MOST_SHARED_BYTES = 227 * 1024 };

typedef struct warp warp;
typedef struct instruction instruction;
typedef void executor(warp *self, const instruction *now);

typedef enum gathering {
    EACH_LANE,  /* runs in whichever lanes reach it */
    LIVE_LANES, /* waits for all the warp's lanes that have not exited */
    ALL_LANES   /* waits for all 32, of which none may have exited */
} gathering;

/* A row of an instruction table. `pattern` is matched by fnmatch, with ksh's extensions, against
 * the mnemonic and a word for each operand:
 *
 *   r    a register, a number or a variable's address      a    [an address]
 *   r|r  two results                                       l    a label
 *   v4   {a vector of four}, which counts as four operands */
typedef struct form {
    const char *pattern;
    executor *execute;
    gathering gathers;
} form;

/* Each ends with an empty row. */
extern const form arithmetic_forms[], control_forms[], memory_forms[], shuffle_forms[], mma_forms[],
    wgmma_forms[];

typedef struct value_type {
    uint8_t bits;
    bool is_signed, is_bfloat;
} value_type;

enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

/* What a mnemonic's modifiers say, worked out once for all the instructions that share it. */
typedef struct opcode {
    const form *form;
    space space;         /* the first that it names */
    value_type types[2]; /* likewise */
    uint8_t vector;      /* the N of .vN, or 1 */
    uint8_t relations;   /* for which a comparison is true */
    bool is_coherent;    /* an access that passes by the multiprocessor's own cache */
    char text[];         /* as the pattern sees it */
} opcode;

struct instruction {
    const opcode *opcode;
    const operand *operands;
    uint32_t operand_count;
    uint32_t line;
    uint32_t target; /* of a branch, an instruction; of a call, a call site; of ret, a function */
    space space;     /* of its address. A .param of a function or a call is in LOCAL */
    operand guard;
    bool has_guard, guard_is_negated;
};

typedef struct variable {
    uint32_t offset, bytes;
} variable;

enum { MOST_PARAMETERS = 16, SPARE_OPERANDS = 4 };

/* A kernel's are in its block of arguments. All others are in each thread's local memory. */
typedef struct signature {
    variable result, parameters[MOST_PARAMETERS];
    uint32_t count;
} signature;

struct ptx_function {
    const ptx_module *module;
    char *name;
    bool is_kernel, has_wgmma;
    signature own;
    uint32_t start;
    uint32_t argument_bytes, most_threads; /* of a kernel */
    uint32_t return_plane;                 /* of any other function: where each lane called it */
};

typedef struct call_site {
    char *name;
    uint32_t function;
    signature given;
} call_site;

struct ptx_module {
    uint64_t serial; /* from 1; unlike its address, no later module has it */
    instruction *code;
    operand *operands;
    ptx_function *functions;
    call_site *calls;
    size_t code_count, operand_count, function_count, call_count;
    plane *constants;
    uint32_t planes[BANK_COUNT];
    uint32_t local_bytes; /* of each thread */
    char *globals;        /* the module's own variables */
    uint32_t global_bytes;
    void *opcodes; /* a search tree */
};

/* opcodes.c: the opcode for a mnemonic and its operands' words, or NULL if no form matches. */
const opcode *find_opcode(ptx_module *module, const char *text);
/* Such as "u32" or "bf16x2". It has no bits if the word is not a type. */
value_type type_named(const char *word, size_t length);

/* heap.c: both give zeros, aligned as a plane is, and abort if the host has no memory. */
void *allocate(size_t count, size_t size);
/* Makes room for one more element at the end of `*array`, which starts as NULL, and returns it. */
void *append_element(void *array, size_t *count, size_t size);
#define APPEND(array, count)                                                                       \
    ((__typeof__(array))append_element(&(array), &(count), sizeof *(array)))

#endif
