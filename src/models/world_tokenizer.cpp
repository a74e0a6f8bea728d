#include "halfbyte/world_tokenizer.h"

#include <algorithm>
#include <utility>

#include "core/check.h"

namespace halfbyte {

/// Nodes are numbered level by level, so the children of one node lie side by side, in the order of their
/// bytes.
class WorldTokenizer::Trie {
 public:
  struct Match {
    std::int32_t id = 0;
    std::size_t bytes = 0;
  };

  explicit Trie(std::vector<std::string> tokens) : tokens_(std::move(tokens)) {
    std::vector<std::int32_t> ids;
    for (std::int32_t id = 0; id < std::ssize(tokens_); ++id) {
      if (!tokens_[id].empty()) ids.push_back(id);
    }
    std::ranges::stable_sort(ids, {}, [&](std::int32_t id) -> const std::string& { return tokens_[id]; });
    build(ids);
    for (int byte = 0; byte < 256; ++byte) {
      if (longest(std::string(1, static_cast<char>(byte))).bytes == 0) {
        fail("tokens: expected one for each single byte, found none for byte ", byte);
      }
    }
  }

  /// The path to a token may pass nodes that are none, so the last whole one is remembered.
  Match longest(std::string_view text) const {
    Match match;
    std::size_t node = 0;
    for (std::size_t depth = 0; depth < text.size(); ++depth) {
      const auto children = std::string_view(bytes_).substr(nodes_[node].first_child, nodes_[node].children);
      const std::size_t child = children.find(text[depth]);
      if (child == std::string_view::npos) break;
      node = nodes_[node].first_child + child;
      if (nodes_[node].id != kNoToken) match = {nodes_[node].id, depth + 1};
    }
    return match;
  }

  const std::vector<std::string>& tokens() const { return tokens_; }

 private:
  static constexpr std::int32_t kNoToken = -1;

  struct Node {
    std::size_t first_child = 0;
    std::uint32_t children = 0;
    std::int32_t id = kNoToken;
  };

  void build(std::span<const std::int32_t> sorted_ids) {
    struct Subtree {
      std::span<const std::int32_t> ids;  ///< Of the tokens that begin with the node's path.
      std::size_t depth = 0;
    };
    std::vector<Subtree> subtrees{{sorted_ids, 0}};
    bytes_.push_back(0);
    while (nodes_.size() < subtrees.size()) {
      auto [ids, depth] = subtrees[nodes_.size()];
      Node node{.first_child = subtrees.size()};
      for (; !ids.empty() && tokens_[ids.front()].size() == depth; ids = ids.subspan(1)) {
        if (node.id != kNoToken) fail("tokens: expected no two alike, found ", node.id, " and ", ids.front());
        node.id = ids.front();
      }
      for (; !ids.empty(); ++node.children) {
        const char byte = tokens_[ids.front()][depth];
        std::size_t count = 1;
        while (count < ids.size() && tokens_[ids[count]][depth] == byte) ++count;
        subtrees.push_back({ids.first(count), depth + 1});
        bytes_.push_back(byte);
        ids = ids.subspan(count);
      }
      nodes_.push_back(node);
    }
  }

  std::vector<std::string> tokens_;
  std::vector<Node> nodes_;
  std::string bytes_;  ///< The byte that leads to each node.
};

WorldTokenizer::WorldTokenizer(std::vector<std::string> tokens)
    : trie_(std::make_shared<Trie>(std::move(tokens))) {}

std::vector<std::int32_t> WorldTokenizer::encode(std::string_view bytes) const {
  std::vector<std::int32_t> ids;
  while (!bytes.empty()) {
    const Trie::Match match = trie_->longest(bytes);
    ids.push_back(match.id);
    bytes.remove_prefix(match.bytes);
  }
  return ids;
}

std::string WorldTokenizer::decode(std::span<const std::int32_t> ids) const {
  std::string bytes;
  for (const std::int32_t id : ids) {
    if (id < 0) fail("ids: expected token ids of at least 0, found ", id);
    if (id < size()) bytes += trie_->tokens()[id];
  }
  return bytes;
}

std::int64_t WorldTokenizer::size() const { return std::ssize(trie_->tokens()); }

}  // namespace halfbyte
