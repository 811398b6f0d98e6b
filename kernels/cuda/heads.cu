// From a matmul's result to attention's input. Plain RoPE is a strip operation. Head norms, and heads or rotations that
// do not divide a strip, take a pass of their own.

#include <bit>

#include "epilogue.cuh"

namespace pptrain::cuda {
namespace {

/// A row of the table fills at most one strip of shared memory.
constexpr int widest_strip_head = strip_width * sizeof(Half) / sizeof(float);

struct StripRope {
  Rows<const int32_t> table_rows;
  Pitched<const float> table;
  int head_size;
  int rotated_columns;
  float sign;
};

/// The two columns of a pair are half a head apart, and meet through a shuffle.
class RopeLane {
 public:
  template <class Operation>
  PPTRAIN_DEVICE RopeLane(const Operation& operation, const StripLane& place)
      : rope_(operation.rope),
        place_(place),
        pair_(place.column % (rope_.head_size / 2)),
        sign_(place.column % rope_.head_size == pair_ ? -rope_.sign : rope_.sign),
        table_rows_{rope_.table_rows.data[place.first_row], rope_.table_rows.data[place.first_row + strip_warps]} {}

  /// It looks up the next tile's row now, so that no copy waits for its address.
  PPTRAIN_DEVICE void fetch_angles(Half* angles, int row, int side) {
    const float* source = rope_.table.at(table_rows_[side], 4 * lane());
    if (4 * lane() < rope_.head_size) start_copy(angles + size_t{vector_size} * lane(), source);
    table_rows_[side] = rope_.table_rows.data[static_cast<uint32_t>(Min()(row + place_.row_step, place_.end_row - 1))];
  }

  PPTRAIN_DEVICE bool rotates() const { return place_.column < rope_.rotated_columns; }
  PPTRAIN_DEVICE Vector rotate(const Vector& values, const float* angles) const {
    const Vector cosines = load(Place<const float>{angles + pair_, false});
    const Vector sines = load(Place<const float>{angles + pair_ + rope_.head_size / 2, false});
    return make_vector([&](int i) {
      const float other = __shfl_xor_sync(all_lanes, values[i], rope_.head_size / 2 / vector_size);
      return rotates() ? values[i] * cosines[i] + sign_ * other * sines[i] : values[i];
    });
  }

 private:
  const StripRope& rope_;
  StripLane place_;
  int pair_;
  float sign_;
  int table_rows_[2];
};

struct RopeForward {
  static constexpr OperationTraits traits{.fetches_angles = true};
  using Constants = RopeLane;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& constants, Row& row) const {
    row.write(output, Row::Stored::of(constants.rotate(row.results[0], row.angles())));
  }

  StripRope rope;
  Pitched<Half> output;
};

/// The operands are the gradient and RoPE's output.
struct RopeBackward {
  static constexpr OperationTraits traits{.measures = true, .sums = true, .fetches_angles = true};
  using Constants = RopeLane;

  template <class Row>
  PPTRAIN_DEVICE void apply(const Constants& constants, Row& row) const {
    const Vector incoming = row.operand(0).widened();
    row.sum = dot_of(incoming, row.operand(1).widened());
    const auto gradient = Row::Stored::of(constants.rotate(incoming, row.angles()));
    if (constants.rotates()) row.write(output, gradient);
    row.measure(gradient);
  }

  StripRope rope;
  Pitched<const Half> operands[2];
  Pitched<Half> output;
};

bool fits_strips(const HeadTransform& transform) {
  const int size = transform.heads.size;
  return transform.norm.weight.empty() && transform.query_beta == 0 && !transform.values_from_keys &&
         !transform.rope.interleaved && transform.rope.table.columns == size && widest_strip_head % size == 0;
}

int rotated_width(const HeadShape& heads) { return static_cast<int>(heads.query_width() + heads.key_width()); }

StripRope strip_rope(const HeadTransform& transform, float sign) {
  return {transform.rope.table_rows, transform.rope.table, transform.heads.size, rotated_width(transform.heads), sign};
}

/// A lane's two vectors of a head. Where RoPE pairs the halves, they are each other's partners.
struct HeadVectors {
  Vector low;
  Vector high;

  PPTRAIN_DEVICE HeadVectors operator*(const HeadVectors& other) const { return {low * other.low, high * other.high}; }
  PPTRAIN_DEVICE HeadVectors operator+(const HeadVectors& other) const { return {low + other.low, high + other.high}; }
  PPTRAIN_DEVICE HeadVectors operator*(float factor) const { return {low * factor, high * factor}; }
  PPTRAIN_DEVICE HeadVectors operator-(float amount) const { return {low - amount, high - amount}; }
};

/// A group of lanes takes each of a token's first `visited` heads.
class HeadLanes {
 public:
  static constexpr unsigned threads = 256;

