// How host code reaches the emulator: over a socket from a process of its own, or by a callback
// from an extension in Python's. Its crashes and exits go the same way. calls.py is the other end.
#pragma once
#include <cxxabi.h>
#include <execinfo.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <ucontext.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csetjmp>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <exception>
#include <initializer_list>
#include <mutex>
#include <stdexcept>

extern "C" __attribute__((visibility("hidden"))) char __ehdr_start, etext;

namespace {

struct Word {
  uint64_t bits;
  template <class T>
  Word(T value) : bits((uint64_t)value) {}
};

struct Request {
  char name[32];
  // The function of CUDA's that asks.
  char caller[64];
  uint64_t count, words[22];
  // Offsets into this file, the innermost first, and then zeros.
  uint64_t stack[48];
};

enum Verb : uint64_t { DONE, READ, WRITE, PROTECT, MAP, CALL, ABANDON, AGAIN };

struct Reply {
  Verb verb;
  uint64_t words[4];
};

const int CRASHES[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGABRT, SIGTRAP};
const int CRASH_COUNT = sizeof CRASHES / sizeof *CRASHES;
int channel = -1, shared_memory = -1;
void (*callback)(const Request*, Reply*);
std::recursive_mutex turn;
// Whether the emulator has work that it has put off, and whether a callback is new there.
std::atomic<bool> has_backlog, has_new_callback;
thread_local int held_mutexes;
thread_local sigjmp_buf* escape;

void send_all(const void* data, size_t size) {
  for (auto* at = (const char*)data; size;) {
    ssize_t sent = send(channel, at, size, MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) kill(getpid(), SIGKILL);
    if (sent > 0) at += sent, size -= sent;
  }
}

void receive_all(void* data, size_t size) {
  for (auto* at = (char*)data; size;) {
    ssize_t got = recv(channel, at, size, 0);
    if (got == 0 || (got < 0 && errno != EINTR)) kill(getpid(), SIGKILL);
    if (got > 0) at += got, size -= got;
  }
}

// With a byte that says whether this process has such memory.
void transfer(Verb verb, char* data, size_t size) {
  size_t early = (uint64_t)data % getpagesize();
  bool is_mapped = !msync(data - early, size + early, MS_ASYNC);
  if (verb == WRITE && is_mapped) receive_all(data, size);
  for (char dropped[256]; verb == WRITE && !is_mapped && size;) {
    size_t part = size < sizeof dropped ? size : sizeof dropped;
    receive_all(dropped, part), size -= part;
  }
  send_all(&is_mapped, 1);
  if (verb == READ && is_mapped) send_all(data, size);
}

// Until its answer, Python may use this process's memory and call its functions.
Reply converse(const Request& request) {
  std::unique_lock<std::recursive_mutex> held(turn);
  send_all(&request, sizeof request);
  for (Reply reply;;) {
    receive_all(&reply, sizeof reply);
    auto [a, b, c, d] = reply.words;
    Request result{"returned", "", 1};
    switch (reply.verb) {
      case READ:
      case WRITE: transfer(reply.verb, (char*)a, b); continue;
      case PROTECT: mprotect((void*)a, b, c); continue;
      case MAP:
        result.words[0] = (uint64_t)mmap((void*)a, b, PROT_READ | PROT_WRITE,
                                         MAP_SHARED | MAP_FIXED_NOREPLACE, shared_memory, c);
        break;
      case CALL:
        // A host function may start threads, which need their turns.
        if (!strcmp(request.name, "ready")) held.unlock();
        result.words[0] = ((uint64_t(*)(uint64_t, uint64_t, uint64_t))a)(b, c, d);
        if (!held) held.lock();
        fflush(stdout);
        break;
      default: has_backlog = c, has_new_callback = d; return reply;
    }
    send_all(&result, sizeof result);
  }
}

// `exact` is an address on the stack that is no return address.
Reply ask(const char* caller, const char* name, std::initializer_list<Word> words,
          uint64_t exact = 0) {
  Request request{};
  strncpy(request.name, name, sizeof request.name - 1);
  strncpy(request.caller, caller, sizeof request.caller - 1);
  for (Word word : words) request.words[request.count++] = word.bits;
  void* frames[sizeof request.stack / 8];
  for (int n = 0, kept = 0, count = backtrace(frames, sizeof frames / 8); n < count; n++) {
    auto* at = (char*)frames[n] - ((uint64_t)frames[n] != exact);
    if (&__ehdr_start < at && at < &etext) request.stack[kept++] = at - &__ehdr_start;
  }
  int saved = errno;
  Reply reply;
  if (callback) callback(&request, &reply);
  else while ((reply = converse(request)).verb == AGAIN) usleep(20000);
  errno = saved;
  return reply;
}

[[noreturn]] void give_up() {
  if (escape) siglongjmp(*escape, 1);
  _exit(1);
}

void on_signal(int number, siginfo_t* info, void* context) {
  if (callback && !escape) {
    signal(number, SIG_DFL);
    raise(number);
    return;
  }
  auto& machine = ((ucontext_t*)context)->uc_mcontext;
#ifdef __x86_64__
  uint64_t at = machine.gregs[REG_RIP];
#else
  uint64_t at = machine.pc;
#endif
  if (ask("", "signal", {number, info, context}, at).words[1]) return;
  if (!callback) fflush(stdout);
  give_up();
}

void on_uncaught() {
  const char* what = "";
  auto* type = abi::__cxa_current_exception_type();
  try {
    if (type) throw;
  } catch (const std::exception& error) {
    what = error.what();
  } catch (...) {
  }
  fflush(stdout);
  ask("", "uncaught", {type ? abi::__cxa_demangle(type->name(), 0, 0, 0) : "", what});
  give_up();
}

// A stack that has overflowed cannot run the handler, which in an extension runs Python too.
void catch_crashes(struct sigaction* displaced, stack_t* displaced_stack) {
  const size_t size = 4 << 20;
  static thread_local void* memory = malloc(size);
  stack_t stack{memory, 0, size};
  sigaltstack(&stack, displaced_stack);
  struct sigaction action {};
  action.sa_sigaction = on_signal, action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (int n = 0; n < CRASH_COUNT; n++) sigaction(CRASHES[n], &action, displaced + n);
}

// It gives the backlog its turns, and ends a program that would outlive refcheck.
void* driver_thread(void*) {
  pollfd hung_up{channel, POLLRDHUP, 0};
  while (poll(&hung_up, 1, 5) <= 0)
    if (has_backlog && !callback) ask("", "idle", {});
  _exit(1);
}

__attribute__((constructor(101))) void connect_to_emulator() {
  // Its first call loads a library, which a signal's handler must not.
  void* frame;
  backtrace(&frame, 1);
  const char* given = getenv("REFCHECK_CHANNEL");
  if (!given || sscanf(given, "callback %p", (void**)&callback) == 1) return;
  sscanf(given, "%d %d", &channel, &shared_memory);
  struct sigaction displaced[CRASH_COUNT];
  catch_crashes(displaced, nullptr);
  std::set_terminate(on_uncaught);
  pthread_t thread;
  pthread_create(&thread, nullptr, driver_thread, nullptr);
}

}  // namespace

