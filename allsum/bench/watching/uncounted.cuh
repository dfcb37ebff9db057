// The collectives without their counters, to show what those cost.
#pragma once

#define ALLSUM_UNCOUNTED
#include "collectives/algorithms/kernels.cuh"
