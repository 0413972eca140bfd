// The shape of a launch.
#pragma once

#include <stdint.h>
#include <vector_types.h>

// More rows than are resident at once. A row-wise kernel then has only as many CTAs as are, and each takes
// rows in turn, which spares it most of its set-up and lets it fetch the next row early.
constexpr uint32_t MANY_ROWS = 513;

struct Grid {
    dim3 ctas;
    uint32_t threads;
    uint32_t shared_bytes = 0;
    uint32_t cluster = 1;
};
