// network.h for `weightlift`.
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include "absl/log/log.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "base/text.h"
#include "cli/network.h"
#include "loader/storage/address.h"

namespace weightlift {

absl::Status EnsureNetwork(const Flags& flags, char** argv) {
  if (!InvolvesCoordinator(flags) && !IsAddress(flags.checkpoint)) return absl::OkStatus();
  std::error_code ignored;
  const std::filesystem::path program =
      std::filesystem::read_symlink("/proc/self/exe", ignored).replace_filename("weightlift-net");
  if (program.is_absolute()) execv(program.c_str(), argv);
  return absl::FailedPreconditionError(
      absl::StrCat("cannot run ", Printable(program.native()), " (", ErrnoText(errno),
                   "); addresses and coordinators need it, in the same folder as weightlift"));
}

int RunWithCoordinator(const Flags& /*flags*/) { LOG(FATAL) << "EnsureNetwork was not called"; }

}  // namespace weightlift
