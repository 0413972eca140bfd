// Files and folders. Links are followed.
#pragma once

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

#include "common/base/status.h"

// A path by value, so that building one needs no cleanup.
typedef struct {
    char text[PATH_MAX + 1];
} file_path;

// A path that does not fit is cut to a length that every system call refuses.
file_path path_format(const char *format, ...) __attribute__((format(printf, 1, 2)));

bool file_exists(const char *path);  // and is a regular file
bool folder_exists(const char *path);

// Creates the folders that lead to `path`.
status file_create_parents(const char *path);
// Writes a whole file and its parents. Readers see the old content or the new, never a part.
status file_replace(const char *path, const void *bytes, size_t length);
// Fails as file_replace() would, before long work is spent on the content. It creates the parents.
status file_check_replaceable(const char *path);

typedef struct {
    const uint8_t *bytes;  // NULL if the file is empty
    size_t length;
} file_mapping;

// Maps a file read-only.
status file_map(const char *path, file_mapping *out);
void file_unmap(file_mapping *self);
