#pragma once

#include <map>
#include <string>

namespace halfbyte::bench {

/// What a measurement depends on beside the device and the source: the compiler, the CPU threads, and in a
/// CUDA build the versions of the toolkit and the driver.
std::map<std::string, std::string> environment();

}  // namespace halfbyte::bench
