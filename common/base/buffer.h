// A growable run of bytes. Zero it to start. After any append, a NUL byte follows the last byte.
#pragma once

#include <stddef.h>

#include "common/base/status.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"  // in UTF-8

typedef struct {
    char *bytes;
    size_t length, capacity;
} buffer;

void buffer_append(buffer *self, const void *bytes, size_t length);
void buffer_append_text(buffer *self, const char *text);
void buffer_format(buffer *self, const char *format, ...) __attribute__((format(printf, 2, 3)));
// Keeps the first `length` bytes, and the allocation.
void buffer_truncate(buffer *self, size_t length);
void buffer_free(buffer *self);

// Appends a text file, less any UTF-8 byte order mark. One over `limit_bytes` or with a NUL is refused.
status buffer_read_text_file(buffer *self, const char *path, size_t limit_bytes);
