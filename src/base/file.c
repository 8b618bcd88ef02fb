#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/sizes.h"

berth_status path_format(char path[PATH_MAX], berth_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length >= PATH_MAX)
        return fail(error, BERTH_INVALID, "a path is longer than %d bytes: %.200s", PATH_MAX - 1,
                    path);
    return BERTH_OK;
}

berth_status path_join(char path[PATH_MAX], const char *folder, const char *name,
                       berth_error *error) {
    return path_format(path, error, "%s/%s", folder, name);
}

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

size_t byte_order_mark(const char *text) {
    return starts_with(text, "\xef\xbb\xbf") ? 3 : 0;
}

static berth_status measure(int descriptor, const char *path, size_t *size, berth_error *error) {
    struct stat facts;
    if (fstat(descriptor, &facts) != 0)
        return fail_errno(error, "read", path);
    if (!S_ISREG(facts.st_mode))
        return fail(error, BERTH_INVALID, "%s is not a regular file", path);
    *size = (size_t)facts.st_size;
    char start[32] = "";
    TRY(file_read_at(descriptor, path, 0, start, size_min(*size, sizeof start - 1), error));
    if (starts_with(start, "version https://git-lfs"))
        return fail(error, BERTH_INVALID,
                    "%s is a Git LFS pointer, not the file itself; run `git lfs pull`", path);
    return BERTH_OK;
}

berth_status file_open(const char *path, int *descriptor, size_t *size, berth_error *error) {
    /* O_NONBLOCK: opening a named pipe must not wait for a writer. */
    int opened = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (opened < 0) {
        if (errno != ENOENT && errno != ENOTDIR)
            return fail_errno(error, "open", path);
        struct stat link;
        if (lstat(path, &link) == 0)
            return fail(error, BERTH_INVALID, "%s is a link to a file that does not exist", path);
        return fail(error, BERTH_NOT_FOUND, "%s does not exist", path);
    }
    berth_status status = measure(opened, path, size, error);
    if (status == BERTH_OK)
        *descriptor = opened;
    else
        close(opened);
    return status;
}

berth_status path_absolute(char path[PATH_MAX], const char *name, berth_error *error) {
    if (name[0] == '\0')
        return fail(error, BERTH_INVALID, "the folder's name is empty");
    char here[PATH_MAX] = "";
    if (name[0] != '/' && !getcwd(here, sizeof here))
        return fail_errno(error, "find the directory of", name);
    return path_join(path, here, name + (name[0] == '/'), error);
}

berth_status file_read_at(int descriptor, const char *path, size_t offset, void *bytes,
                          size_t count, berth_error *error) {
    for (size_t done = 0; done < count;) {
        ssize_t got = pread(descriptor, (char *)bytes + done, count - done, (off_t)(offset + done));
        if (got < 0 && errno != EINTR)
            return fail_errno(error, "read", path);
        if (got == 0)
            return fail(error, BERTH_IO, "%s became shorter while it was being read", path);
        if (got > 0)
            done += (size_t)got;
    }
    return BERTH_OK;
}

static berth_status read_text(int descriptor, const char *path, size_t size, buffer *text,
                              berth_error *error) {
    if (!buffer_reserve(text, size))
        return fail_memory(error, path);
    TRY(file_read_at(descriptor, path, 0, text->data, size, error));
    text->data[size] = '\0';
    if (starts_with(text->data, "\xff\xfe") || starts_with(text->data, "\xfe\xff"))
        return fail(error, BERTH_INVALID, "%s is UTF-16; save it as UTF-8", path);
    size_t mark = byte_order_mark(text->data);
    text->length = size - mark;
    if (mark)
        memmove(text->data, text->data + mark, text->length + 1);
    return BERTH_OK;
}

berth_status file_read_text(const char *path, size_t limit, buffer *text, berth_error *error) {
    int descriptor = -1;
    size_t size = 0;
    TRY(file_open(path, &descriptor, &size, error));
    berth_status status =
        size > limit
            ? fail(error, BERTH_INVALID, "%s has %zu bytes; the limit is %zu", path, size, limit)
            : read_text(descriptor, path, size, text, error);
    close(descriptor);
    if (status != BERTH_OK)
        buffer_free(text);
    return status;
}
