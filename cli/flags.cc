#include "cli/flags.h"

#include <algorithm>
#include <span>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/limits.h"
#include "cli/flags_shared.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

constexpr const char* kVersion = "weightlift 0.1.0";
constexpr const char* kHostGroup = "A HOST OF A JOB";

void AddCheckpointFlags(CLI::App& app, Flags& flags) {
  app.add_option_function<std::string>(
         "CHECKPOINT",
         [&flags](const std::string& given) {
           flags.given_checkpoint = given;
           flags.checkpoint = WithoutSecrets(given);
         },
         "A safetensors file, an index, or a folder that holds either: a path, or an s3://, gs://, "
         "hf://, https:// or http:// address")
      ->required()
      ->type_name("");
  app.add_option("--variant", flags.variant, "Use NAME.VARIANT.safetensors, such as fp16")
      ->option_text("VARIANT");
  app.add_flag("--allow-trailing-bytes", flags.allow_trailing_bytes,
               "Accept files that go on after their last tensor");
  app.add_flag(
      "--allow-unversioned", flags.allow_unversioned,
      "Accept a web server that gives no ETag or time, though a file may change meanwhile");
  app.add_option("--files", flags.files,
                 "How many weight files there are, where nothing else proves that none is missing")
      ->option_text("N");
  app.add_flag("--json", flags.json, "Print the result as JSON");
}

// Returns --coordinator.
CLI::Option* AddLoadFlags(CLI::App& app, Flags& flags) {
  AddCheckpointFlags(app, flags);
  AddDevices(app, flags);
  app.add_option("--layout", flags.layout,
                 "replicate (the default), fsdp (split dimension 0), tp (by the model's family, "
                 "over the axes tp, ep and pp), or a JSON rule file")
      ->option_text("LAYOUT");
  app.add_option("--mesh", flags.mesh,
                 "Axes that all devices fill in row-major order, such as dp=2,tp=4. Default: the "
                 "one axis that the layout uses")
      ->option_text("AXES");
  app.add_option(
         "--dtype", flags.dtype,
         "Cast to f32, f16 or bf16. Integers, quantised weights, their scales, and F32 tensors "
         "whose precision matters stay as they are")
      ->option_text("DTYPE");
  app.add_option("--select", flags.select,
                 "Load only the tensors whose whole name matches, and read nothing of the rest")
      ->option_text("REGEX");
  app.add_flag("--allow-overflow", flags.allow_overflow,
               "Accept a cast that makes finite values infinite");
  app.add_flag("--no-verify", flags.no_verify, "Do not check files against their store's hashes");
  app.add_flag("--cache", flags.cache, "Keep what is fetched in the local cache");
  app.add_option("--strategy", flags.strategy,
                 "local (each host reads what it keeps), exchange (each byte is read once and "
                 "passed on), or auto (the default)")
      ->option_text("STRATEGY");
  AddSize(app, "--staging-bytes", flags.staging_bytes,
          "Each worker's host memory for blocks in flight. Default: 256M");
  AddSize(app, "--max-buffer-bytes", flags.max_buffer_bytes,
          "The largest single buffer on a device. Default: 4G");
  AddSize(app, "--alignment", flags.alignment,
          "Shards in host memory start at multiples of this; JAX needs 64. Default: element size");
  app.add_flag("--digest", flags.digest, "Read each shard back and report its SHA-256");
  AddStallTimeout(app, flags);

  CLI::Option* coordinator = AddCoordinator(app, flags);
  app.add_option("--hosts", flags.hosts, "The number of workers")
      ->check(CLI::Range(1U, kMaxHosts))
      ->option_text("N");
  app.add_option("--workers", flags.workers, "The coordinator's workers to use, in order")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->option_text("ID,ID")
      ->needs(coordinator);
  app.add_option("--wait", flags.wait_seconds, "How long to wait for missing workers. Default: 300")
      ->option_text("SECONDS")
      ->needs(coordinator);
  return coordinator;
}

