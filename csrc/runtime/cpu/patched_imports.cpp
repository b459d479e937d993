#include "runtime/cpu/patched_imports.h"

#include <arpa/inet.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <span>

namespace lazuli::runtime {
namespace {

struct Redirection {
  std::string_view name;
  void* replacement;
  std::string_view library;
  bool done = false;
};

// NOLINTBEGIN(performance-no-int-to-ptr): ELF gives addresses as integers.
int redirect(dl_phdr_info* library, size_t /*size*/, void* data) {
  auto& wanted = *static_cast<Redirection*>(data);
  if (!std::string_view(library->dlpi_name).ends_with(wanted.library)) return 0;
  std::map<int64_t, uintptr_t> dynamic;
  uintptr_t read_only_begin = 0;
  uintptr_t read_only_end = 0;
  for (const ElfW(Phdr) & header : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    uintptr_t address = library->dlpi_addr + header.p_vaddr;
    if (header.p_type == PT_GNU_RELRO)
      std::tie(read_only_begin, read_only_end) = std::pair(address, address + header.p_memsz);
    if (header.p_type != PT_DYNAMIC) continue;
    for (const auto* entry = reinterpret_cast<ElfW(Dyn)*>(address); entry->d_tag != DT_NULL; ++entry) {
      dynamic[entry->d_tag] = entry->d_un.d_val;
    }
  }
  if (dynamic[DT_PLTREL] != DT_RELA || dynamic[DT_JMPREL] < library->dlpi_addr) return 1;

  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(dynamic[DT_SYMTAB]);
  const auto* imports = reinterpret_cast<const ElfW(Rela)*>(dynamic[DT_JMPREL]);
  const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  for (const ElfW(Rela) & entry : std::span(imports, dynamic[DT_PLTRELSZ] / sizeof(ElfW(Rela)))) {
    std::string_view name =
        reinterpret_cast<const char*>(dynamic[DT_STRTAB]) + symbols[ELF64_R_SYM(entry.r_info)].st_name;
    if (name != wanted.name) continue;
    uintptr_t slot = library->dlpi_addr + entry.r_offset;
    void* page = reinterpret_cast<void*>(slot / page_size * page_size);
    if (mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) continue;
    *reinterpret_cast<void**>(slot) = wanted.replacement;
    wanted.done = true;
    if (slot >= read_only_begin && slot < read_only_end / page_size * page_size) mprotect(page, page_size, PROT_READ);
  }
  return 1;
}
// NOLINTEND(performance-no-int-to-ptr)

thread_local std::string only_address;

// gRPC asks for all addresses with an IPv6 socket that serves IPv4 too, or failing that with an IPv4 one.
int bind_to_one(int socket, const sockaddr* asked, socklen_t length) {
  if (only_address.empty() || (asked->sa_family != AF_INET && asked->sa_family != AF_INET6)) {
    return bind(socket, asked, length);
  }
  sockaddr_storage chosen{};
  std::copy_n(reinterpret_cast<const char*>(asked), length, reinterpret_cast<char*>(&chosen));
  bool is_v4 = only_address.find(':') == std::string::npos;
  int parsed = asked->sa_family == AF_INET
                   ? inet_pton(AF_INET, only_address.c_str(), &reinterpret_cast<sockaddr_in*>(&chosen)->sin_addr)
                   : inet_pton(AF_INET6, ((is_v4 ? "::ffff:" : "") + only_address).c_str(),
                               &reinterpret_cast<sockaddr_in6*>(&chosen)->sin6_addr);
  if (parsed == 1) return bind(socket, reinterpret_cast<const sockaddr*>(&chosen), length);
  errno = EADDRNOTAVAIL;
  return -1;
}

}  // namespace

bool redirect_import(std::string_view name, void* replacement, std::string_view library) {
  Redirection wanted{name, replacement, library};
  dl_iterate_phdr(redirect, &wanted);
  return wanted.done;
}

bool confine_servers_to(const std::string& address) {
  only_address = address;
  return redirect_import("bind", reinterpret_cast<void*>(bind_to_one));
}

}  // namespace lazuli::runtime