  HeadLanes(const HeadTransform& transform, int64_t rows, int visited)
      : heads_(transform.heads),
        lanes_(static_cast<int>(std::bit_ceil<unsigned>(heads_.size / (2 * vector_size)))),
        visited_(visited),
        count_(rows * visited),
        values_from_keys_(transform.values_from_keys),
        weight_(transform.norm.weight),
        normalized_(static_cast<int>(transform.norm.weight.rows)),
        epsilon_(transform.norm.epsilon),
        centered_(transform.norm.centered),
        table_rows_(transform.rope.table_rows),
        table_(transform.rope.table),
        pairs_(static_cast<int>(transform.rope.table.columns / 2)),
        interleaved_(transform.rope.interleaved),
        positions_(transform.positions),
        query_beta_(transform.query_beta),
        query_period_(transform.query_period) {
    expect(lanes_ <= warp_size && count_ * lanes_ <= UINT32_MAX, "heads that a grid can cover");
  }

  LaunchShape shape(const char* name, cudaStream_t stream) const {
    return {name, stream, static_cast<unsigned>(divide_up(count_ * lanes_, threads)), threads};
  }

  PPTRAIN_DEVICE int head() const { return static_cast<int>(group() % visited_); }
  PPTRAIN_DEVICE int first_value_head() const { return heads_.query_heads + heads_.key_heads; }
  PPTRAIN_DEVICE int key_heads() const { return heads_.key_heads; }
  PPTRAIN_DEVICE bool values_from_keys() const { return values_from_keys_; }

  template <class T>
  PPTRAIN_DEVICE HeadVectors read(const Rows<const T>& qkv, int head_index) const {
    return exists() && qkv.data ? vectors_at(qkv[row()] + int64_t{head_index} * heads_.size) : HeadVectors{};
  }
  PPTRAIN_DEVICE void write(const Rows<Half>& qkv, const HeadVectors& values) const {
    if (!exists()) return;
    const Place<Half> start = qkv[row()] + int64_t{head()} * heads_.size;
    store(start + low_column(), values.low);
    store(start + high_column(), values.high);
  }

  // Whole warps call these two, whichever heads they have.
  PPTRAIN_DEVICE HeadVectors normalize(const HeadVectors& input, int head_index) const {
    if (normalized_ == 0) return input;
    const HeadVectors centred = input - centre_of(input);
    const float inverse = inverse_rms(centred);
    return head_index < normalized_ ? centred * inverse * weights(head_index) : input;
  }
  PPTRAIN_DEVICE HeadVectors normalize_backward(const HeadVectors& input, const HeadVectors& gradient,
                                                int head_index) const {
    if (normalized_ == 0) return gradient;
    const HeadVectors centred = input - centre_of(input);
    const float inverse = inverse_rms(centred);
    const HeadVectors weighted = gradient * weights(head_index);
    const float along_ones = centre_of(weighted);
    const float along_input = mean_of(centred * weighted) * inverse * inverse;
    return head_index < normalized_ ? (weighted - along_ones + centred * -along_input) * inverse : gradient;
  }

  /// RoPE and the queries' scale; with a `sign` of -1, their backward pass.
  PPTRAIN_DEVICE HeadVectors apply_position(HeadVectors values, float sign) const {
    if (!exists() || head() >= first_value_head()) return values;
    if (query_beta_ != 0 && head() < heads_.query_heads)
      values = values * query_factor(query_beta_, positions_[0][row()] / query_period_);
    if (within() >= pairs_) return values;
    const Place<const float> angles = table_[table_rows_[0][row()]];
    if (interleaved_)
      return {rotate_neighbours(values.low, angles + low_column() / 2, sign),
              rotate_neighbours(values.high, angles + high_column() / 2, sign)};
    const Vector cosines = load(angles + within());
    const Vector sines = load(angles + pairs_ + within()) * sign;
    return {values.low * cosines + values.high * sines * -1.0F, values.high * cosines + values.low * sines};
  }

 private:
  PPTRAIN_DEVICE uint32_t group() const { return (blockIdx.x * threads + threadIdx.x) / lanes_; }
  PPTRAIN_DEVICE uint32_t row() const { return group() / visited_; }
  /// Among the first half of the head's columns.
  PPTRAIN_DEVICE int within() const { return (lane() & (lanes_ - 1)) * vector_size; }
  PPTRAIN_DEVICE bool exists() const { return group() < count_ && within() < heads_.size / 2; }
  PPTRAIN_DEVICE int low_column() const { return within() + (within() < pairs_ ? 0 : pairs_); }
  PPTRAIN_DEVICE int high_column() const { return within() + (within() < pairs_ ? pairs_ : heads_.size / 2); }

