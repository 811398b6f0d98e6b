// What a build without CUDA has in place of nccl_transport.cpp.

#include "pptrain/base/error.hpp"
#include "pptrain/comm/transport.hpp"

namespace pptrain {

std::string nccl_version() { return "no NCCL"; }

std::unique_ptr<Transport> make_nccl_transport(const World& /*world*/, Backend& /*cuda_backend*/) {
  fail("this pptrain was built without NCCL");
}

}  // namespace pptrain
