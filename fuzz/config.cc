// A config.json, through its family's rules to a plan.

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "fuzz/memory_storage.h"
#include "fuzz/plan_checks.h"
#include "fuzz/targets.h"
#include "loader/family/family.h"
#include "loader/layout/rules.h"
#include "loader/layout/testing.h"

namespace weightlift {
namespace {

// A config.json, and the manifest of a checkpoint that fits it.
struct TinyModel {
  std::string config;
  std::shared_ptr<const Manifest> manifest;
};

// A model of one layer, whose tensors are `layer`.
TinyModel ModelOf(std::string_view settings, std::vector<TensorSpec> layer,
                  std::string_view prefix = "model.layers.0.") {
  for (TensorSpec& tensor : layer) tensor.name = absl::StrCat(prefix, tensor.name);
  const bool gpt2 = prefix == "h.0.";
  const std::string_view outer = prefix.substr(0, gpt2 ? 0 : prefix.find("layers"));
  layer.push_back({absl::StrCat(outer, gpt2 ? "wte" : "embed_tokens", ".weight"), {10, 64}});
  layer.push_back({absl::StrCat(outer, gpt2 ? "ln_f" : "norm", ".weight"), {64}});
  if (gpt2) layer.push_back({"wpe.weight", {8, 64}});
  layer.push_back({"lm_head.weight", {10, 64}});
  return {absl::StrCat("{", settings, "}"), std::make_shared<const Manifest>(ManifestOf(layer))};
}

const std::vector<TinyModel>& TinyModels() {
  using enum DType;
  const auto decoder = [](std::string_view type, std::string_view more = "") {
    return absl::StrCat(R"("model_type":")", type, R"(","num_hidden_layers":1,"vocab_size":10,)",
                        R"("hidden_size":64,"num_attention_heads":4,"intermediate_size":128)",
                        more);
  };
  static const std::vector<TinyModel> models = {
      ModelOf(decoder("llama", R"(,"num_key_value_heads":1,"tie_word_embeddings":true,"x":NaN)"),
              {{"self_attn.k_proj.weight", {16, 64}},
               {"self_attn.k_proj.bias", {16}},
               {"self_attn.o_proj.weight", {64, 64}},
               {"input_layernorm.weight", {64}}}),
      ModelOf(decoder("phi3", R"(,"num_key_value_heads":2)"),
              {{"self_attn.qkv_proj.weight", {128, 64}}, {"mlp.gate_up_proj.weight", {256, 64}}}),
      ModelOf(R"("model_type":"gpt2","n_layer":1,"n_embd":64,"n_head":4,"vocab_size":10)",
              {{"attn.c_attn.weight", {64, 192}}, {"mlp.c_proj.weight", {256, 64}}}, "h.0."),
      ModelOf(absl::StrCat(R"("model_type":"gemma3","text_config":{)", decoder("gemma3_text"), "}"),
              {{"self_attn.q_proj.weight", {1024, 64}}}, "language_model.model.layers.0."),
      ModelOf(decoder("mixtral", R"(,"num_local_experts":2)"),
              {{"block_sparse_moe.experts.0.w1.weight", {128, 64}},
               {"block_sparse_moe.experts.1.w1.weight", {128, 64}}}),
      ModelOf(decoder("qwen3_moe", R"(,"num_experts":4,"moe_intermediate_size":8)"),
              {{"mlp.experts.gate_up_proj", {4, 16, 64}}}),
      ModelOf(decoder("deepseek_v3",
                      R"(,"qk_nope_head_dim":8,"qk_rope_head_dim":8,"num_nextn_predict_layers":2,)"
                      R"("quantization_config":{"quant_method":"fp8","weight_block_size":[8,8]})"),
              {{"self_attn.q_b_proj.weight", {64, 64}, kF8E4M3},
               {"self_attn.q_b_proj.weight_scale_inv", {8, 8}}}),
      ModelOf(decoder("qwen2", R"(,"quantization_config":{"quant_method":"gptq","bits":3,)"
                               R"("group_size":32,"desc_act":false,"dynamic":{"-:x":{}}})"),
              {{"mlp.down_proj.qweight", {12, 64}, kI32},
               {"mlp.down_proj.qzeros", {4, 6}, kI32},
               {"mlp.down_proj.scales", {4, 64}, kF16},
               {"mlp.down_proj.g_idx", {128}, kI32}}),
      ModelOf(decoder("mistral", R"(,"quantization_config":{"quant_method":"awq","bits":4,)"
                                 R"("group_size":-1,"version":"gemm"})"),
              {{"mlp.up_proj.qweight", {64, 16}, kI32}, {"mlp.up_proj.scales", {1, 128}, kF16}}),
  };
  return models;
}

// The first byte picks the checkpoint, and the rest is its config.
absl::Status TakeConfig(std::string_view input) {
  if (input.empty()) return absl::OkStatus();
  const auto& manifest =
      TinyModels()[static_cast<uint8_t>(input[0]) % TinyModels().size()].manifest;
  MemoryStorage storage;
  storage.Put("config.json", std::string(input.substr(1)));
  v1::LoadSpec spec;
  WL_ASSIGN_OR_RETURN(*spec.mutable_rules(),
                      FamilyLayout(storage, MemoryStorage::kFolder, *manifest));
  CHECK_OK(CheckLayout(spec.rules()));
  spec.set_mesh("ep=2,tp=2");
  return PlanAndCheck(manifest, spec, 2);
}

std::vector<std::string> ConfigSeeds() {
  std::vector<std::string> seeds;
  for (const TinyModel& model : TinyModels()) {
    seeds.push_back(static_cast<char>(seeds.size()) + model.config);
  }
  return seeds;
}

}  // namespace

FuzzTarget ConfigTarget() { return {"config", TakeConfig, ConfigSeeds}; }

}  // namespace weightlift
