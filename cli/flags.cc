#include "cli/flags.h"

#include <CLI/CLI.hpp>

#include "absl/strings/str_cat.h"
#include "loader/base/text.h"

namespace weightlift {
namespace {

constexpr const char* kVersion = "weightlift 0.1.0";
constexpr uint32_t kMaxHosts = 1 << 16;

void AddSize(CLI::App& app, const std::string& name, std::optional<uint64_t>& size,
             const std::string& help) {
  app.add_option_function<std::string>(
         name,
         [&size, name](const std::string& text) {
           const absl::StatusOr<uint64_t> bytes = ParseBytes(text);
           if (!bytes.ok()) throw CLI::ValidationError(name, std::string(bytes.status().message()));
           size = *bytes;
         },
         help)
      ->option_text("SIZE");
}

void AddSeconds(CLI::App& app, const std::string& name, absl::Duration& duration,
                const std::string& help) {
  app.add_option_function<double>(
         name, [&duration](double seconds) { duration = absl::Seconds(seconds); }, help)
      ->check(CLI::Range(0.001, 1e9))
      ->option_text("SECONDS");
}

CLI::App& AddSubcommand(CLI::App& app, Flags& flags, Subcommand subcommand, const std::string& name,
                        const std::string& help) {
  return *app.add_subcommand(name, help)->callback([&flags, subcommand] {
    flags.subcommand = subcommand;
  });
}

void AddCheckpointFlags(CLI::App& app, Flags& flags) {
  app.add_option("CHECKPOINT", flags.checkpoint,
                 "A safetensors file, an index, or a folder that holds either")
      ->required()
      ->type_name("");
  app.add_option("--variant", flags.variant, "Use NAME.VARIANT.safetensors, such as fp16")
      ->option_text("VARIANT");
  app.add_flag("--allow-trailing-bytes", flags.allow_trailing_bytes,
               "Accept files that go on after their last tensor");
  app.add_flag("--json", flags.json, "Print the result as JSON");
}

void AddDevices(CLI::App& app, Flags& flags) {
  app.add_option("--devices", flags.devices,
                 "Each worker's devices: cuda (its share of the GPUs), cuda:0,2, 8xcuda, cpu or "
                 "4xcpu. Default: cuda if there is a GPU, else cpu")
      ->option_text("DEVICES");
}

void AddStallTimeout(CLI::App& app, Flags& flags) {
  AddSeconds(app, "--stall-timeout", flags.stall_timeout,
             "Fail when a host makes no progress for this long. Default: 120");
}

void AddLoadFlags(CLI::App& app, Flags& flags) {
  AddCheckpointFlags(app, flags);
  AddDevices(app, flags);
  app.add_option("--layout", flags.layout,
                 "replicate (the default), fsdp (split dimension 0), or a JSON rule file")
      ->option_text("LAYOUT");
  app.add_option("--mesh", flags.mesh,
                 "Axes that all devices fill in row-major order, such as dp=2,tp=4. Default: the "
                 "one axis that the layout uses")
      ->option_text("AXES");
  app.add_option("--strategy", flags.strategy,
                 "auto (the default) or local: each host reads what it keeps")
      ->option_text("STRATEGY");
  AddSize(app, "--staging-bytes", flags.staging_bytes,
          "Each worker's host memory for blocks in flight. Default: 256M");
  AddSize(app, "--max-buffer-bytes", flags.max_buffer_bytes,
          "The largest single buffer on a device. Default: 4G");
  app.add_flag("--digest", flags.digest, "Read each shard back and report its SHA-256");
  AddStallTimeout(app, flags);
}

void Define(CLI::App& app, Flags& flags) {
  app.set_version_flag("--version", kVersion);
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 done, 2 bad input or a load that cannot fit, 1 any other failure.");

  CLI::App& inspect = AddSubcommand(app, flags, Subcommand::kInspect, "inspect",
                                    "Check a checkpoint and list its tensors");
  AddCheckpointFlags(inspect, flags);

  CLI::App& plan = AddSubcommand(app, flags, Subcommand::kPlan, "plan",
                                 "Work out a load's memory and reads from the headers alone");
  AddLoadFlags(plan, flags);
  plan.add_option("--hosts", flags.hosts, "The number of workers. Default: 1")
      ->check(CLI::Range(1U, kMaxHosts))
      ->option_text("N");
  plan.footer("Example:\n  weightlift plan MODEL --hosts 16 --devices 8xcuda --layout fsdp");

  CLI::App& load = AddSubcommand(app, flags, Subcommand::kLoad, "load",
                                 "Load a checkpoint onto devices, alone or under mpirun");
  AddLoadFlags(load, flags);
  load.footer(
      "Examples:\n  weightlift load MODEL\n"
      "  mpirun -np 4 weightlift load MODEL --devices 2xcpu --layout fsdp --digest");
}

}  // namespace

Flags ParseFlags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Loads safetensors checkpoints onto the devices of many hosts.", "weightlift");
  Define(app, flags);
  std::string problem = "no command is given";
  try {
    app.parse(argc, argv);
    if (flags.subcommand != Subcommand::kNone) return flags;
  } catch (const CLI::CallForVersion&) {
    return {.help = absl::StrCat(kVersion, "\n")};
  } catch (const CLI::Success&) {
    return {.help = app.help()};
  } catch (const CLI::ParseError& error) {
    problem = error.what();
  }
  const std::vector<CLI::App*> named = app.get_subcommands();
  return {.error = absl::InvalidArgumentError(
              absl::StrCat(problem, "; see `weightlift ",
                           named.empty() ? "" : named.front()->get_name() + " ", "--help`"))};
}

}  // namespace weightlift
