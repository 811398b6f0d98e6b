#include "bench_report.hpp"

#include <algorithm>

#include "pptrain/base/log.hpp"

namespace pptrain {
namespace {

struct Summary {
  explicit Summary(const BenchReport& report)
      : tokens_per_second(static_cast<double>(report.step_tokens) / report.step_seconds) {
    double peak = 0;
    double busy = 0;
    double end = 0;
    for (const RankTimes& rank : report.ranks) {
      peak += rank.roofline.flops_per_second;
      for (const TimedPass& span : rank.step) {
        busy += span.end - span.begin;
        end = std::max(end, span.end);
      }
      for (const auto& [name, time] : rank.operations) {
        OperationTime& sum = operations[name];
        sum = {sum.calls + time.calls, sum.seconds + time.seconds, sum.floor_seconds + time.floor_seconds};
      }
    }
    share_of_peak = report.step_flops / report.step_seconds / peak;
    idle_share = 1 - busy / (end * static_cast<double>(report.ranks.size()));
  }

  double tokens_per_second;
  double share_of_peak;
  double idle_share;
  std::map<std::string, OperationTime> operations;
};

}  // namespace

std::string BenchReport::table() const {
  const Summary summary(*this);
  std::vector<std::pair<std::string, OperationTime>> rows(summary.operations.begin(), summary.operations.end());
  std::ranges::sort(rows, std::greater(), [](const auto& row) { return row.second.seconds; });
  double total = 0;
  for (const auto& [name, time] : rows) total += time.seconds;

  std::string text = fmt::format("{:<22}{:>8}{:>12}{:>8}{:>12}{:>10}\n", "One step, all ranks", "calls", "ms", "share",
                                 "floor ms", "x floor");
  for (const auto& [name, time] : rows) {
    text += fmt::format("{:<22}{:>8}{:>12.2f}{:>7.1f}%{:>12.2f}{:>10.2f}\n", name, time.calls, 1e3 * time.seconds,
                        100 * time.seconds / total, 1e3 * time.floor_seconds, time.seconds / time.floor_seconds);
  }
  text += '\n';
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const RankTimes& times = ranks[rank];
    text += fmt::format(
        "Rank {}, {}: peak {:.3g} TFLOP/s, {:.4g} TOP/s in int8 and {:.4g} GB/s; memory {} planned, {} used\n", rank,
        times.device, times.roofline.flops_per_second / 1e12, times.roofline.int8_operations_per_second / 1e12,
        times.roofline.bytes_per_second / 1e9, format_bytes(times.planned_bytes), format_bytes(times.used_bytes));
  }
  text += fmt::format(
      "\nA step of {} tokens at length {} takes {:.3f} s: {:.0f} tokens/s, {:.0f}% of peak, "
      "pipeline idle {:.0f}%\n",
      step_tokens, length, step_seconds, summary.tokens_per_second, 100 * summary.share_of_peak,
      100 * summary.idle_share);
  for (const auto& [sequences, prompt_tokens, tokens_per_second] : decoding) {
    text += fmt::format("Decoding {} sequence{} after prompts of {} tokens: {:.1f} tokens/s\n", sequences,
                        sequences == 1 ? "" : "s", prompt_tokens, tokens_per_second);
  }
  return text;
}

std::string BenchReport::json() const {
  const Summary summary(*this);
  Json devices = ranks;
  for (Json& rank : devices) {
    rank.erase("step");
    rank.erase("operations");
    rank["ceilings"] = rank.at("roofline");  // the name that users' scripts know
    rank.erase("roofline");
  }
  return Json{{"step_tokens", step_tokens},
              {"length", length},
              {"step_seconds", step_seconds},
              {"tokens_per_second", summary.tokens_per_second},
              {"share_of_peak", summary.share_of_peak},
              {"idle_share", summary.idle_share},
              {"decoding", decoding},
              {"operations", summary.operations},
              {"ranks", devices}}
             .dump(2) +
         "\n";
}

std::string BenchReport::chrome_trace() const {
  Json events = Json::array();
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    events.push_back({{"ph", "M"},
                      {"name", "thread_name"},
                      {"pid", 0},
                      {"tid", rank},
                      {"args", {{"name", fmt::format("rank {}", rank)}}}});
    for (const auto& [name, begin, end] : ranks[rank].step) {
      events.push_back(
          {{"ph", "X"}, {"name", name}, {"pid", 0}, {"tid", rank}, {"ts", 1e6 * begin}, {"dur", 1e6 * (end - begin)}});
    }
  }
  return Json{{"traceEvents", events}}.dump() + "\n";
}

}  // namespace pptrain
