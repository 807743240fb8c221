// FFI handlers for test_custom_calls.py.
#include <atomic>
#include <cstdint>
#include <memory>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static ffi::Error Scale(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y, float factor,
                        int64_t counter) {
  reinterpret_cast<std::atomic<int64_t>*>(counter)->fetch_add(1);
  for (size_t i = 0; i < x.element_count(); ++i) {
    if (x.typed_data()[i] < 0) return ffi::Error::InvalidArgument("scale: a negative element");
    y->typed_data()[i] = x.typed_data()[i] * factor;
  }
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(scale, Scale,
                              ffi::Ffi::Bind()
                                  .Arg<ffi::Buffer<ffi::F32>>()
                                  .Ret<ffi::Buffer<ffi::F32>>()
                                  .Attr<float>("factor")
                                  .Attr<int64_t>("counter"));

struct Tally {
  static ffi::TypeId id;
  std::atomic<int32_t> next;
  explicit Tally(int32_t first) : next(first) {}
};
ffi::TypeId Tally::id = {};

static ffi::ErrorOr<std::unique_ptr<Tally>> MakeTally(int32_t first) {
  return std::make_unique<Tally>(first);
}

static ffi::Error Count(Tally* tally, ffi::ResultBuffer<ffi::S32> y) {
  y->typed_data()[0] = tally->next++;
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(make_tally, MakeTally,
                              ffi::Ffi::BindInstantiate().Attr<int32_t>("first"));
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    count, Count, ffi::Ffi::Bind().Ctx<ffi::State<Tally>>().Ret<ffi::Buffer<ffi::S32>>());

extern "C" void* tally_id() { return &Tally::id; }
extern "C" void* tally_info() {
  static auto info = ffi::MakeTypeInfo<Tally>();
  return &info;
}
