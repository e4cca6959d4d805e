#include "cli/flags_shared.h"

#include "base/text.h"

namespace weightlift {
namespace {

void AddSeconds(CLI::App& app, const std::string& name, absl::Duration& duration,
                const std::string& help) {
  app.add_option_function<double>(
         name, [&duration](double seconds) { duration = absl::Seconds(seconds); }, help)
      ->check(CLI::Range(0.001, 1e9))
      ->option_text("SECONDS");
}

void AddLogFormat(CLI::App& app, Flags& flags) {
  app.add_option_function<std::string>(
         "--log-format", [&flags](const std::string& text) { flags.json_logs = text == "json"; },
         "text (the default), or json for one object a line on stderr")
      ->check(CLI::IsMember({"text", "json"}))
      ->trigger_on_parse()  // So that it holds for the errors of other options.
      ->option_text("FORMAT");
}

}  // namespace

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

CLI::App& AddSubcommand(CLI::App& app, Flags& flags, Subcommand subcommand, const char* name,
                        const char* help) {
  CLI::App& added = *app.add_subcommand(name, help);
  added.callback([&flags, subcommand] { flags.subcommand = subcommand; });
  AddLogFormat(added, flags);
  return added;
}

CLI::Option* AddMetrics(CLI::App& app, Flags& flags) {
  return app
      .add_option("--metrics", flags.metrics,
                  "Serve /metrics, /healthz and /readyz over HTTP at this HOST:PORT")
      ->option_text("ADDR");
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
      app.add_flag("--insecure", flags.insecure,
                   "Trust other users, and allow unprotected traffic beyond loopback")};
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

std::vector<CLI::Option*> AddPlace(CLI::App& app, Flags& flags) {
  return {app.add_option("--host-index", flags.host_index,
                         "Its place in a job. Default: $JOB_COMPLETION_INDEX or $SLURM_PROCID")
              ->option_text("I"),
          app.add_option("--peer-listen", flags.peer_listen,
                         "HOST:PORT where other workers send weights; port 0 picks one. Default: a "
                         "free port at the IP that reaches the coordinator")
              ->option_text("ADDR"),
          app.add_option(
                 "--peer-address", flags.peer_address,
                 "The HOST:PORT that they dial, where that differs; port 0 is the listening one")
              ->option_text("ADDR")};
}

}  // namespace weightlift
