// Lowers a program to kernels.
#pragma once

#include "kernels/cuda/host/step_upload.h"
#include "kernels/cuda/host/taps.h"

typedef struct {
    const cudaEvent_t *layer_written;  // recorded as each layer's KV is complete; may be NULL
    taps *taps;                        // may be NULL
    bool rehearsal;                    // only the first layer, and without the other ranks
} forward_options;

// The launches serve any step up to `shape` in size, of its regime.
status forward_launch(const device_model *model, const launch_site *site, const device_pool *pool,
                      const step_shape *shape, const forward_options *options);
