// Errors. They are exceptions inside the library, and become status codes at the C boundary.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ng {

enum class Fault : uint8_t {
  kInvalidArgument,  // The caller's shapes, types, devices or options are wrong.
  kUnsupported,      // The request makes sense, but the library does not serve it.
  kMissingLibrary,   // A library that is opened at run time is absent or too old.
  kRuntime,          // The driver or a library reported a failure.
};

class Error : public std::runtime_error {
 public:
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault_(fault) {}
  Fault fault() const { return fault_; }

 private:
  Fault fault_;
};

// Replaces each "{}" in `pattern` with the next value. GCC 12 has no <format>.
template <class... Values>
std::string format(std::string_view pattern, const Values&... values) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::boolalpha;
  [[maybe_unused]] const auto put = [&](const auto& value) {
    const size_t hole = pattern.find("{}");
    text << pattern.substr(0, hole) << value;
    pattern.remove_prefix(hole == std::string_view::npos ? pattern.size() : hole + 2);
  };
  (put(values), ...);
  text << pattern;
  return text.str();
}

template <class... Values>
[[noreturn]] void fail(Fault fault, std::string_view pattern, const Values&... values) {
  throw Error(fault, format(pattern, values...));
}

// Checks an argument. The message names the op, the argument, its value and the remedy.
template <class... Values>
void require(bool holds, std::string_view pattern, const Values&... values) {
  if (!holds) fail(Fault::kInvalidArgument, pattern, values...);
}

// Checks what the library's own code must guarantee.
inline void ensure(bool holds, std::string_view what) {
  if (!holds) fail(Fault::kRuntime, "internal error: expected that {}. Please report this as a bug.", what);
}

}  // namespace ng
