#include "pptrain/formats/adapter.hpp"

#include <fmt/ranges.h>

#include <set>

#include "pptrain/formats/json.hpp"

namespace pptrain {
namespace {

constexpr const char* config_name = "adapter_config.json";
constexpr const char* weights_name = "adapter_model.safetensors";

AdapterSpec to_adapter_spec(const Json& config) {
  if (field(config, "peft_type") != "LORA") refuse("peft_type is not \"LORA\". Start from a LoRA adapter");
  for (const char* variant : {"use_qalora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication",
                              "alora_invocation_tokens", "fan_in_fan_out"}) {
    const Json& value = field(config, variant);
    if (!value.empty() && value != false) refuse("{} is set. Start from a plain LoRA adapter", variant);
  }
  // These change the base model's weights whenever PEFT loads the adapter.
  const std::string initialization = field(config, "init_lora_weights").dump();
  for (const char* method : {"pissa", "olora", "corda", "loftq"}) {
    if (initialization.find(method) != std::string::npos) {
      refuse("init_lora_weights is {}. Convert the adapter to plain LoRA with PEFT first", initialization);
    }
  }
  const AdapterSpec spec{config.at("r"),
                         config.at("lora_alpha"),
                         0,
                         {},
                         field_or(config, "use_rslora", false),
                         field_or(config, "use_dora", false)};
  if (spec.rank < 1 || spec.rank > 1024 || spec.alpha <= 0) refuse("r must be 1 to 1024, and lora_alpha above 0");
  return spec;
}

std::string config_text(const std::string& base, const ModelSpec& model, const AdapterSpec& adapter) {
  // Plain names would match the layers of the vision tower too.
  std::vector<int> layers;
  for (int layer = 0; layer < model.layers; ++layer) {
    if (adapter.covers(layer)) layers.push_back(layer);
  }
  const bool listed = std::ssize(layers) < model.layers && !model.multimodal;
  const Json targets = model.multimodal
                           ? Json(fmt::format(R"(.*language_model\.layers\.({})\..*\.({}))", fmt::join(layers, "|"),
                                              fmt::join(target_names(model, adapter), "|")))
                           : Json(target_names(model, adapter));
  const bool whole_alpha = adapter.alpha == std::floor(adapter.alpha);  // some readers want an integer
  const Json config{{"peft_type", "LORA"},
                    {"task_type", "CAUSAL_LM"},
                    {"base_model_name_or_path", base},
                    {"r", adapter.rank},
                    {"lora_alpha", whole_alpha ? Json(std::llround(adapter.alpha)) : Json(adapter.alpha)},
                    {"lora_dropout", adapter.dropout},
                    {"target_modules", targets},
                    {"layers_to_transform", listed ? Json(layers) : Json()},
                    {"use_rslora", adapter.rslora},
                    {"use_dora", adapter.dora},
                    {"bias", "none"},
                    {"fan_in_fan_out", false},
                    {"inference_mode", true}};
  return config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::optional<int64_t> step_of_adapter(const fs::path& folder) {
  try {
    if (fs::exists(folder / config_name))
      return std::stoll(SafetensorsReader(folder / weights_name).notes().at("step"));
  } catch (const std::exception&) {  // missing, cut short, or not ours
  }
  return std::nullopt;
}

}  // namespace

std::vector<std::string_view> target_names(const ModelSpec& model, const AdapterSpec& adapter) {
  const std::vector<Projection> projections = model.projections();
  std::vector<std::string_view> names;
  for (size_t i = 0; i < projections.size(); ++i) {
    if (adapter.targets[i]) names.push_back(projections[i].name);
  }
  return names;
}

std::string adapter_tensor_name(const ModelSpec& model, const Projection& projection, int layer, LoraFactor factor) {
  const std::string path =
      projection.path(layer).insert(std::strlen("model."), model.multimodal ? "language_model." : "");
  constexpr std::array endings{"A.weight", "B.weight", "magnitude_vector"};
  return fmt::format("base_model.model.{}.lora_{}", path, endings.at(static_cast<size_t>(factor)));
}

std::vector<AdapterTensor> adapter_tensors_of(const ModelSpec& model, const AdapterSpec& adapter, int layer,
                                              size_t projection) {
  std::vector<AdapterTensor> tensors;
  if (!adapter.covers(layer) || !adapter.targets[projection]) return tensors;
  const Projection own = model.projections()[projection];
  const auto add = [&](LoraFactor factor, int64_t rows, int64_t columns) {
    tensors.push_back({{adapter_tensor_name(model, own, layer, factor), rows, columns}, layer, projection, factor});
  };
  add(LoraFactor::a, adapter.rank, own.inputs);
  add(LoraFactor::b, own.outputs, adapter.rank);
  if (adapter.dora) add(LoraFactor::magnitudes, 1, own.outputs);
  return tensors;
}

std::vector<AdapterTensor> adapter_tensors(const ModelSpec& model, const AdapterSpec& adapter) {
  std::vector<AdapterTensor> tensors;
  for (int layer = 0; layer < model.layers; ++layer) {
    for (size_t i = 0; i < model.projections().size(); ++i)
      std::ranges::move(adapter_tensors_of(model, adapter, layer, i), std::back_inserter(tensors));
  }
  return tensors;
}

void require_adapter(const fs::path& folder) {
  if (!fs::exists(folder / config_name))
    refuse("there is no adapter in {}. Train first, or name one with --adapter DIR", folder.string());
}

AdapterReader::AdapterReader(const fs::path& folder, const ModelSpec& model)
    : spec_(read_json_file(folder / config_name, to_adapter_spec)), weights_(folder / weights_name) {
  // The tensors say what is adapted; target_modules may be a pattern.
  const std::vector<std::string> names = weights_.names();
  std::set<std::string> unused(names.begin(), names.end());
  const std::vector<Projection> projections = model.projections();
  for (int layer = 0; layer < model.layers; ++layer) {
    for (size_t i = 0; i < projections.size(); ++i) {
      if (!unused.contains(adapter_tensor_name(model, projections[i], layer, LoraFactor::a))) continue;
      if (spec_.targets.none()) spec_.first_layer = layer;
      spec_.targets.set(i);
      spec_.last_layer = layer;
    }
  }
  for (const AdapterTensor& tensor : adapter_tensors(model, spec_)) {
    stored(tensor);
    unused.erase(tensor.shape.name);
  }
  if (!unused.empty() || spec_.targets.none()) {
    refuse(
        "{} holds {}. Start from an adapter of this model that has the same linear layers in one range of decoder "
        "layers",
        (folder / weights_name).string(), unused.empty() ? "no tensors" : *unused.begin());
  }
}

StoredMatrix AdapterReader::stored(const AdapterTensor& tensor) const {
  return weights_.matrix(tensor.shape.name, tensor.shape.rows, tensor.shape.columns, config_name);
}

void write_adapter(const fs::path& folder, ModelFiles& base, const std::optional<std::string>& chat_template,
                   const ModelSpec& model, const AdapterSpec& adapter, int64_t step,
                   const std::function<std::vector<float>(const AdapterTensor&)>& values_of) {
  const TemporaryPath temporary(folder.string() + ".partial");
  if (step_of_adapter(folder) == step) return;
  const fs::path& partial = temporary.get();
  make_folder(partial);

  const std::vector<AdapterTensor> tensors = adapter_tensors(model, adapter);
  std::vector<TensorEntry> entries;
  for (const auto& [shape, layer, projection, factor] : tensors) {
    const auto sizes =
        factor == LoraFactor::magnitudes ? std::vector{shape.columns} : std::vector{shape.rows, shape.columns};
    entries.emplace_back(TensorEntry{shape.name, {}, sizes}).set_type(DType::f32);
  }
  File weights(partial / weights_name, File::Mode::replace);
  weights.write(safetensors_header(entries, {{"step", std::to_string(step)}}));
  for (const AdapterTensor& tensor : tensors) {
    const std::vector<float> values = values_of(tensor);
    weights.write(std::as_bytes(std::span(values)));
    weights.start_sync();
  }
  weights.sync();

  write_file(partial / config_name, config_text(base.name(), model, adapter));
  for (const char* name : tokenizer_file_names) {
    if (const auto source = base.find_local(name)) write_file(partial / name, read_file(*source));
  }
  if (chat_template) write_file(partial / "chat_template.jinja", *chat_template);
  File(partial, File::Mode::read).sync();
  if (!fs::exists(folder)) return rename_durably(partial, folder);
  // NFS cannot swap folders. Within a run only the weights differ, so their rename is the one stroke.
  for (const fs::path& file : std::vector<fs::path>(fs::directory_iterator(partial), {})) {
    if (file.filename() != weights_name) rename_durably(file, folder / file.filename());
  }
  rename_durably(partial / weights_name, folder / weights_name);
}

}  // namespace pptrain
