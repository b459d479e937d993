// Patches entries of the global offset table of a library that has XLA, so that it calls our function in place of the C
// library's. The rest of the process is left alone.
#pragma once

#include <string>
#include <string_view>

namespace lazuli::runtime {

constexpr std::string_view kJaxlibLibrary = "/libjax_common.so";
constexpr std::string_view kCpuPluginLibrary = "/xla_cpu_pjrt.so";

/// Call these once the library has been loaded. They return false where it cannot be redirected.
bool redirect_import(std::string_view name, void* replacement, std::string_view library = kJaxlibLibrary);

/// Makes a server that this thread starts in jaxlib listen on one IP address where it asks for all. Empty undoes that.
bool confine_servers_to(const std::string& address);

}  // namespace lazuli::runtime
