// Requests and their tokens. Only `wait` can take long, so only that releases the GIL.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <memory>
#include <mutex>
#include <utility>

#include "arrays.h"
#include "core/check.h"
#include "gil.h"
#include "halfbyte/generation.h"
#include "module.h"

namespace halfbyte::bindings {
namespace {

using namespace nb::literals;

/// Tells an event loop which generations are ready, through one file descriptor and without the GIL.
class Doorbell {
 public:
  Doorbell() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) fail<Error>("a stream cannot be awaited: no file descriptor is left");
  }
  ~Doorbell() { close(descriptor_); }
  Doorbell(const Doorbell&) = delete;
  Doorbell& operator=(const Doorbell&) = delete;

  /// Readable while there are keys to take.
  int descriptor() const { return descriptor_; }

  void ring(std::uint64_t key) {
    const std::scoped_lock lock(mutex_);
    if (keys_.empty()) eventfd_write(descriptor_, 1);
    keys_.push_back(key);
  }

  std::vector<std::uint64_t> take() {
    const std::scoped_lock lock(mutex_);
    eventfd_t count = 0;
    eventfd_read(descriptor_, &count);
    return std::exchange(keys_, {});
  }

 private:
  int descriptor_;
  std::mutex mutex_;
  std::vector<std::uint64_t> keys_;
};

/// Python's own handle. The loop's thread shares the doorbell, and must never drop a Python object.
struct SharedDoorbell {
  std::shared_ptr<Doorbell> bell = std::make_shared<Doorbell>();
};

void allow(Generation& generation, std::size_t request, nb::handle mask) {
  const Array words("mask", mask, Access::read, std::array{DType::int32});
  check_shape("mask", words.view(), {kAnySize});
  check_contiguous("mask", words.view());
  check_device("mask", words.view(), Device::cpu());
  generation.allow(request,
                   std::span(static_cast<const std::uint32_t*>(words.view().data), words.view().elements()));
}

void bind_request(nb::module_& module) {
  module.attr("MAX_TOP_LOGPROBS") = kMaxTopLogprobs;
  nb::class_<Request>(module, "Request")
      .def(nb::init<>())
      .def(nb::init<const Request&>(), "other"_a)
      .def_rw("prompt", &Request::prompt)
      .def_rw("max_tokens", &Request::max_tokens)
      .def_rw("temperature", &Request::temperature)
      .def_rw("top_k", &Request::top_k)
      .def_rw("top_p", &Request::top_p)
      .def_rw("seed", &Request::seed)
      .def_rw("stop_tokens", &Request::stop_tokens)
      .def_rw("presence_penalty", &Request::presence_penalty)
      .def_rw("frequency_penalty", &Request::frequency_penalty)
      .def_rw("penalty_decay", &Request::penalty_decay)
      .def_rw("state", &Request::state, nb::for_setter("state"_a.none()))
      .def_rw("min_p", &Request::min_p)
      .def_rw("repetition_penalty", &Request::repetition_penalty)
      .def_rw("logit_bias", &Request::logit_bias)
      .def_rw("masked", &Request::masked)
      .def_rw("logprobs", &Request::logprobs, nb::for_setter("count"_a.none()))
      .def_rw("prompt_logprobs", &Request::prompt_logprobs, nb::for_setter("count"_a.none()));
}

void bind_events(nb::module_& module) {
  nb::enum_<Finish>(module, "Finish")
      .value("none", Finish::none)
      .value("stop", Finish::stop)
      .value("length", Finish::length);

  nb::class_<Logprobs>(module, "Logprobs")
      .def_ro("logprob", &Logprobs::logprob)
      .def_prop_ro("top", [](const Logprobs& self) {
        std::vector<std::pair<std::int32_t, float>> top;
        top.reserve(self.top.size());
        for (const auto& [token, logprob] : self.top) top.emplace_back(token, logprob);
        return top;
      });

  nb::class_<TokenEvent>(module, "TokenEvent")
      .def_ro("request", &TokenEvent::request)
      .def_ro("token", &TokenEvent::token)
      .def_ro("finish", &TokenEvent::finish)
      .def_ro("logprobs", &TokenEvent::logprobs);
}

}  // namespace

void bind_generation(nb::module_& module) {
  bind_request(module);
  bind_events(module);

  nb::class_<SharedDoorbell>(module, "Doorbell")
      .def(nb::init<>())
      .def("fileno", [](const SharedDoorbell& self) { return self.bell->descriptor(); })
      .def("take", [](const SharedDoorbell& self) { return self.bell->take(); });

  nb::class_<Generation>(module, "Generation")
      .def("poll", [](Generation& self) { return self.step(std::chrono::milliseconds(0)); })
      .def(
          "wait", [](Generation& self) { return self.step(kPatience); }, WithoutGil())
      .def(
          "ring_when_ready",
          [](Generation& self, const SharedDoorbell& doorbell, std::uint64_t key) {
            self.when_ready([bell = doorbell.bell, key] { bell->ring(key); });
          },
          "doorbell"_a, "key"_a)
      .def("allow", allow, "request"_a, "mask"_a)
      .def("cancel", &Generation::cancel, "request"_a)
      .def("cancel_all", &Generation::cancel_all)
      .def("done", &Generation::done)
      .def("cached_tokens", &Generation::cached_tokens, "request"_a)
      .def("prompt_logprobs", &Generation::prompt_logprobs, "request"_a);
}

}  // namespace halfbyte::bindings
