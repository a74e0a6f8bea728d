#include "core/free_memory.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string_view>

namespace halfbyte {
namespace {

constexpr std::size_t kUnlimited = std::numeric_limits<std::size_t>::max();

/// What one version of control groups calls things.
struct Hierarchy {
  std::string_view controller;  ///< As it stands in /proc/self/cgroup.
  const char* mount;
  const char* limit;
  const char* usage;
  std::array<std::string_view, 2> file_pages;  ///< Keys of memory.stat.
};

constexpr std::array<Hierarchy, 2> kHierarchies{{
    {"::", "/sys/fs/cgroup", "/memory.max", "/memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "/memory.limit_in_bytes",
     "/memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
}};

/// The number after `key` on the first line that starts with it.
std::optional<std::size_t> read_number(const std::string& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::size_t number = 0;
    if (line.starts_with(key) && std::istringstream(line.substr(key.size())) >> number) return number;
  }
  return std::nullopt;
}

/// Cached files count as usage, but are dropped before anything is killed.
std::size_t room_in_group(const std::string& folder, const Hierarchy& names) {
  const std::optional<std::size_t> limit = read_number(folder + names.limit);
  if (!limit) return kUnlimited;
  std::size_t used = read_number(folder + names.usage).value_or(0);
  for (const std::string_view key : names.file_pages) {
    used -= std::min(used, read_number(folder + "/memory.stat", key).value_or(0));
  }
  return *limit - std::min(*limit, used);
}

/// The limit of every ancestor applies too. A container may be told the path of its group on the host and
/// have that group mounted as the top one, which the walk also reaches.
std::size_t room_in_hierarchy(const std::string& root, std::string group, const Hierarchy& names) {
  const std::string mount = root + names.mount;
  std::size_t room = room_in_group(mount, names);
  for (; group.size() > 1 && group.starts_with('/'); group.resize(group.rfind('/'))) {
    room = std::min(room, room_in_group(mount + group, names));
  }
  return room;
}

}  // namespace

std::size_t free_host_bytes(const std::string& root) {
  const std::optional<std::size_t> kibibytes = read_number(root + "/proc/meminfo", "MemAvailable:");
  std::size_t bytes = kibibytes ? *kibibytes << 10 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    line.erase(0, line.find(':'));
    for (const Hierarchy& names : kHierarchies) {
      if (!line.starts_with(names.controller)) continue;
      bytes = std::min(bytes, room_in_hierarchy(root, line.substr(names.controller.size()), names));
    }
  }
  return bytes;
}

}  // namespace halfbyte
