// Follows a source whose host function is under test, and gives refcheck one way to call any.
// That source may have made a macro of a name such as T, so these have reserved ones.
#pragma once
#include <type_traits>
#include <utility>

extern "C" __attribute__((weak)) int refcheck_serve(void*, void*, bool);
extern "C" __attribute__((weak)) bool refcheck_is_kernel(const void*);

namespace refcheck_host {

// Never launched. Their debug information has the function's types, as that of any kernel has.
template <class... _Types>
__global__ void parameters(_Types... __values) {}
template <class _Type>
__global__ void result(_Type __value) {}

template <class... _Types>
struct Overload {
  template <class _Result>
  static auto of(_Result (*__function)(_Types...)) { return __function; }
};

template <class _Result, class... _Types, std::size_t... _Numbers>
void __call(_Result (*__function)(_Types...), void** __places, std::index_sequence<_Numbers...>) {
  void* volatile __kept = (void*)parameters<std::decay_t<_Types>...>;
  if constexpr (std::is_arithmetic_v<_Result>) {
    __kept = (void*)result<_Result>;
    *(_Result*)__places[sizeof...(_Types)] =
        __function(*(std::decay_t<_Types>*)__places[_Numbers]...);
  } else {
    __function(*(std::decay_t<_Types>*)__places[_Numbers]...);
  }
  (void)__kept;
}

template <class _Result, class... _Types>
void __call(_Result (*__function)(_Types...), void** __places) {
  __call(__function, __places, std::index_sequence_for<_Types...>());
}

}  // namespace refcheck_host

// `__places` has the address of each argument, and then of the result.
#define REFCHECK_HOST_FUNCTION(...)                                                              \
  extern "C" void refcheck_call(void** __places) { refcheck_host::__call(__VA_ARGS__, __places); } \
  extern "C" int __wrap_main() {                                                                 \
    alignas(256) static char __room[1 << 16];                                                    \
    auto __function = __VA_ARGS__;                                                               \
    return refcheck_serve((void*)refcheck_call, __room, refcheck_is_kernel((void*)__function));  \
  }
