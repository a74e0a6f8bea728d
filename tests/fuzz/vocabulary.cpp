// Any list of tokens is refused for a reason, or splits any text as a plain search for the longest token
// does.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <set>

#include "halfbyte/world_tokenizer.h"
#include "require.h"

namespace halfbyte::fuzz {
namespace {

std::vector<std::string> make_tokens(FuzzedDataProvider& input) {
  std::vector<std::string> tokens(1);
  for (int byte = 0; byte < 256; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
  for (int count = input.ConsumeIntegralInRange(0, 40); count > 0; --count) {
    const auto earlier = input.ConsumeIntegralInRange<std::size_t>(0, tokens.size() - 1);
    tokens.push_back(tokens[earlier] + input.ConsumeRandomLengthString(8));
    if (input.ConsumeBool()) tokens[earlier].clear();
  }
  return tokens;
}

bool is_valid(std::vector<std::string> tokens) {
  std::erase(tokens, "");
  return std::ranges::count(tokens, 1U, &std::string::size) == 256 &&
         std::set(tokens.begin(), tokens.end()).size() == tokens.size();
}

void check_split(const std::vector<std::string>& tokens, std::string_view text) {
  const WorldTokenizer tokenizer(tokens);
  require(is_valid(tokens), "a wrong vocabulary was accepted");
  const std::vector<std::int32_t> ids = tokenizer.encode(text);
  require(tokenizer.decode(ids) == text, "the text did not come back");
  for (const std::int32_t id : ids) {
    const std::size_t taken = tokens.at(id).size();
    for (const std::string& token : tokens) {
      require(token.size() <= taken || !text.starts_with(token), "a longer token matches");
    }
    text.remove_prefix(taken);
  }
}

}  // namespace
}  // namespace halfbyte::fuzz

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace halfbyte::fuzz;
  FuzzedDataProvider input(data, size);
  const std::vector<std::string> tokens = make_tokens(input);
  try {
    check_split(tokens, input.ConsumeRandomLengthString(32) + tokens.back() + input.ConsumeBytesAsString(8));
  } catch (const halfbyte::ArgumentError& error) {
    require(!is_valid(tokens), error.what());
  }
  return 0;
}
