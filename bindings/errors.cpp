// Raises C++ errors as the classes of the same names in halfbyte/_errors.py.
#include <exception>
#include <new>

#include "halfbyte/error.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

void raise(const char* class_name, const char* message) {
  const nb::object type = nb::module_::import_("halfbyte._errors").attr(class_name);
  PyErr_SetString(type.ptr(), message);
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const ArgumentError& error) {
    raise("ArgumentError", error.what());
  } catch (const CheckpointError& error) {
    raise("CheckpointError", error.what());
  } catch (const UnsupportedError& error) {
    raise("UnsupportedError", error.what());
  } catch (const DeviceError& error) {
    raise("DeviceError", error.what());
  } catch (const OutOfMemoryError& error) {
    raise("OutOfMemoryError", error.what());
  } catch (const Error& error) {
    raise("Error", error.what());
  } catch (const std::bad_alloc&) {
    raise("OutOfMemoryError", "out of host memory");
  }
}

}  // namespace

void bind_errors(nb::module_& /*module*/) { nb::register_exception_translator(translate); }

}  // namespace halfbyte::bindings