void DefineLoading(CLI::App& app, Flags& flags) {
  CLI::App& inspect = AddSubcommand(app, flags, Subcommand::kInspect, "inspect",
                                    "Check a checkpoint and list its tensors");
  AddCheckpointFlags(inspect, flags);

  AddCheckpointFlags(
      AddSubcommand(app, flags, Subcommand::kFetch, "fetch",
                    "Download a checkpoint into the local cache, which loads then use"),
      flags);
  AddCheckpointFlags(
      AddSubcommand(app, flags, Subcommand::kVerify, "verify",
                    "Check a checkpoint's files against the hashes that its store gives"),
      flags);

  CLI::App& plan = AddSubcommand(app, flags, Subcommand::kPlan, "plan",
                                 "Work out a load's memory and reads from the headers alone");
  // With a coordinator, devices and time-outs are set where its processes are started.
  AddLoadFlags(plan, flags)->excludes("--devices", "--stall-timeout");
  plan.add_flag("--emit-layout", flags.emit_layout,
                "Print the layout as a rule file to edit, in place of the plan")
      ->excludes("--coordinator");
  plan.footer("Example:\n  weightlift plan MODEL --hosts 16 --devices 8xcuda --layout fsdp");

  CLI::App& load = AddSubcommand(app, flags, Subcommand::kLoad, "load",
                                 "Load a checkpoint onto devices: alone, under mpirun, as a host "
                                 "of a job, or through a coordinator");
  CLI::Option* coordinator = AddLoadFlags(load, flags);
  load.get_option("--hosts")->needs(coordinator);
  load.add_option("--name", flags.name, "What programs attach to. Default: the checkpoint's name")
      ->option_text("NAME");
  load.add_flag("--replace", flags.replace, "Free the old version of this name first")
      ->needs(coordinator);
  load.add_option("--trace", flags.trace, "Write a timeline of all hosts, which Perfetto opens")
      ->option_text("FILE");
  std::vector<CLI::Option*> of_hosts = AddPlace(load, flags);
  of_hosts.push_back(AddMetrics(load, flags));
  of_hosts.push_back(load.add_option("--listen", flags.job_listen,
                                     "Where host 0 listens. Default: --coordinator's port, on all "
                                     "interfaces unless that address is loopback")
                         ->option_text("ADDR"));
  of_hosts.push_back(
      load.add_option("--job-id", flags.job_id, "Tells this job from others at the same address")
          ->option_text("ID"));
  for (CLI::Option* option : of_hosts) option->needs(coordinator)->group(kHostGroup);
  load.footer(
      "After --, a command is run on each host with the weights resident, for it to attach to.\n"
      "With --coordinator and --devices, --host-index or a command, this is one host of a job, of\n"
      "which host 0 coordinates. With --coordinator alone, it is a client of the service.\n\n"
      "Examples:\n  weightlift load MODEL\n"
      "  mpirun -np 4 weightlift load MODEL --devices 2xcpu --layout fsdp --digest\n"
      "  mpirun -np 4 weightlift load MODEL --layout fsdp -- ./trainer\n"
      "  srun -N 4 weightlift load MODEL --coordinator node0:7717 --hosts 4 --insecure -- "
      "./trainer\n"
      "  weightlift load MODEL --coordinator node0:7717 --hosts 4 --name llama");
}

std::string CheckCommand(const Flags& flags) {
  if (flags.subcommand != Subcommand::kLoad) return "only a load runs a command after --";
  return flags.command.empty() ? "no command follows --" : "";
}

// Sets `one_shot`, and says which option does not go with it.
std::string ChooseRole(const CLI::App& load, Flags& flags) {
  flags.one_shot =
      load.count("--devices") > 0 || flags.host_index.has_value() || !flags.command.empty();
  for (const CLI::Option* option : load.get_options()) {
    const std::string name = option->get_name();
    if (option->empty()) continue;
    if (flags.one_shot && (name == "--workers" || name == "--replace")) {
      return name +
             " is for a client of the service, which has no --devices, --host-index or command";
    }
    if (!flags.one_shot && (option->get_group() == kHostGroup || name == "--stall-timeout")) {
      return name +
             " with --coordinator is for a host of a job, which has --devices, --host-index or a "
             "command";
    }
  }
  return "";
}

// The parser quotes words that it does not expect, and one may be a signed address.
std::string WithoutSecretsOf(std::span<const char* const> words, std::string message) {
  for (std::string_view word : words) {
    if (word.starts_with('-')) word.remove_prefix(word.find('=') + 1);
    if (IsAddress(word)) absl::StrReplaceAll({{word, WithoutSecrets(word)}}, &message);
  }
  return message;
}

}  // namespace

Flags ParseFlags(int argc, const char* const* argv) {
  Flags flags;
  CLI::App app("Loads safetensors checkpoints onto the devices of many hosts.", "weightlift");
  app.set_version_flag("--version", kVersion);
  app.require_subcommand(0, 1);
  app.footer("Exit status: 0 done, 2 bad input or a load that cannot fit, 1 any other failure.");
  DefineLoading(app, flags);
  DefineService(app, flags);

  const std::span words(argv, argc);
  const auto dashes = std::ranges::find(words, std::string_view("--"));
  if (dashes != words.end()) flags.command.assign(dashes + 1, words.end());
  std::string problem;
  try {
    app.parse(static_cast<int>(dashes - words.begin()), argv);
    if (dashes != words.end()) problem = CheckCommand(flags);
    if (problem.empty() && flags.subcommand == Subcommand::kLoad && !flags.coordinator.empty()) {
      problem = ChooseRole(*app.get_subcommand("load"), flags);
    }
    if (flags.subcommand == Subcommand::kNone) problem = "no command is given";
    if (problem.empty()) return flags;
  } catch (const CLI::CallForVersion&) {
    return {.help = absl::StrCat(kVersion, "\n")};
  } catch (const CLI::Success&) {
    return {.help = app.help()};
  } catch (const CLI::ParseError& error) {
    problem = WithoutSecretsOf(words, error.what());
  }
  const std::vector<CLI::App*> named = app.get_subcommands();
  return {.error = absl::InvalidArgumentError(
              absl::StrCat(problem, "; see `weightlift ",
                           named.empty() ? "" : named.front()->get_name() + " ", "--help`")),
          .names_coordinator =
              std::any_of(words.begin(), dashes,
                          [](std::string_view word) { return word.starts_with("--coordinator"); }),
          .json_logs = flags.json_logs};
}

}  // namespace weightlift
