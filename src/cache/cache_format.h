// What a model keeps of each sequence.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "core/arithmetic.h"

namespace halfbyte::cache {

/// Each kind of page has a pool of its own.
enum PageKind : std::uint8_t {
  kWhole,     ///< Keys and values of the layers that see all earlier tokens.
  kWindowed,  ///< Those of the layers with a window. A sequence holds only its last few.
  kState,     ///< The state of the recurrent layers. A sequence has one.
};
inline constexpr std::array kPageKinds{kWhole, kWindowed, kState};

template <class T>
using ByKind = std::array<T, kPageKinds.size()>;

struct CacheFormat {
  ByKind<std::size_t> bytes{};   ///< Of a page, over all layers. 0 for a kind that the model lacks.
  std::int64_t page_tokens = 0;  ///< 0 for a model that has only a state.
  std::int64_t window = 0;       ///< The longest of any layer.

  /// If not 0, a sequence with more tokens than this turns all of its keys by other frequencies.
  std::int64_t short_context = 0;

  bool has(PageKind kind) const { return bytes[kind] > 0; }
  bool is_hybrid() const { return has(kState) && page_tokens > 0; }  ///< Whole pages may hold nothing.
  bool is_long(std::int64_t length) const { return short_context != 0 && length > short_context; }
  std::int64_t pages_for(std::int64_t length) const {
    return page_tokens == 0 ? 0 : ceil_div(length, page_tokens);
  }

  /// The first windowed page that the token at `position` needs.
  std::int64_t first_windowed(std::int64_t position) const {
    return std::max<std::int64_t>(position - window + 1, 0) / page_tokens;
  }

  /// The least that a sequence of this length takes.
  std::size_t bytes_for(std::int64_t length) const {
    return pages_for(length) * bytes[kWhole] + pages_for(std::min(length, window)) * bytes[kWindowed] +
           bytes[kState];
  }
};

}  // namespace halfbyte::cache
