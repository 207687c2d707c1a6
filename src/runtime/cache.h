// A thread-safe cache, of plans, kernels, streams or graphs, which forgets the least recently used.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>

#include "runtime/fork.h"

namespace ng {

template <class Value>
class Cache {
 public:
  explicit Cache(size_t capacity) : capacity_(capacity) {}

  // The entry for `key`, which `make()` supplies if there is none. It lives for as long as it is held.
  template <class Make>
  std::shared_ptr<Value> get(const std::string& key, Make make) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = index_.find(key); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return found->second->second;
    }
    std::shared_ptr<Value> value = make();
    entries_.emplace_front(key, value);
    index_.emplace(key, entries_.begin());
    if (entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      entries_.pop_back();
    }
    return value;
  }

 private:
  using Entries = std::list<std::pair<std::string, std::shared_ptr<Value>>>;

  size_t capacity_;
  Mutex mutex_;
  Entries entries_;  // Most recently used first.
  std::unordered_map<std::string, typename Entries::iterator> index_;
};

}  // namespace ng
