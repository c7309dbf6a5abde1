#pragma once

#include <map>
#include <string>

namespace edgeinfer {

// An executor's totals since its creation. The counters stay 0 on the CPU.
struct Profile {
  std::map<std::string, double> seconds;  // CPU: by kind of stage. OpenCL: device time by kernel, if timing is enabled.
  size_t launch_count = 0, wait_count = 0, uploaded_bytes = 0, downloaded_bytes = 0;
};

}  // namespace edgeinfer
