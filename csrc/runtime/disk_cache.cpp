// An entry is the file `<SHA-256 of the key>.lazuli`: a header line, the SHA-256 of its name and content, the content.
#include "runtime/disk_cache.h"

#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <pybind11/pybind11.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

namespace lazuli::runtime {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kHeader = "lazuli compile cache 1\n";
constexpr std::string_view kSuffix = ".lazuli";
constexpr size_t kDigestLength = 64;

std::string digest(const std::string& bytes) {
  pybind11::gil_scoped_acquire gil;
  pybind11::object hash = pybind11::module_::import("hashlib").attr("sha256")(pybind11::bytes(bytes));
  return hash.attr("hexdigest")().cast<std::string>();
}

std::string name_of(const std::string& key) { return digest(key) + std::string(kSuffix); }

// Also true of the temporary file that a killed process left half written.
bool is_entry(std::string_view name) {
  return name.find_first_not_of("0123456789abcdef") == kDigestLength && name.substr(kDigestLength).starts_with(kSuffix);
}

bool is_trusted(const struct stat& file) {
  return (file.st_uid == geteuid() || file.st_uid == 0) && (file.st_mode & (S_IWGRP | S_IWOTH)) == 0;
}

// Calls `read` or `write` until all the bytes have passed.
template <typename Transfer>
bool transfer_all(Transfer transfer, int descriptor, std::string& bytes) {
  for (size_t done = 0; done < bytes.size();) {
    ssize_t count = transfer(descriptor, bytes.data() + done, bytes.size() - done);
    if (count <= 0) return false;
    done += count;
  }
  return true;
}

}  // namespace

std::optional<std::string> DiskCache::load(const std::string& key) const {
  std::string name = name_of(key);
  int descriptor = open((folder_ / name).c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
  if (descriptor < 0) return std::nullopt;
  auto closing = c10::make_scope_exit([&] { close(descriptor); });
  constexpr size_t kStart = kHeader.size() + kDigestLength;
  struct stat file{};
  if (fstat(descriptor, &file) != 0 || !S_ISREG(file.st_mode) || !is_trusted(file)) return std::nullopt;
  if (std::cmp_less(file.st_size, kStart) || (!read_only_ && file.st_size > max_bytes_)) return std::nullopt;
  std::string bytes(file.st_size, '\0');
  if (!transfer_all(read, descriptor, bytes)) return std::nullopt;
  std::string content = bytes.substr(kStart);
  if (!bytes.starts_with(std::string(kHeader) + digest(name + content))) return std::nullopt;
  if (!read_only_) futimens(descriptor, nullptr);  // The time of the last change stands for that of the last use.
  return content;
}

bool DiskCache::store(const std::string& key, const std::string& content) const {
  std::string name = name_of(key);
  std::string bytes = std::string(kHeader) + digest(name + content) + content;
  if (read_only_ || std::ssize(bytes) > max_bytes_) return false;
  make_folder();
  std::string temporary = folder_ / (name + ".XXXXXX");
  int descriptor = mkostemp(temporary.data(), O_CLOEXEC);  // Only its owner may read or write it.
  if (descriptor < 0) return false;
  bool written = transfer_all(write, descriptor, bytes);
  written = close(descriptor) == 0 && written && rename(temporary.c_str(), (folder_ / name).c_str()) == 0;
  if (!written) unlink(temporary.c_str());
  evict();
  return written;
}

void DiskCache::remove(const std::string& key) const {
  if (!read_only_) unlink((folder_ / name_of(key)).c_str());
}

fs::path DiskCache::subfolder(const std::string& key) const {
  fs::path path = folder_ / (digest(key) + ".xla");
  if (!read_only_) {
    make_folder();
    mkdir(path.c_str(), S_IRWXU);
  }
  struct stat found{};
  return lstat(path.c_str(), &found) == 0 && S_ISDIR(found.st_mode) && is_trusted(found) ? path : fs::path();
}

void DiskCache::make_folder() const {
  std::error_code ignored;
  fs::create_directories(folder_.parent_path(), ignored);
  mkdir(folder_.c_str(), S_IRWXU);
}

// Other processes may add and remove entries meanwhile.
void DiskCache::evict() const {
  struct Entry {
    fs::file_time_type last_use;
    int64_t bytes;
    fs::path path;
  };
  std::vector<Entry> entries;
  std::error_code error;
  for (fs::directory_iterator file(folder_, error); !error && file != fs::directory_iterator(); file.increment(error)) {
    std::error_code gone;
    Entry entry{file->last_write_time(gone), static_cast<int64_t>(file->file_size(gone)), file->path()};
    if (!gone && is_entry(entry.path.filename().string())) entries.push_back(std::move(entry));
  }
  std::ranges::sort(entries, std::greater(), &Entry::last_use);
  int64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > max_bytes_) fs::remove(entry.path, error);
  }
}

}  // namespace lazuli::runtime
