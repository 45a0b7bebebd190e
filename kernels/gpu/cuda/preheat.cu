// The GPU kernels. NVRTC compiles them at run time, after a few lines from the host which define TYPES(X) to
// list the tensor types of the model. They use no header of the toolkit.
//
// Each struct of arguments has a twin in src/backend/gpu/compute/kernels.rs. The lines from the host assert
// that the two have the same layout. Activations are rows of f32. Weights are the file's bytes, at a multiple
// of 256 in the card's slab.
#include "attention.cuh"
#include "delta.cuh"
#include "indexer.cuh"
#include "matvec.cuh"
#include "rows.cuh"
#include "streams.cuh"
#include "tiled.cuh"
