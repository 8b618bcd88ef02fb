/* Modules and their kernels. From a fatbin the stand-in picks the image that a driver would, and
 * interprets the PTX that the build made it from. */
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/sizes.h"
#include "parts.h"

/* NVIDIA doesn't document these two, but every fatbin that nvcc makes has them. */
typedef struct fatbin_header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t bytes;
} fatbin_header;

typedef struct image_header {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t bytes, unused;
    uint16_t minor, major;
    uint32_t capability;
} image_header;

enum { IMAGE_PTX = 1, IMAGE_MACHINE_CODE = 2 };
static const uint32_t fatbin_magic = 0xba55ed50;

/* Parsed once, and kept as long as the process. */
typedef struct program {
    char stem[32];
    ptx_module *module;
    char *log; /* of ptxas, or NULL */
    struct program *next;
} program;

enum { MOST_KERNELS = 256 };

struct CUmod_st {
    const program *source;
    size_t count;
    struct CUfunc_st functions[MOST_KERNELS];
};

static _Noreturn void report_kernel_fault(const ptx_fault *fault) {
    fprintf(stderr, "A kernel is at fault: %s\n", fault->message);
    abort();
}

static void run_kernel(const ptx_launch *launch) {
    static ptx_device *device;
    device = device ? device : ptx_create_device(find_buffer);
    ptx_fault fault;
    if (!ptx_run(device, launch, &fault))
        report_kernel_fault(&fault);
}

/* Machine code runs on its own generation, from its own chip on; PTX on any later card too. */
static bool suits(const image_header *image) {
    return image->capability <= model->capability &&
           (image->kind == IMAGE_PTX || image->capability / 10 == model->capability / 10);
}

/* Machine code comes before PTX, and then the newest. Its kind is 0 if none suits the card. */
static image_header choose_image(const char *fatbin) {
    fatbin_header whole;
    memcpy(&whole, fatbin, sizeof whole);
    require(whole.magic == fatbin_magic, "a module is a fatbin");
    image_header best = {0}, each;
    for (uint64_t at = 0; at < whole.bytes; at += each.header_bytes + each.bytes) {
        memcpy(&each, fatbin + whole.header_bytes + at, sizeof each);
        if (suits(&each) &&
            (each.kind != best.kind ? each.kind > best.kind : each.capability > best.capability))
            best = each;
    }
    return best;
}

/* With a NUL after it, or NULL if there is no such file. */
static char *read_whole(const char *path) {
    struct stat facts;
    if (stat(path, &facts) != 0)
        return NULL;
    FILE *file = fopen(path, "r");
    char *bytes = calloc((size_t)facts.st_size + 1, 1);
    require(file && bytes && fread(bytes, (size_t)facts.st_size, 1, file), "a file can be read");
    fclose(file);
    return bytes;
}

static char *read_text(const char *stem, const char *ending) {
    const char *folder = getenv("FAKE_KERNELS");
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s%s", folder ? folder : GPU_BUILD, stem, ending);
    return read_whole(path);
}

static const program *program_for(image_header image) {
    static program *programs;
    program wanted = {.next = programs};
    snprintf(wanted.stem, sizeof wanted.stem, image.kind == IMAGE_PTX ? "compute_%u" : "sm_%u",
             image.capability);
    for (const program *each = programs; each; each = each->next)
        if (strcmp(each->stem, wanted.stem) == 0)
            return each;
    char *text = read_text(wanted.stem, ".ptx");
    require(text, "the build has left its PTX beside the fatbin");
    ptx_fault fault;
    wanted.module = ptx_load(text, &fault);
    free(text);
    if (!wanted.module)
        report_kernel_fault(&fault);
    wanted.log = read_text(wanted.stem, ".log");
    programs = malloc(sizeof *programs);
    require(programs, "the host has memory");
    *programs = wanted;
    return programs;
}

CUresult cuModuleLoadData(CUmodule *module, const void *fatbin) {
    ENTER_OR_FAIL(true);
    current_gpu();
    image_header image = choose_image(fatbin);
    if (image.kind == 0)
        return leave(CUDA_ERROR_NO_BINARY_FOR_GPU);
    if (driver_version() / 1000 < CUDA_VERSION / 1000)
        return leave(CUDA_ERROR_INVALID_IMAGE);
    *module = make_object(sizeof **module);
    (*module)->source = program_for(image);
    counts.modules_compiled += image.kind == IMAGE_PTX;
    return leave(CUDA_SUCCESS);
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
    char *fatbin = read_whole(path);
    CUresult result = fatbin ? cuModuleLoadData(module, fatbin) : CUDA_ERROR_FILE_NOT_FOUND;
    free(fatbin);
    return result;
}

CUresult cuModuleUnload(CUmodule module) {
    CUresult fate = enter(false);
    free_object(module);
    return leave(fate);
}

/* As ptxas reported it. For PTX that the driver would have compiled, there is no telling. */
static int registers_of(const program *source, const char *name) {
    char heading[256];
    snprintf(heading, sizeof heading, "entry function '%s'", name);
    const char *at = source->log ? strstr(source->log, heading) : NULL;
    at = at ? strstr(at, "Used ") : NULL;
    return at ? (int)strtol(at + strlen("Used "), NULL, 10) : 0;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER_OR_FAIL(false);
    const ptx_function *kernel = ptx_find_kernel(module->source->module, name);
    if (!kernel)
        return leave(CUDA_ERROR_NOT_FOUND);
    size_t index = 0;
    while (index < module->count && module->functions[index].kernel != kernel)
        index++;
    require(index < MOST_KERNELS, "a module has only so many kernels");
    if (index == module->count)
        module->functions[module->count++] = (struct CUfunc_st){
            kernel,    ptx_argument_bytes(kernel),        run_kernel, current_gpu(),
            48 * 1024, registers_of(module->source, name)};
    *function = &module->functions[index];
    return leave(CUDA_SUCCESS);
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    ENTER_OR_FAIL(false);
    require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES &&
                (size_t)value <= model->shared_kib * KIB,
            "a kernel is allowed no more shared memory than the card has");
    function->shared_bytes = value;
    return leave(CUDA_SUCCESS);
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    ENTER_OR_FAIL(false);
    require(which == CU_FUNC_ATTRIBUTE_NUM_REGS, "the stand-in knows the kernel's attribute");
    *value = function->registers;
    return leave(CUDA_SUCCESS);
}
