#pragma once

#include <stdexcept>

namespace halfbyte {

/// The base of everything that halfbyte throws. The message is one line.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A wrong argument. The message names it, what was expected and what was found.
class ArgumentError : public Error {
 public:
  using Error::Error;
};

/// A checkpoint that is damaged or contradicts itself.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A valid format, architecture or option that halfbyte does not run.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// A device that is missing, or a failure reported by its driver.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// An allocation failed. Existing objects stay usable.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

}  // namespace halfbyte
