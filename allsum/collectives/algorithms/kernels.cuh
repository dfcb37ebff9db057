// Every kernel that only communicates. Each algorithm's Python module names the instance that it needs.
#pragma once

#include "collectives/algorithms/compressed.cuh"
#include "collectives/algorithms/container.cuh"
#include "collectives/algorithms/direct.cuh"
#include "collectives/algorithms/exchange.cuh"
#include "collectives/algorithms/islands.cuh"
#include "collectives/algorithms/packet.cuh"
#include "collectives/algorithms/staged.cuh"

#ifndef __CUDACC__
#include "collectives/algorithms/single_copy.cuh"
#endif
