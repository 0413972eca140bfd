// Lowers what ranks do together.
//
// With experts spread over the ranks, a long step gives each rank an equal run of its tokens to be the home
// of. Three all-to-alls then take the place of the layer's two all-reduces: attention's products go home to
// be added up and routed, the routed tokens go to their experts, and the experts' products come back.
#pragma once

#include "kernels/cuda/host/lowering.h"

status lower_all_reduce(lowering *self, const device_op *operation);
status lower_all_gather(lowering *self, const device_op *operation);

// Whether `router` is an OP_ROUTE that each rank runs for its own tokens alone.
bool routes_at_home(const lowering *self, const device_op *router);
// The part of a pass that this rank is the home of.
lowering home_part(const lowering *self);
// Sends this rank's rows of self->parcels to the others, and takes theirs.
status dispatch_parcels(lowering *self);
