#include "job/save/save_leader.h"

#include <random>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status.h"
#include "base/text.h"

namespace weightlift {
namespace {

std::string NewSaveId() {
  std::random_device random;
  return absl::StrFormat("%08x%08x", random(), random());
}

template <typename Message>
absl::StatusOr<std::vector<Message>> ParseAll(const SaveLeader::Words& words) {
  std::vector<Message> messages(words.size());
  for (size_t i = 0; i < words.size(); ++i) {
    if (!messages[i].ParseFromString(words[i]))
      return absl::InternalError("a rank's message is malformed");
  }
  return messages;
}

}  // namespace

SaveLeader::SaveLeader(SaveOptions options, Storage& storage, WritableFolder& folder)
    : options_(std::move(options)),
      id_(NewSaveId()),
      transaction_({storage, folder, options_.path, id_, options_.overwrite, options_.companions}) {
}

absl::StatusOr<SaveLeader::Words> SaveLeader::Begin(const Words& held) {
  WL_ASSIGN_OR_RETURN(const auto ranks, ParseAll<internal::HeldTensors>(held));
  for (const internal::HeldTensors& rank : ranks) ranks_.push_back({rank.machine()});
  const auto config = options_.companions.find(kConfigName);
  WL_ASSIGN_OR_RETURN(
      plan_.merged,
      MergeHeld(ranks, options_.dtype, config == options_.companions.end() ? "" : config->second));
  WL_RETURN_IF_ERROR(transaction_.Begin());
  return Words(held.size(), transaction_.journal());
}

absl::StatusOr<SaveLeader::Words> SaveLeader::Assign(const Words& sees) {
  for (size_t rank = 0; rank < sees.size(); ++rank)
    ranks_[rank].sees_folder = rank == 0 || !sees[rank].empty();
  WL_ASSIGN_OR_RETURN(plan_, SavePlan::Create(std::move(plan_.merged), ranks_,
                                              {options_.max_file_bytes, options_.staging_bytes,
                                               options_.format, id_}));
  WL_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                      transaction_.NameFiles(plan_.files.size()));
  for (size_t i = 0; i < names.size(); ++i) {
    plan_.parts[plan_.writers[i].rank].mutable_files(plan_.writers[i].file)->set_name(names[i]);
  }
  Words parts;
  for (const internal::SavePart& part : std::exchange(plan_.parts, {}))
    parts.push_back(part.SerializeAsString());
  return parts;
}

absl::StatusOr<SaveLeader::Words> SaveLeader::Commit(const Words& written) {
  WL_ASSIGN_OR_RETURN(const auto ranks, ParseAll<internal::SaveReport>(written));
  internal::SaveReport report;
  for (const auto& [rank, file] : plan_.writers) {
    if (file >= ranks[rank].files_size())
      return absl::InternalError("a rank has not written all its files");
    (*report.add_files() = ranks[rank].files(file)).set_writer(rank);
  }
  const auto index_of = [&](std::span<const std::string> names) {
    SaveRecord record{.id = id_};
    for (int i = 0; i < report.files_size(); ++i) record.hashes[names[i]] = report.files(i).hash();
    return IndexOf(plan_.files, names, plan_.merged.tensors, record);
  };
  std::vector<std::string> warnings;
  WL_RETURN_IF_ERROR(transaction_.Commit(index_of, warnings));
  for (int i = 0; i < report.files_size(); ++i)
    report.mutable_files(i)->set_name(transaction_.names()[i]);
  for (const std::string& warning : warnings) report.add_warnings(Printable(warning));
  report.mutable_kept_f32_tensors()->Assign(plan_.merged.kept_f32.begin(),
                                            plan_.merged.kept_f32.end());
  report.set_tensors(plan_.merged.tensors.size());
  report.set_seconds(absl::ToDoubleSeconds(SteadyNow() - began_));
  return Words(written.size(), report.SerializeAsString());
}

}  // namespace weightlift
