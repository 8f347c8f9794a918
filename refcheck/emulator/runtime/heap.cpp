// Keeps the size of each block of a program's own heap, so that a copy can be held to it.
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <shared_mutex>

extern "C" {
void* __libc_malloc(size_t);
void* __libc_calloc(size_t, size_t);
void* __libc_realloc(void*, size_t);
void __libc_free(void*);
}

namespace {

template <class T>
struct Unrecorded {
  using value_type = T;
  Unrecorded() = default;
  template <class U>
  Unrecorded(Unrecorded<U>) {}
  T* allocate(size_t count) { return (T*)__libc_malloc(count * sizeof(T)); }
  void deallocate(T* data, size_t) { __libc_free(data); }
};

using Entry = std::pair<const uintptr_t, size_t>;
using Blocks = std::map<uintptr_t, size_t, std::less<>, Unrecorded<Entry>>;
// No plain mutex, since callbacks run before the host takes one of those.
std::shared_mutex turn;

// It is used before constructors run, and after destructors.
Blocks& blocks() {
  alignas(Blocks) static char room[sizeof(Blocks)];
  static Blocks* known = new (room) Blocks;
  return *known;
}

void* recorded(void* block, size_t size) {
  std::lock_guard held(turn);
  if (block) blocks()[(uintptr_t)block] = size;
  return block;
}

void* forgotten(void* block) {
  std::lock_guard held(turn);
  blocks().erase((uintptr_t)block);
  return block;
}

}  // namespace

extern "C" {

// A program may bring an allocator of its own.
#define WEAK __attribute__((weak))
WEAK void* malloc(size_t size) noexcept { return recorded(__libc_malloc(size), size); }
WEAK void* calloc(size_t count, size_t size) noexcept {
  return recorded(__libc_calloc(count, size), count * size);
}
WEAK void* realloc(void* block, size_t size) noexcept {
  return recorded(__libc_realloc(forgotten(block), size), size);
}
WEAK void free(void* block) noexcept { __libc_free(forgotten(block)); }

// The bytes from an address to the end of its block; all there can be if it is in none.
size_t refcheck_room_at(const void* pointer) {
  std::lock_guard held(turn);
  auto address = (uintptr_t)pointer;
  auto found = blocks().upper_bound(address);
  if (found == blocks().begin()) return SIZE_MAX;
  auto [start, size] = *--found;
  return address <= start + size ? start + size - address : SIZE_MAX;
}
}
