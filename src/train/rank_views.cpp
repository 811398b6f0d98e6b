#include "rank_views.hpp"

#include "pptrain/base/json.hpp"

namespace pptrain {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RankView, name, planned_bytes, used_bytes, capacity_bytes, passes)

std::vector<RankView> observe(const World& world, LoadedModel& model, const std::function<void()>& step) {
  Backend& backend = model.backend();

  world.barrier();
  const Profile profile(backend, Profile::Detail::passes);
  step();
  const std::vector<TimedPass> passes = profile.passes();

  const StagePlan& planned = model.plan().stages[model.layout().stage_of(world.rank())];
  const RankView own{fmt::format("Rank {} on {}: {}", world.rank(), world.hosts()[world.rank()], backend.description()),
                     planned.peak_bytes, backend.used_bytes(), planned.capacity_bytes, passes};

  std::vector<RankView> views;
  for (const std::string& text : world.all_gather(Json(own).dump())) views.push_back(Json::parse(text));
  return views;
}

}  // namespace pptrain
