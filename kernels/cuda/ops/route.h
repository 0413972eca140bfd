// Chooses each token's experts from the router's scores, and hands them its input.
#pragma once

#include "kernels/cuda/launch.h"
#include "kernels/cuda/layout.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { ROUTE_MAX_COLUMNS = 16384 };

typedef struct {
    matrix_product scores;  // floats, by the kernel before
    uint32_t experts, active;
    bool normalize;
    const uint32_t *slots;  // [experts], NO_PLACE for one on another rank; NULL if all are here
    uint64_t *totals;       // [experts]: the tokens that each has ever had
} route_choice;

typedef struct {
    const step_data *step;
    uint32_t first_token;      // the step's token that is row 0 of every buffer
    device_residual residual;  // these four as for an input
    matrix_product added;      // what a score kernel left out of the residual, or none
    const float *column_scales;
    float norm_epsilon;
    device_residual settled;  // takes the residual with `added` in it
    device_matrix weights;    // gate and up
    // With few tokens, further CTAs repeat each one's choice, and ask L2 for this many tiles at the start of
    // each row of tiles that its experts have.
    uint32_t prefetch_ctas, prefetch_tiles;
    matrix_input target;

    route_choice choice;
    uint32_t held;  // experts on this rank
    device_routes routes;
    uint8_t *parcels;  // [row][parcel_bytes]
    size_t parcel_bytes;
} route_arguments;

// `rows` is at least the step's number of tokens, and is the length of a split of the product.
status route_launch(const launch_site *site, const route_arguments *arguments, uint32_t rows);

// The same in two halves, which may run on different ranks. Between them a token is a parcel: the lines of
// its input, unswizzled, then a line with its routes.
status route_pack_launch(const launch_site *site, const route_arguments *arguments, uint32_t rows);
status route_unpack_launch(const launch_site *site, const route_arguments *arguments, uint32_t rows);

SHARED_INLINE uint32_t route_parcel_bytes(const device_matrix *weights) {
    return (column_tile_count(weights->columns) * INPUT_BLOCKS(weights->format) + 1) * TILE_COLUMNS;
}

#ifdef __cplusplus
}
#endif
