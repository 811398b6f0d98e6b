#include "pptrain/backend/weight_format.hpp"

#include "pptrain/base/error.hpp"

namespace pptrain {

std::string_view name_of(Quantization format) {
  switch (format) {
    case Quantization::nf4:
      return "nf4";
    case Quantization::int8:
      return "int8";
    case Quantization::none:
      return "none";
    case Quantization::mxfp4:
      return "mxfp4";
  }
  broken_promise("a known format");
}

Quantization quantization_named(std::string_view name) {
  for (const Quantization format : {Quantization::nf4, Quantization::int8, Quantization::none}) {
    if (name_of(format) == name) return format;
  }
  refuse("the quantization \"{}\" is unknown. Update pptrain", name);
}

}  // namespace pptrain
