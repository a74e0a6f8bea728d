// What the vector layer and all kernels use from outside.
//
// Including vectors.h switches the rest of a file to the instruction set HALFBYTE_ISA, up to
// HALFBYTE_END_SIMD. So a file includes all other headers first. Inline functions and templates that other
// files share are then compiled for the baseline, whichever copy the linker keeps. The kernels themselves
// have internal linkage.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "core/arithmetic.h"
#include "core/floats.h"
#include "device/cpu/threads.h"
#include "halfbyte/gating.h"

#define HALFBYTE_PRAGMA(text) _Pragma(#text)

// Functions between these two are compiled for the given processor features.
#ifdef __clang__
#define HALFBYTE_BEGIN_TARGET(features) \
  HALFBYTE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HALFBYTE_END_TARGET HALFBYTE_PRAGMA(clang attribute pop)
#else
#define HALFBYTE_BEGIN_TARGET(features) \
  HALFBYTE_PRAGMA(GCC push_options) HALFBYTE_PRAGMA(GCC target(features))
#define HALFBYTE_END_TARGET HALFBYTE_PRAGMA(GCC pop_options)
#endif

// An array of vectors stays in registers only if every loop over it is unrolled and every call inlined.
#ifdef HALFBYTE_SANITIZED
#define HALFBYTE_UNROLL  // With a check on each access, unrolled kernels take twice as long to compile.
#else
#define HALFBYTE_UNROLL HALFBYTE_PRAGMA(GCC unroll 32)
#endif
#define HALFBYTE_INLINE [[gnu::always_inline]] inline