extern "C" {

// A callback that ran late and wanted this mutex would hold up the call that waits for it.
int __real_pthread_mutex_lock(pthread_mutex_t*), __real_pthread_mutex_unlock(pthread_mutex_t*);
int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  if (!held_mutexes++ && has_new_callback && mutex != turn.native_handle()) ask("", "lock", {});
  return __real_pthread_mutex_lock(mutex);
}
int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
  held_mutexes -= held_mutexes > 0;
  return __real_pthread_mutex_unlock(mutex);
}

[[noreturn]] void __real_exit(int code);

[[noreturn]] void __wrap_exit(int code) {
  fflush(stdout);
  ask("", "exit", {code});
  if (escape) give_up();
  __real_exit(code);
}

[[noreturn]] void __wrap___assert_fail(const char* assertion, const char*, unsigned, const char*) {
  fflush(stdout);
  ask("", "assertion", {assertion});
  give_up();
}

// From now on each request succeeds, and does nothing.
void refcheck_hang_up() {
  callback = [](const Request*, Reply* reply) { *reply = {}; };
}

// In place of `main`, for a host function.
int refcheck_serve(void* function, void* room, bool is_kernel) {
  ask("", "ready", {function, room, is_kernel});
  _exit(0);
}

// Calls an extension's function with `PyObject_Call`. After a crash the result is `otherwise`.
__attribute__((visibility("default"))) void* refcheck_guarded(
    void* (*call)(void*, void*, void*), int (*take_gil)(), void (*hold)(void*), void* function,
    void* arguments, void* keywords, void* otherwise) {
  struct sigaction displaced[CRASH_COUNT], now;
  stack_t displaced_stack;
  sigjmp_buf here, *outer = escape;
  void* volatile result = otherwise;
  catch_crashes(displaced, &displaced_stack);
  escape = &here;
  if (!sigsetjmp(here, 1)) result = call(function, arguments, keywords);
  else take_gil(), hold(otherwise);
  escape = outer;
  sigaltstack(&displaced_stack, nullptr);
  for (int n = 0; n < CRASH_COUNT; n++) {
    sigaction(CRASHES[n], nullptr, &now);
    if (now.sa_sigaction == on_signal) sigaction(CRASHES[n], displaced + n, nullptr);
  }
  return result;
}
}
