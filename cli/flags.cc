#include "cli/flags.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <span>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "loader/base/limits.h"
#include "loader/base/text.h"
#include "loader/storage/address.h"

namespace weightlift {
namespace {

constexpr const char* kVersion = "weightlift 0.1.0";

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

CLI::App& AddSubcommand(CLI::App& app, Flags& flags, Subcommand subcommand, const char* name,
                        const char* help) {
  return *app.add_subcommand(name, help)->callback([&flags, subcommand] {
    flags.subcommand = subcommand;
  });
}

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

// Returns the options, which are of use only with a coordinator.
std::vector<CLI::Option*> AddSecurity(CLI::App& app, SecurityFlags& flags, bool listening) {
  const auto file = [&](const char* name, std::string& path, const char* help) {
    return app.add_option(name, path, help)->option_text("FILE");
  };
  std::vector<CLI::Option*> options = {
      file("--tls-cert", flags.tls_cert, "This process's certificate, in PEM"),
      file("--tls-key", flags.tls_key, "Its private key"),
      file("--tls-ca", flags.tls_ca,
           listening ? "Admit callers with a certificate from this authority"
                     : "Use TLS, and trust this authority"),
      file("--token-file", flags.token_file,
           listening ? "Admit callers with this bearer token" : "Send this bearer token"),
      app.add_flag("--insecure", flags.insecure, "Allow unprotected traffic beyond loopback")};
  if (!listening) {
    options.push_back(app.add_flag("--tls", flags.tls, "Use TLS with the system's authorities"));
  }
  for (CLI::Option* option : options) option->group("SECURITY");
  return options;
}

CLI::Option* AddCoordinator(CLI::App& app, Flags& flags) {
  CLI::Option* coordinator =
      app.add_option("--coordinator", flags.coordinator, "The coordinator's HOST:PORT")
          ->option_text("ADDR")
          ->check([](const std::string& text) { return text.empty() ? "it is empty" : ""; });
  for (CLI::Option* option : AddSecurity(app, flags.security, /*listening=*/false)) {
    option->needs(coordinator);
  }
  return coordinator;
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
         "Cast to f32, f16 or bf16. Integers, quantised weights and their scales stay as they are")
      ->option_text("DTYPE");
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

  // With a coordinator, devices and time-outs are set where its processes are started.
  CLI::Option* coordinator = AddCoordinator(app, flags)->excludes("--devices", "--stall-timeout");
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

  CLI::App& plan = AddSubcommand(app, flags, Subcommand::kPlan, "plan",
                                 "Work out a load's memory and reads from the headers alone");
  AddLoadFlags(plan, flags);
  plan.add_flag("--emit-layout", flags.emit_layout,
                "Print the layout as a rule file to edit, in place of the plan")
      ->excludes("--coordinator");
  plan.footer("Example:\n  weightlift plan MODEL --hosts 16 --devices 8xcuda --layout fsdp");

  CLI::App& load = AddSubcommand(
      app, flags, Subcommand::kLoad, "load",
      "Load a checkpoint onto devices: alone, under mpirun, or through a coordinator");
  CLI::Option* coordinator = AddLoadFlags(load, flags);
  load.get_option("--hosts")->needs(coordinator);
  load.add_option("--name", flags.name, "What programs attach to. Default: the checkpoint's name")
      ->option_text("NAME");
  load.add_flag("--replace", flags.replace, "Free the old version of this name first")
      ->needs(coordinator);
  load.footer(
      "After --, a command is run on each rank with the weights resident, for it to attach to.\n\n"
      "Examples:\n  weightlift load MODEL\n"
      "  mpirun -np 4 weightlift load MODEL --devices 2xcpu --layout fsdp --digest\n"
      "  mpirun -np 4 weightlift load MODEL --layout fsdp -- ./trainer\n"
      "  weightlift load MODEL --coordinator node0:7717 --hosts 4 --name llama");
}

void DefineWorker(CLI::App& app, Flags& flags) {
  CLI::App& worker = AddSubcommand(app, flags, Subcommand::kWorker, "worker",
                                   "Load for a coordinator, and keep the weights resident");
  AddCoordinator(worker, flags)->required();
  AddDevices(worker, flags);
  worker.add_option("--socket", flags.socket, "The Unix socket where programs attach")
      ->required()
      ->option_text("PATH");
  worker
      .add_option("--allow", flags.allow,
                  "The folders and address prefixes that checkpoints may be read from")
      ->required()
      ->option_text("PREFIX...");
  worker.add_option("--socket-group", flags.socket_group, "Let this group attach too")
      ->option_text("GROUP");
  worker.add_option("--worker-id", flags.worker_id, "Default: from the host name and the socket")
      ->option_text("ID");
  worker
      .add_option("--host-index", flags.host_index,
                  "Its place in a job. Default: $JOB_COMPLETION_INDEX or $SLURM_PROCID, else by id")
      ->option_text("I");
  AddSize(worker, "--memory-limit", flags.memory_limit, "The most that each device may hold");
  worker
      .add_option("--peer-listen", flags.peer_listen,
                  "HOST:PORT where other workers send weights; port 0 picks one. Default: a free "
                  "port at the IP that reaches the coordinator")
      ->option_text("ADDR");
  worker
      .add_option("--peer-address", flags.peer_address,
                  "The HOST:PORT that they dial, where that differs; port 0 is the listening one")
      ->option_text("ADDR");
}

void DefineService(CLI::App& app, Flags& flags) {
  CLI::App& coordinator = AddSubcommand(app, flags, Subcommand::kCoordinator, "coordinator",
                                        "Serve the gRPC API, and direct the workers");
  coordinator
      .add_option("--listen", flags.listen,
                  "HOST:PORT, or a port on loopback; port 0 picks one. Default: 127.0.0.1:7717")
      ->option_text("ADDR");
  AddStallTimeout(coordinator, flags);
  AddSecurity(coordinator, flags.security, /*listening=*/true);

  DefineWorker(app, flags);

  CLI::App& status = AddSubcommand(app, flags, Subcommand::kStatus, "status",
                                   "List a coordinator's models and workers");
  AddCoordinator(status, flags)->required();
  status.add_flag("--json", flags.json, "Print the result as JSON");

  for (CLI::App* named :
       {&AddSubcommand(app, flags, Subcommand::kCancel, "cancel", "End a model's running load"),
        &AddSubcommand(app, flags, Subcommand::kUnload, "unload", "Free a resident model")}) {
    named->add_option("NAME", flags.name, "The model's name")->required()->type_name("");
    AddCoordinator(*named, flags)->required();
  }
}

std::string CheckCommand(const Flags& flags) {
  if (flags.subcommand != Subcommand::kLoad || !flags.coordinator.empty()) {
    return "only a load without --coordinator runs a command after --";
  }
  return flags.command.empty() ? "no command follows --" : "";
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
    if (flags.subcommand == Subcommand::kNone) problem = "no command is given";
    if (problem.empty()) return flags;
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
