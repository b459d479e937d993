// Compiled programs on disk, for later processes. Entries are machine code, so only files that nobody else could have
// written are read. Whatever goes wrong with an entry or with the folder is a miss, never an error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace lazuli::runtime {

class DiskCache {
 public:
  DiskCache(std::filesystem::path folder, bool read_only, int64_t max_bytes)
      : folder_(std::move(folder)), read_only_(read_only), max_bytes_(max_bytes) {}

  /// `key` is all that the content depends on, and may be of any length.
  std::optional<std::string> load(const std::string& key) const;
  /// Then removes the least recently used entries beyond the size limit. Returns whether the entry was written.
  bool store(const std::string& key, const std::string& content) const;
  void remove(const std::string& key) const;
  /// A folder for files that others write, made if need be. Empty unless it is as private as an entry must be.
  std::filesystem::path subfolder(const std::string& key) const;
  bool read_only() const { return read_only_; }

 private:
  void make_folder() const;
  void evict() const;

  std::filesystem::path folder_;
  bool read_only_;
  int64_t max_bytes_;
};

}  // namespace lazuli::runtime
