#include <algorithm>
#include <optional>

#include "communicator.hpp"
#include "pptrain/comm/transport.hpp"

namespace pptrain {
namespace {

class MpiTransferBuffer final : public TransferBuffer {
 public:
  MpiTransferBuffer(const Tensor& buffer, Backend& backend, MPI_Comm links)
      : TransferBuffer(buffer), backend_(backend), links_(links) {}

  void send(int64_t rows, int to_rank) override {
    const int words = make_room(rows);
    backend_.download(buffer().top(rows), host_.data());
    check_mpi(MPI_Isend(host_.data(), words, MPI_UINT32_T, to_rank, 0, links_, &request_));
  }

  void receive(int64_t rows, int from_rank) override {
    const int words = make_room(rows);
    arriving_rows_ = rows;
    check_mpi(MPI_Irecv(host_.data(), words, MPI_UINT32_T, from_rank, 0, links_, &request_));
  }

  void acquire() override {
    complete(request_);
    if (arriving_rows_ > 0) backend_.upload(host_.data(), buffer().top(std::exchange(arriving_rows_, 0)));
  }

  // The copies to and from the host are backend operations themselves, so they are already in order.
  void release() override {}

 private:
  int make_room(int64_t rows) {
    complete(request_);
    host_.resize(divide_up(buffer().top(rows).bytes(), sizeof(uint32_t)));
    expect(host_.size() <= INT32_MAX, "a micro-batch under 8 GiB");
    return static_cast<int>(host_.size());
  }

  Backend& backend_;
  MPI_Comm links_;
  std::vector<uint32_t> host_;
  MPI_Request request_ = MPI_REQUEST_NULL;
  int64_t arriving_rows_ = 0;
};

class MpiTransport final : public Transport {
 public:
  MpiTransport(const World& world, Backend& backend) : rank_(world.rank()), backend_(backend) {
    if (world.size() > 1) links_.emplace();
  }

  std::string description() const override { return "MPI"; }

  std::unique_ptr<TransferBuffer> open(const Tensor& buffer) override {
    return std::make_unique<MpiTransferBuffer>(buffer, backend_, links_ ? links_->get() : MPI_COMM_NULL);
  }

  void join_replicas(const Layout& layout) override { replicas_.emplace(layout.stage_of(rank_)); }

  void sum_replicas(const Tensor& tensor) override {
    constexpr int64_t piece_size = 16 * mebibyte;
    std::vector<float> host(std::min(piece_size, tensor.columns));
    for (int64_t first = 0; first < tensor.columns; first += piece_size) {
      const Tensor piece = tensor.column_range(first, std::min(piece_size, tensor.columns - first));
      backend_.download(piece, host.data());
      run_mpi(MPI_Iallreduce, MPI_IN_PLACE, host.data(), static_cast<int>(piece.columns), MPI_FLOAT, MPI_SUM,
              replicas_->get());
      backend_.upload(host.data(), piece);
    }
  }

 private:
  int rank_;
  Backend& backend_;
  std::optional<Communicator> links_;
  std::optional<Communicator> replicas_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const World& world, Backend& backend) {
  return std::make_unique<MpiTransport>(world, backend);
}

}  // namespace pptrain