  template <class T>
  PPTRAIN_DEVICE HeadVectors vectors_at(Place<T> start) const {
    return {load(start + low_column()), load(start + high_column())};
  }
  PPTRAIN_DEVICE HeadVectors weights(int head_index) const {
    return exists() && head_index < normalized_ ? vectors_at(weight_[head_index]) : HeadVectors{};
  }
  PPTRAIN_DEVICE float mean_of(const HeadVectors& terms) const {
    float sum = exists() ? sum_of(terms.low + terms.high) : 0;
    for (int distance = lanes_ / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(all_lanes, sum, distance);
    return sum / static_cast<float>(heads_.size);
  }
  PPTRAIN_DEVICE float centre_of(const HeadVectors& terms) const { return centered_ ? mean_of(terms) : 0; }
  PPTRAIN_DEVICE float inverse_rms(const HeadVectors& terms) const { return rsqrtf(mean_of(terms * terms) + epsilon_); }

  /// `angles` are those of the vector's four pairs.
  PPTRAIN_DEVICE Vector rotate_neighbours(const Vector& values, Place<const float> angles, float sign) const {
    return make_vector([&](int i) {
      return values[i] * angles[i / 2] + values[i ^ 1] * angles[pairs_ + i / 2] * (i % 2 == 0 ? -sign : sign);
    });
  }

  HeadShape heads_;
  int lanes_;
  uint32_t visited_;
  int64_t count_;
  bool values_from_keys_;
  Rows<const float> weight_;
  int normalized_;
  float epsilon_;
  bool centered_;
  Rows<const int32_t> table_rows_;
  Rows<const float> table_;
  int pairs_;
  bool interleaved_;
  Rows<const int32_t> positions_;
  float query_beta_;
  int query_period_;
};

__global__ void heads_kernel(HeadLanes lanes, Rows<const Half> input, Rows<Half> output) {
  const int head = lanes.head();
  const int source = lanes.values_from_keys() && head >= lanes.first_value_head() ? head - lanes.key_heads() : head;
  lanes.write(output, lanes.apply_position(lanes.normalize(lanes.read(input, source), head), 1));
}

/// Where values come from keys, a key head's lanes take its value head too.
__global__ void heads_backward_kernel(HeadLanes lanes, Rows<const Half> input, Rows<const Half> incoming,
                                      Rows<Half> gradient) {
  const int head = lanes.head();
  const HeadVectors values = lanes.read(input, head);
  HeadVectors sum = lanes.normalize_backward(values, lanes.apply_position(lanes.read(incoming, head), -1), head);
  if (lanes.values_from_keys()) {
    const int value_head = head + lanes.key_heads();
    const bool is_key = value_head >= lanes.first_value_head();
    sum = sum + lanes.normalize_backward(values, is_key ? lanes.read(incoming, value_head) : HeadVectors{}, value_head);
  }
  lanes.write(gradient, sum);
}

/// The first heads, past which the transform changes nothing.
int changed_heads(const HeadTransform& transform) {
  const HeadShape& heads = transform.heads;
  const int by_position =
      !transform.rope.table.empty() || transform.query_beta != 0 ? heads.query_heads + heads.key_heads : 0;
  return std::max(by_position, static_cast<int>(transform.norm.weight.rows));
}

}  // namespace

void CudaBackend::transform_heads(const Epilogue& qkv, const HeadTransform& transform, const Tensor& output) {
  const bool in_place = output.data == qkv.values.data;
  if (const auto deltas = thin_deltas(qkv, 1); deltas && in_place && fits_strips(transform)) {
    return run_strips<ThinReader<1>>(*this, {"applying RoPE", output.columns, {output}, qkv, *deltas},
                                     RopeForward{strip_rope(transform, 1), output});
  }
  apply_epilogue(qkv);
  const int visited = in_place ? changed_heads(transform) : static_cast<int>(output.columns / transform.heads.size);
  if (visited == 0) return;
  const HeadLanes lanes(transform, output.rows, visited);
  launch(heads_kernel, lanes.shape("transforming heads", stream()), lanes, qkv.values, output);
}

void CudaBackend::transform_heads_backward(const Tensor& input, const HeadTransform& transform,
                                           const MatmulInput& gradient) {
  const Tensor& values = gradient.values;
  if (fits_strips(transform) && values.columns % strip_width == 0 && !gradient.dots.empty()) {
    const Epilogue none{};
    return run_strips<NoReader<false, false>>(*this,
                                              {"applying RoPE backward", values.columns, gradient, none, none.deltas},
                                              RopeBackward{strip_rope(transform, -1),
                                                           {values, gradient.forward_result},
                                                           values.column_range(0, rotated_width(transform.heads))});
  }
  // Without a norm the transform is linear, so the dots are the same on its other side.
  const bool dots_first = transform.norm.weight.empty();
  if (dots_first) measure_input({.values = values, .dots = gradient.dots, .forward_result = gradient.forward_result});
  const HeadShape& heads = transform.heads;
  if (const int visited = transform.values_from_keys ? heads.query_heads + heads.key_heads : changed_heads(transform)) {
    const HeadLanes lanes(transform, values.rows, visited);
    launch(heads_backward_kernel, lanes.shape("transforming heads backward", stream()), lanes, input, values, values);
  }
  measure_input(dots_first ? MatmulInput{values, gradient.absmax} : gradient);
}

}  // namespace pptrain::cuda
