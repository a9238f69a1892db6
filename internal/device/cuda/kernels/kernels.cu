// Plait's device code. The driver compiles what it loads, so a job of one island loads only the first of
// three modules, and only a maskable exchange the last. With no macro this is all, as the fake driver takes it.
#include "intrinsics.cuh"

// A module shares the functions of those before it, and not their kernels.
#define PLAIT_NO_KERNEL(threads, name, Args) [[maybe_unused]] static PLAIT_INLINE void name(const Args &args)

#pragma push_macro("PLAIT_KERNEL_OF")
#if defined(PLAIT_SPAN_MODULE) || defined(PLAIT_MASK_MODULE)
#undef PLAIT_KERNEL_OF
#define PLAIT_KERNEL_OF PLAIT_NO_KERNEL
#endif
#include "collective.cuh"
#include "combine.cuh"
#include "dispatch.cuh"
#include "fixed_combine.cuh"
#include "fixed_dispatch.cuh"
#include "overlap.cuh"
#include "route.cuh"
#include "signal.cuh"
#include "small_collective.cuh"

#include "count.cuh"
#ifdef PLAIT_MASK_MODULE
#include "span_lane.cuh"
#endif
#pragma pop_macro("PLAIT_KERNEL_OF")

#if !defined(PLAIT_ISLAND_MODULE) && !defined(PLAIT_MASK_MODULE)
#include "fold.cuh"
#include "relay.cuh"
#include "script.cuh"
#include "span_lane.cuh"
#include "span_route.cuh"
#endif

#if !defined(PLAIT_ISLAND_MODULE) && !defined(PLAIT_SPAN_MODULE)
#include "masked_lane.cuh"
#endif
