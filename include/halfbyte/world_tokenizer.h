#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "halfbyte/error.h"

namespace halfbyte {

/// The tokenizer of RWKV's World and G1 models: at each position, the longest token that matches. It works
/// on bytes, so text need not be valid UTF-8. Immutable: copies share the vocabulary.
class WorldTokenizer {
 public:
  /// `tokens[id]` holds the bytes of a token. An empty one, such as the end token 0, is never produced.
  /// Each of the 256 bytes must be a token, and no two tokens may be equal.
  explicit WorldTokenizer(std::vector<std::string> tokens);

  std::vector<std::int32_t> encode(std::string_view bytes) const;

  /// The result may end inside a character. Ids from `size()` up pad a model's head, and have no bytes.
  std::string decode(std::span<const std::int32_t> ids) const;

  /// One more than the largest id.
  std::int64_t size() const;

 private:
  class Trie;
  std::shared_ptr<const Trie> trie_;
};

}  // namespace halfbyte
