/* Reading files. Every error names the path. */
#ifndef BERTH_BASE_FILE_H
#define BERTH_BASE_FILE_H

#include <limits.h>

#include "base/buffer.h"
#include "berth.h"

__attribute__((format(printf, 3, 4))) berth_status
path_format(char path[PATH_MAX], berth_error *error, const char *format, ...);
berth_status path_join(char path[PATH_MAX], const char *folder, const char *name,
                       berth_error *error);

/* Keeps `name` meaning the same after a change of directory. Links are left as they are. */
berth_status path_absolute(char path[PATH_MAX], const char *name, berth_error *error);

/* Opens a regular file for reading. BERTH_NOT_FOUND if nothing has that name; a link to nowhere
 * and a Git LFS pointer are BERTH_INVALID, so that they never pass for an absent optional file. */
berth_status file_open(const char *path, int *descriptor, size_t *size, berth_error *error);

/* Reads exactly `count` bytes at `offset`. Threads may share the descriptor. */
berth_status file_read_at(int descriptor, const char *path, size_t offset, void *bytes,
                          size_t count, berth_error *error);

/* The length of the UTF-8 byte-order mark that a string begins with, or 0. */
size_t byte_order_mark(const char *text);

/* Reads a whole text file of at most `limit` bytes into an empty buffer, without its byte-order
 * mark. A failure leaves the buffer empty. */
berth_status file_read_text(const char *path, size_t limit, buffer *text, berth_error *error);

#endif
