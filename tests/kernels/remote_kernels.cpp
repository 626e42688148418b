// The NEON kernels as a program, for an emulator to run. tests/rig/emulated.py drives it.
//
// It maps the file that holds the test's buffers at a fixed address. Each line of input names a C
// function and gives its arguments, every field as a 64-bit word. The answer is the result.
#include <fcntl.h>
#include <sys/mman.h>

#include <iostream>
#include <map>
#include <string>
#include <tuple>

#include "../../kernels/cpu/src/neon.cpp"

template <class T>
T read_argument() {
  int64_t words[sizeof(T) / 8];
  for (int64_t& word : words) std::cin >> word;
  return load<T>(words);
}

template <class Result, class... Arguments>
std::function<int64_t()> callable(Result (*function)(Arguments...)) {
  return [=]() -> int64_t {
    std::tuple<Arguments...> arguments{read_argument<Arguments>()...};
    if constexpr (std::is_void_v<Result>)
      return std::apply(function, arguments), 0;
    else
      return int64_t(std::apply(function, arguments));
  };
}

#define ENTRY(name) {"baton_" #name, callable(baton_##name)}

int main(int, char** words) {
  void* address = reinterpret_cast<void*>(std::stoll(words[2]));
  const int file = open(words[1], O_RDWR), access = PROT_READ | PROT_WRITE;
  if (mmap(address, std::stoll(words[3]), access, MAP_SHARED, file, 0) != address) return 1;
  const std::map<std::string, std::function<int64_t()>> functions{
      ENTRY(new_pool), ENTRY(add_thread),  ENTRY(new_program),    ENTRY(replay),
      ENTRY(embed),    ENTRY(linear),      ENTRY(norm),           ENTRY(activate),
      ENTRY(gather),   ENTRY(write_kv),    ENTRY(attend),         ENTRY(recall),
      ENTRY(sample),   ENTRY(log_softmax), ENTRY(linear_by_head), ENTRY(add),
      ENTRY(scale),    ENTRY(mix),         ENTRY(convolve),       ENTRY(recur),
      ENTRY(fold),     ENTRY(adapt),       ENTRY(route),          ENTRY(program_size)};
  for (std::string name; std::cin >> name;) std::cout << functions.at(name)() << std::endl;
  std::_Exit(0);
}
