// Constants, integer rounding and argument validation for the whole core.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace edgeinfer {

constexpr int kCacheLine = 64;
// The maximum of any dimension. The product of two dimensions fits 64 bits, and a rounded-up dimension fits 32.
constexpr int kMaxSize = 1 << 24;

template <class T>
constexpr T ceil_div(T value, int divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
constexpr T round_up(T value, int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void throw_invalid_argument(Parts... parts) {
  std::string message;
  auto append = [&]<class T>(const T& part) {
    if constexpr (std::is_arithmetic_v<T>) {
      message += std::to_string(part);
    } else {
      message += part;
    }
  };
  (append(parts), ...);
  throw std::invalid_argument(message);
}

// Validates an argument from Python, where a failure raises ValueError. The strings and numbers in `message` are
// joined.
template <class... Parts>
void require(bool condition, const Parts&... message) {
  if (!condition) throw_invalid_argument(message...);
}

}  // namespace edgeinfer
