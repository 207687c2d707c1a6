// Scratch folders, environment variables, child processes and errors, for tests.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/error.h"

namespace ng {

namespace fs = std::filesystem;

class ScratchFolder {
 public:
  ScratchFolder() {
    std::string pattern = fs::temp_directory_path() / "narrowgauge-XXXXXX";
    ensure(mkdtemp(pattern.data()) != nullptr, "a scratch folder can be made");
    path_ = pattern;
  }
  ~ScratchFolder() {
    std::error_code ignored;
    fs::permissions(path_, fs::perms::owner_all, ignored);
    fs::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
};

// Sets an environment variable, or unsets it, for as long as it lives.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const std::optional<std::string>& value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  ~ScopedVariable() { set(old_); }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;

 private:
  void set(const std::optional<std::string>& value) const {
    value ? setenv(name_, value->c_str(), 1) : unsetenv(name_);
  }

  const char* name_;
  std::optional<std::string> old_;
};

inline std::vector<fs::path> files_in(const fs::path& folder) {
  return {fs::directory_iterator(folder), fs::directory_iterator()};
}

inline std::string read_file(const fs::path& path) {
  std::string bytes(fs::file_size(path), '\0');
  std::ifstream(path, std::ios::binary).read(bytes.data(), std::ssize(bytes));
  return bytes;
}

inline void write_file(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// Starts body(0) to body(count - 1) at one moment, each in a child process. Returns how many returned true.
inline int successes_in_children(int count, const std::function<bool(int)>& body) {
  constexpr unsigned kTimeLimitSeconds = 300;
  std::array<int, 2> gate{};
  ensure(pipe(gate.data()) == 0, "a pipe can be made");
  std::vector<pid_t> children;
  for (int index = 0; index < count; ++index) {
    children.push_back(fork());
    ensure(children.back() >= 0, "a process can be started");
    if (children.back() != 0) continue;
    alarm(kTimeLimitSeconds);
    close(gate[1]);
    char byte = 0;
    try {
      _exit(read(gate[0], &byte, 1) == 0 && body(index) ? 0 : 1);
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      _exit(1);
    }
  }
  for (const int end : gate) close(end);
  return static_cast<int>(std::ranges::count_if(children, [](pid_t child) {
    int status = 1;
    return waitpid(child, &status, 0) == child && status == 0;
  }));
}

inline bool holds_in_child(const std::function<bool()>& body) {
  return successes_in_children(1, [&](int) { return body(); }) == 1;
}

// Whether `action` throws this fault, with all of `parts` in its message.
inline testing::AssertionResult fails(Fault fault, const std::vector<std::string>& parts,
                                      const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    const std::string message = error.what();
    if (error.fault() != fault) return testing::AssertionFailure() << "another kind of fault: " << message;
    for (const std::string& part : parts) {
      if (message.find(part) == std::string::npos) {
        return testing::AssertionFailure() << '"' << part << "\" is not in: " << message;
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace ng
