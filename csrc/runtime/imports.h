// Changes what jaxlib's library calls in place of a function of the C library. The rest of the process is left alone.
#pragma once

#include <string>
#include <string_view>

namespace lazuli::runtime {

/// Call these once jaxlib has been loaded. They return false where the library cannot be redirected.
bool redirect_import(std::string_view name, void* replacement);

/// Makes a server that this thread starts in jaxlib listen on one IP address where it asks for all. Empty undoes that.
bool confine_servers_to(const std::string& address);

}  // namespace lazuli::runtime
