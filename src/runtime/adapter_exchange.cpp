#include "pptrain/runtime/adapter_exchange.hpp"

#include "pptrain/base/activity.hpp"
#include "pptrain/base/digest.hpp"
#include "pptrain/base/json.hpp"
#include "pptrain/plan/plan.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(AdapterSpec, rank, alpha, dropout, targets, rslora, dora, first_layer, last_layer,
                                   tokens)

namespace {

StateMember member_of(StatePart part) {
  if (part == StatePart::mean) return &TrainedState::mean;
  return part == StatePart::variance ? &TrainedState::variance : &TrainedState::master;
}

void send_to_replicas(const AdapterExchange& exchange, StatePart part, const AdapterTensor& tensor,
                      std::vector<float>& values) {
  const Layout& layout = exchange.layout;
  for (int replica = 0; replica < layout.replicas; ++replica) {
    const int owner = layout.rank_of(replica, layout.stage_of_layer(tensor.layer));
    exchange.world.hand_over(values, tensor.shape.rows * tensor.shape.columns, 0, owner);
    if (exchange.world.rank() == owner)
      exchange.stage.adapter(exchange.index)
          .parameters()
          .write(exchange.backend, member_of(part), tensor.device_shape(), values);
  }
}

}  // namespace

void AdapterExchange::scatter(StatePart part,
                              const std::function<std::vector<float>(const AdapterTensor&)>& values_of) const {
  for (const AdapterTensor& tensor : tensors) {
    std::vector<float> values = world.is_root() ? tensor.to_device_order(values_of(tensor)) : std::vector<float>();
    send_to_replicas(*this, part, tensor, values);
    if (tied_copy && tensor.part == LoraPart::token_rows) send_to_replicas(*this, part, *tied_copy, values);
    note_progress();
  }
}

void AdapterExchange::gather(StatePart part, const std::function<void(std::vector<float>)>& take) const {
  for (const AdapterTensor& tensor : tensors) {
    const int owner = layout.rank_of(0, layout.stage_of_layer(tensor.layer));
    std::vector<float> values;
    if (world.rank() == owner)
      values = stage.adapter(index).parameters().read(backend, member_of(part), tensor.device_shape());
    world.hand_over(values, tensor.shape.rows * tensor.shape.columns, owner, 0);
    if (world.is_root()) take(tensor.to_file_order(std::move(values)));
  }
}

void AdapterExchange::initialize(uint64_t seed) const {
  for (const AdapterTensor& tensor : tensors) {
    if (layout.stage_of_layer(tensor.layer) != layout.stage_of(world.rank())) continue;
    stage.adapter(index).parameters().write(backend, &TrainedState::master, tensor.device_shape(),
                                            initial_values(tensor, seed));
  }
  stage.start_adapter(index);
}

double AdapterExchange::sum_tied_gradients() const {
  if (!tied_copy) return 0;
  const AdapterTensor& rows = *std::ranges::find(tensors, LoraPart::token_rows, &AdapterTensor::part);
  const int replica = layout.replica_of(world.rank());
  const int first = layout.rank_of(replica, layout.stage_of_layer(rows.layer));
  const int last = layout.rank_of(replica, layout.stage_of_layer(tied_copy->layer));
  const auto gradient_of = [&](const AdapterTensor& tensor) {
    return stage.adapter(index).parameters()[tensor.shape.name].gradient.top(tensor.shape.rows);
  };
  const int64_t count = rows.shape.rows * rows.shape.columns;
  std::vector<float> sum;
  if (world.rank() == last) sum = download_floats(backend, gradient_of(*tied_copy));
  world.hand_over(sum, count, last, first);
  double dot = 0;
  if (world.rank() == first) {
    const std::vector<float> own = download_floats(backend, gradient_of(rows));
    for (int64_t i = 0; i < count; ++i) {
      dot += double{own[i]} * sum[i];
      sum[i] += own[i];
    }
    backend.upload(sum.data(), gradient_of(rows));
  }
  world.hand_over(sum, count, first, last);
  if (world.rank() == last) backend.upload(sum.data(), gradient_of(*tied_copy));
  // The stages have counted |a|^2 + |b|^2, and only in the first replica.
  return replica == 0 ? 2 * dot : 0;
}

StartingAdapter::StartingAdapter(const World& world, const Config& config, const ModelSpec& model)
    : config_(config), model_(model), spec_(configured_adapter(config.lora, model)) {
  if (world.is_root() && config.lora.init_from) {
    spec_ = inherited_adapter(stored_.emplace(*config.lora.init_from, model).spec(), spec_, config);
  }
  std::string text = Json(spec_).dump();
  world.broadcast(text);
  spec_ = Json::parse(text);
  inherited_tokens_ = spec_.tokens;
}

void StartingAdapter::train_tokens(const std::set<int32_t>& tokens) {
  spec_.tokens = inherited_tokens_;
  spec_.train_tokens(tokens);
}

std::span<const int32_t> StartingAdapter::new_tokens(TokenTable table) const {
  return std::span(spec_.tokens_in(table)).subspan(inherited_tokens_[static_cast<size_t>(table)].size());
}

Identity StartingAdapter::identity() const {
  if (!stored_) return {};
  Digest digest;
  for (const AdapterTensor& tensor : adapter_tensors(model_, stored_->spec())) {
    const std::vector<float> values = stored_->read(tensor);
    digest.add(std::as_bytes(std::span(values)));
    note_progress();
  }
  return {{"lora.init_from", digest.hex()}};
}

std::vector<float> StartingAdapter::values_of(const AdapterTensor& tensor) const {
  if (tensor.part != LoraPart::token_rows) return stored_->read(tensor);
  std::vector<float> values;
  if (stored_ && !stored_->spec().tokens_in(tensor.table).empty())
    values = stored_->read(token_rows_of(model_, stored_->spec(), tensor.table));
  if (!new_tokens(tensor.table).empty()) std::ranges::copy(new_rows_.at(tensor.table), std::back_inserter(values));
  return values;
}

void StartingAdapter::write_to(const AdapterExchange& exchange) const {
  AdapterExchange from_root = exchange;
  if (!config_.lora.init_from) {
    exchange.initialize(config_.train.seed);
    from_root.tensors = token_tensors(model_, spec_);
  }
  from_root.scatter(StatePart::weights, [&](const AdapterTensor& tensor) { return values_of(tensor); });
  if (config_.lora.init_from) exchange.stage.refresh_adapter(exchange.index);
}

}  // namespace pptrain
