#include "rank_views.hpp"

#include "pptrain/formats/json.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankView::Span, label, begin, end)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankView, name, planned_bytes, used_bytes, capacity_bytes, passes)

std::vector<RankView> observe(const World& world, LoadedModel& model, const std::function<void()>& step) {
  Backend& backend = model.backend();
  std::vector<TimedAction> timeline;
  world.barrier();
  const Timestamp start = backend.stamp();
  model.stage().record_into(&timeline);
  step();
  model.stage().record_into(nullptr);
  backend.finish();

  const StagePlan& planned = model.plan().stages[model.layout().stage_of(world.rank())];
  RankView own{fmt::format("Rank {} on {}: {}", world.rank(), world.hosts()[world.rank()], backend.description()),
               planned.peak_bytes,
               backend.used_bytes(),
               planned.capacity_bytes,
               {}};
  for (const auto& [action, begin, end] : timeline)
    own.passes.push_back({action.label(), begin() - start(), end() - start()});
  std::vector<RankView> views;
  for (const std::string& text : world.all_gather(Json(own).dump())) views.push_back(Json::parse(text));
  return views;
}

}  // namespace pptrain
