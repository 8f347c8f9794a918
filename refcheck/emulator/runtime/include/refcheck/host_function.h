// Follows a source whose host function is under test, and gives refcheck one way to call any.
#pragma once
#include <type_traits>
#include <utility>

extern "C" __attribute__((weak)) int refcheck_serve(void*, void*, bool);
extern "C" __attribute__((weak)) bool refcheck_is_kernel(const void*);

namespace refcheck_host {

// Never launched. Their debug information has the function's types, as that of any kernel has.
template <class... T>
__global__ void parameters(T... values) {}
template <class T>
__global__ void result(T value) {}

template <class... A>
struct Overload {
  template <class R>
  static auto of(R (*function)(A...)) { return function; }
};

template <class R, class... A, size_t... I>
void call(R (*function)(A...), void** places, std::index_sequence<I...>) {
  void* volatile kept = (void*)parameters<std::decay_t<A>...>;
  if constexpr (std::is_arithmetic_v<R>) {
    kept = (void*)result<R>;
    *(R*)places[sizeof...(A)] = function(*(std::decay_t<A>*)places[I]...);
  } else {
    function(*(std::decay_t<A>*)places[I]...);
  }
  (void)kept;
}

template <class R, class... A>
void call(R (*function)(A...), void** places) {
  call(function, places, std::index_sequence_for<A...>());
}

}  // namespace refcheck_host

// `places` has the address of each argument, and then of the result.
#define REFCHECK_HOST_FUNCTION(...)                                                       \
  extern "C" void refcheck_call(void** places) { refcheck_host::call(__VA_ARGS__, places); } \
  extern "C" int __wrap_main() {                                                          \
    alignas(256) static char room[1 << 16];                                               \
    auto function = __VA_ARGS__;                                                          \
    return refcheck_serve((void*)refcheck_call, room, refcheck_is_kernel((void*)function)); \
  }
